"""The module being exported, with its example inputs as a flat list."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from onnxpad._meaning.pad import Array
from onnxpad._report import OnnxPadError


class Subject:
    """`leaves` are in the order in which the exporter makes inputs of them."""

    def __init__(self, module: Any, args: Any, options: dict[str, Any]) -> None:
        self.module, self.given_args, self.options = module, args, options
        self.is_program = isinstance(module, torch.export.ExportedProgram)
        scripted = isinstance(module, torch.jit.ScriptModule | torch.jit.ScriptFunction)
        self.dynamo = self.is_program or bool(options.get("dynamo", not scripted))
        if not self.is_program and not callable(module):
            kind = type(module).__name__
            raise OnnxPadError(f"module must be a torch module or an ExportedProgram, not {kind}.")
        args = args if isinstance(args, tuple) else (args,)
        kwargs = dict(options.get("kwargs") or {})
        if self.is_program and not args and not kwargs:
            args, kwargs = module.example_inputs or ((), {})
        if not self.dynamo:
            if args and isinstance(args[-1], dict) and not kwargs:  # its way to pass keywords
                args, kwargs = args[:-1], args[-1]
            if kwargs and not scripted:
                order = list(inspect.signature(module.forward).parameters)
                kwargs = {name: kwargs[name] for name in (*order, *kwargs) if name in kwargs}
        self.leaves, self._structure = _pytree.tree_flatten((args, kwargs))
        self._forward: Any = None

    def __call__(self, leaves: Sequence[Any]) -> list[Array]:
        """The module's outputs. It is left as it was, and so are the inputs."""
        if self._forward is None:
            self._forward = self.module.module() if self.is_program else self.module
        copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves]
        args, kwargs = _pytree.tree_unflatten(copies, self._structure)
        with torch.no_grad(), self._restored():
            outputs = _pytree.tree_leaves(self._forward(*args, **kwargs))
            return [as_array(output) for output in outputs if output is not None]

    @contextlib.contextmanager
    def _restored(self) -> Iterator[None]:
        modules = (
            list(self._forward.modules()) if isinstance(self._forward, torch.nn.Module) else []
        )
        # Some modules, such as Swin's layers, change their own settings on seeing a small input.
        states = [dict(vars(module)) for module in modules]
        modes = [module.training for module in modules]
        buffers = [
            (module, name, buffer, buffer.clone())
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
        ]
        try:
            for module in modules if not self.dynamo else ():  # as that exporter does
                module.training = False
            yield
        finally:
            for module, state, mode in zip(modules, states, modes, strict=True):
                vars(module).clear()
                vars(module).update(state)
                module.training = mode  # a scripted module keeps it elsewhere
            for module, name, buffer, values in buffers:
                if buffer.shape == values.shape and not torch.equal(buffer, values):
                    buffer.copy_(values)
                setattr(module, name, buffer)


def as_array(value: Any) -> Array:
    """A copy of a tensor or a number, as ONNX holds it."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    value = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
    return np.array((value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True))
