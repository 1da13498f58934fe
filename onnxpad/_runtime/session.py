"""`session`."""

from __future__ import annotations

import ctypes
import os
import warnings
from typing import Any

from onnxpad import _targets
from onnxpad._files.load import ModelLike, load
from onnxpad._report import OnnxPadError
from onnxpad._runtime import providers
from onnxpad._runtime.blocked import open_blocked
from onnxpad._runtime.library import library_for

_REGISTERED = "onnxpad.library"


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
    options = ort.SessionOptions() if options is None else options
    if not isinstance(options, ort.SessionOptions):
        raise OnnxPadError(f"options must be a SessionOptions, not {type(options).__name__}.")
    source = load(model)
    if library := library_for(source.skeleton):
        _register(library, options)
        if name == "ort-cuda" and not hasattr(ctypes.CDLL(library), "OnnxpadCudaPad"):
            warnings.warn("The library has no CUDA kernel: its pads run on the CPU.", stacklevel=2)
    if name == _targets.DEFAULT and (opened := open_blocked(source, options)) is not None:
        return opened
    content = os.fspath(source.path) if source.path else source.weights.embed(source.skeleton)
    opened = providers.open_session(content, name, options)
    if name == "ort-webgpu" and providers.uses_software_adapter():
        warnings.warn("WebGPU runs on a software adapter, as asked, not on a GPU.", stacklevel=2)
    return opened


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
