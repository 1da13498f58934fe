"""Puts our kernel behind torch's own pad, for a while."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from onnxpad.torch._kernel import MODES, padded
from onnxpad.torch._pad import decompose

if torch.__version__ >= "2.9":
    from torch.onnx._internal.torchscript_exporter import registration, symbolic_opset11
else:
    from torch.onnx import symbolic_opset11  # type: ignore[no-redef]
    from torch.onnx._internal import registration  # type: ignore[attr-defined, no-redef]

_lock = threading.Lock()
_users = 0
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def any_rank() -> Iterator[None]:
    """Within this block `F.pad`, and all that calls it, takes what `onnxpad.torch.pad` takes.

    It changes torch's dispatcher, so it reaches every thread of the process for as long as any
    thread is inside such a block. Blocks may nest. The last to end restores torch.
    """
    global _users  # noqa: PLW0603
    with _lock:
        if not _users:
            with contextlib.ExitStack() as stack:
                _install(stack)
                _undo.push(stack.pop_all())
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


def _install(undo: contextlib.ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        library.impl("pad", _aten_pad, "CompositeImplicitAutograd")
    for module in (torch.nn.CircularPad1d, torch.nn.CircularPad2d, torch.nn.CircularPad3d):
        undo.callback(setattr, module, "_check_input_dim", module._check_input_dim)
        module._check_input_dim = _any_rank_will_do  # type: ignore[method-assign]
    # Without this the TorchScript exporter would silently wrap the wrong axes.
    group = registration.registry.get_function_group("aten::pad")
    assert group is not None
    for opset in {11, *group._functions._overrides}:
        if theirs := group._functions._overrides.get(opset):
            undo.callback(group._functions.override, opset, theirs)
        undo.callback(group._functions.remove_override, opset)
        group._functions.override(opset, _symbolic)


def _any_rank_will_do(self: Any, input: torch.Tensor) -> None:
    """These modules alone check the rank themselves."""


def _aten_pad(x: torch.Tensor, pad: Any, mode: str = "constant", value: Any = None) -> torch.Tensor:
    is_fixed = all(type(n) is int for n in (*x.shape, *pad))
    return (padded if is_fixed else decompose)(x, pad, mode, value)


def _symbolic(graph: Any, x: Any, pad: Any, mode: Any, value: Any) -> Any:
    name = MODES[mode.node().s("value")].value
    if name == "constant":
        return symbolic_opset11.constant_pad_nd(graph, x, pad, value)
    y = symbolic_opset11.reflection_pad(graph, x, pad)
    y.node().s_("mode", name)
    return y
