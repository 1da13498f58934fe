"""`session`."""

from __future__ import annotations

import ctypes
import os
import threading
import warnings
from typing import Any

from onnxpad import _targets
from onnxpad._api.blocked import open_blocked
from onnxpad._files.load import ModelLike, load
from onnxpad._report import OnnxPadError
from onnxpad._runtime import providers
from onnxpad._runtime.library import library_for

_REGISTERED = "onnxpad.library"
# The caller's options cannot be copied, and are changed for a moment. Threads may share them.
_OPTIONS_IN_USE = threading.Lock()


def session(model: ModelLike, *, target: str = "ort-cpu", options: Any = None) -> Any:
    """Open an `onnxruntime.InferenceSession` on the target's provider, and on no other.

    On the CPU, pads between convolutions run in onnxruntime's blocked layout where they can.

    Args:
        model: A path, an `onnx.ModelProto` or an `onnx_ir.Model`.
        target: ort-cpu, ort-cuda or ort-webgpu.
        options: An `onnxruntime.SessionOptions`. The custom-op library and the WebGPU plugin are
            added to it when they are needed.

    Raises:
        OnnxPadError: The provider is missing or does not start, or the model does not load.
    """
    name = one_target(target).name
    ort = providers.onnxruntime(name)
    if options is None:
        return opened(model, name, ort.SessionOptions())[0]
    if not isinstance(options, ort.SessionOptions):
        raise OnnxPadError(f"options must be a SessionOptions, not {type(options).__name__}.")
    with _OPTIONS_IN_USE:
        return opened(model, name, options)[0]


def opened(model: ModelLike, name: str, options: Any) -> tuple[Any, tuple[str, ...]]:
    """The session, and why any pad is not in the blocked layout."""
    source = load(model)
    if library := library_for(source.skeleton):
        _register(library, options)
        if name == "ort-cuda" and not hasattr(ctypes.CDLL(library), "OnnxpadCudaPad"):
            warnings.warn("The library has no CUDA kernel: its pads run on the CPU.", stacklevel=3)
    made, reasons = open_blocked(source, options) if name == _targets.DEFAULT else (None, [])
    if made is None:
        content = os.fspath(source.path) if source.path else source.weights.embed(source.skeleton)
        made = providers.open_session(content, name, options)
    if name == "ort-webgpu" and providers.uses_software_adapter():
        warnings.warn("WebGPU runs on a software adapter, as asked, not on a GPU.", stacklevel=3)
    return made, tuple(reasons)


def one_target(given: str) -> _targets.Target:
    first, *others = _targets.parse(given)
    if others:
        raise OnnxPadError("A session runs on one target. Name only one.")
    providers.require_provider(first.name)
    return first


def _register(library: str, options: Any) -> None:
    """Options may serve several sessions, but take a library only once."""
    try:
        options.get_session_config_entry(_REGISTERED)
    except RuntimeError:
        options.register_custom_ops_library(library)
        options.add_session_config_entry(_REGISTERED, library)
