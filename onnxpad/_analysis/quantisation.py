"""The values that a quantised tensor can take.

Moving data makes no new values, so a Quantize and Dequantize pair with the data's own scale and
zero point changes nothing. Quantisers put such a pair around every node.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxpad._analysis.inference import Fact
from onnxpad._meaning.pad import Array

QUANTISE, DEQUANTISE = OPS = ("QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class Quantisation:
    """One float32 scale and one zero point of at most 16 bits: there a round trip is exact."""

    scale: float
    zero: int
    dtype: np.dtype[Any]

    @property
    def operands(self) -> tuple[Array, Array]:
        return np.array(self.scale, np.float32), np.array(self.zero, self.dtype)

    def quantise(self, x: Array) -> Array:
        limits, steps = np.iinfo(self.dtype), np.rint(x / self.operands[0])
        return np.asarray(np.clip(steps + self.zero, limits.min, limits.max), self.dtype)

    def dequantise(self, q: Array) -> Array:
        return np.asarray((q.astype(np.float32) - self.zero) * self.operands[0], np.float32)

    def holds(self, x: Array) -> bool:
        is_plain = x.dtype == np.float32 and bool(np.isfinite(x).all())
        return is_plain and self.dequantise(self.quantise(x)).tobytes() == x.tobytes()


def read(inputs: Sequence[Fact]) -> Quantisation | None:
    """Read the scale and zero point from the inputs of a QuantizeLinear or a DequantizeLinear."""
    if len(inputs) != 3:
        return None
    scale, zero = inputs[1].constant, inputs[2].constant
    if scale is None or zero is None or scale.size != 1 or zero.size != 1:
        return None
    is_exact = scale.dtype == np.float32 and zero.dtype.kind in "iu" and zero.itemsize <= 2
    return (
        Quantisation(scale.item(), zero.item(), zero.dtype)
        if is_exact and 1e-30 < scale < 1e30
        else None
    )


def fold(op: str, inputs: Sequence[Fact]) -> Array | None:
    """Quantise or dequantise one constant element, such as a Pad's fill."""
    if (params := read(inputs)) is None or (x := inputs[0].constant) is None or x.size != 1:
        return None
    if op == DEQUANTISE:
        return params.dequantise(x) if x.dtype == params.dtype else None
    return params.quantise(x) if x.dtype == np.float32 and np.isfinite(x).all() else None


def is_quantised_op(op_type: str) -> bool:
    """Whether an operator rounds its output to a few bits."""
    return op_type.startswith(("QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm"))
