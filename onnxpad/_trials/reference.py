"""Runs a small model on onnx's reference implementation, with Pad as we define it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from onnxpad._meaning import pad as _padding
from onnxpad._meaning.op import CUSTOM_DOMAIN
from onnxpad._meaning.pad import Array, Mode


class Pad(OpRun):
    op_domain = ""

    def _run(self, x: Array, *operands: Any, **_: Any) -> tuple[Array]:
        given = {a.name: onnx.helper.get_attribute_value(a) for a in self.onnx_node.attribute}
        amounts, fill, axes = (*operands, None, None, None)[:3]
        if amounts is None:
            amounts = given["pads"]
            fill = np.array(given["value"], x.dtype) if "value" in given else None
        axes = range(x.ndim) if axes is None else axes
        ends = np.reshape(amounts, (2, len(axes))).tolist()
        mode = Mode(given.get("mode", b"constant").decode())
        return (_padding.apply(x, mode, zip(axes, *ends, strict=True), fill),)


class Expand(OpRun):
    """onnx's own multiplies by ones, which fails on strings and may change a NaN."""

    op_domain = ""

    def _run(self, x: Array, shape: Array) -> tuple[Array]:
        return (np.broadcast_to(x, np.broadcast_shapes(x.shape, shape.tolist())),)


class Gather(OpRun):
    """onnx's own loses the shape of an empty tensor."""

    op_domain = ""

    def _run(self, x: Array, indices: Array, axis: int = 0) -> tuple[Array]:
        return (np.asarray(x.take(indices, axis), x.dtype),)


_OPS = [Pad, Expand, Gather, type("Pad", (Pad,), {"op_domain": CUSTOM_DOMAIN})]


class Evaluator:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._evaluator = ReferenceEvaluator(model, new_ops=_OPS)

    def __call__(self, feeds: Mapping[str, Array]) -> Array:
        """The model's first output."""
        return np.asarray(self._evaluator.run(None, dict(feeds))[0])  # type: ignore[index]


def identical(got: Array, want: Array) -> bool:
    """Bit for bit."""
    if want.dtype.kind in "OU":
        return got.shape == want.shape and got.tolist() == want.tolist()
    return (got.shape, got.dtype) == (want.shape, want.dtype) and got.tobytes() == want.tobytes()
