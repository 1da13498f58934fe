"""Reads a Pad node, at any opset and however it is spelled, into the one canonical value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpad._analysis.symbols import Integer, Symbol
from onnxpad._analysis.values import Facts, has_axes
from onnxpad._files.convert import label
from onnxpad._meaning.pad import (
    LONGEST,
    Amount,
    Axis,
    Mode,
    Pad,
    RunTime,
    Shape,
    encode_fill,
    why_invalid,
)
from onnxpad._report import OnnxPadError, printable


@dataclass(frozen=True, eq=False)
class Site:
    """A pad and its place in a graph: `nodes`, in order, turn `source` into `output`.

    `amounts` gives the run-time amounts in the order of `Pad.amounts`, and `fill` a run-time
    fill. A pad that was recognised in other ops equals them from `least_length` on.
    """

    pad: Pad
    nodes: tuple[ir.Node, ...]
    source: ir.Value
    amounts: tuple[Integer, ...] = ()
    fill: ir.Value | None = None
    least_length: int | None = None

    @property
    def last(self) -> ir.Node:
        return self.nodes[-1]

    @property
    def output(self) -> ir.Value:
        return self.last.outputs[0]


@dataclass(frozen=True)
class Unreadable:
    """A Pad that is valid, but of which too little is known to rewrite it.

    `guess` has its mode and type, with amounts that could be anything.
    """

    reason: str
    guess: Pad | None


def read(node: ir.Node, facts: Facts) -> Site | Unreadable:
    """Raises if the node is not a valid Pad."""
    source, pads, fill = (*node.inputs, None, None, None)[:3]
    given = facts.attributes(node)
    if source is None or len(node.outputs) != 1 or not node.outputs[0].name:
        raise _invalid(node, "it must have an input and one output")
    if pads is None and not {"pads", "paddings"} & given.keys():
        raise _invalid(node, "it has no amounts")
    if facts[pads].dtype not in (None, ir.DataType.INT64, ir.DataType.INT32):
        raise _invalid(node, f"its amounts are {facts[pads].dtype}, not INT64")
    if len(facts[pads].dims or ()) > 1 and facts[pads].dims[0] != 1:  # type: ignore[index]
        raise _invalid(node, "its amounts are not a vector")
    if None in given.values():
        return Unreadable("its attributes are set by the callers of its function", None)
    try:
        mode = Mode(given.get("mode", "constant"))
    except ValueError:
        raise _invalid(node, f"its mode is '{printable(given['mode'])}'") from None

    element = facts[source].dtype or facts[fill].dtype
    dtype, shape = None if element is None else element.numpy(), facts[source].shape
    amounts, axes = facts.pad_operands(node, given)
    anything = (RunTime(-LONGEST, LONGEST, key) for key in (0, 1))
    guess = Pad(mode, dtype, shape, (Axis(0, None, *anything),), None)
    if has_axes(node) and axes is None:
        return Unreadable("its axes are known only at run time", guess)
    if axes is None and shape is None:
        if amounts is None:
            return Unreadable("neither its rank nor the number of its amounts is known", guess)
        shape = (None,) * (len(amounts) // 2)
    axes = _checked_axes(node, axes, shape)
    if amounts is None:
        if pads is None:
            raise _invalid(node, "its amounts are not integers")
        amounts = facts.assume_vector(pads, 2 * len(axes))
    if len(amounts) != 2 * len(axes):
        raise _invalid(node, f"it has {len(amounts)} amounts for {len(axes)} axes")

    fill_bytes: bytes | None = b""
    if mode is Mode.CONSTANT and fill is not None:
        fill_bytes = _read_fill(node, fill, facts)
    elif mode is Mode.CONSTANT and "value" in given:
        if not isinstance(given["value"], float):
            raise _invalid(node, "its fill is not a number")
        with np.errstate(all="ignore"):
            fill_bytes = encode_fill(np.array(given["value"]).astype(dtype))
        if fill_bytes and dtype is None:
            return Unreadable("its element type is not known", guess)

    pairs = dict(zip(axes, zip(amounts, amounts[len(axes) :], strict=False), strict=True))
    keys: dict[Symbol, int] = {}
    pad = Pad(mode, dtype, shape, (), fill_bytes).with_axes(
        Axis(i, shape[i] if shape else None, *(_amount(node, a, keys) for a in pairs[i]))
        for i in sorted(pairs)
    )
    for axis in pad.axes:
        if (
            axis.size is not None
            and axis.fixed
            and (why := why_invalid(mode, axis.size, *axis.fixed))
        ):
            if node.graph is not facts.model.graph:  # it may lie in a branch that never runs
                return Unreadable(f"on axis {axis.index}, {why}", None)
            raise _invalid(node, f"on axis {axis.index}, {why}")
    ordered = tuple(pairs.get(i, (0, 0))[side] for side in (0, 1) for i in pad.listed_axes)
    return Site(pad, (node,), source, ordered, fill if fill_bytes is None else None)


def _checked_axes(node: ir.Node, axes: Sequence[int] | None, shape: Shape | None) -> list[int]:
    if axes is None:
        return list(range(len(shape or ())))
    if shape is not None:
        if not all(-len(shape) <= axis < len(shape) for axis in axes):
            raise _invalid(node, f"its axes {list(axes)} do not fit rank {len(shape)}")
        axes = [axis % len(shape) for axis in axes]
    if len(set(axes)) < len(axes):
        raise _invalid(node, f"its axes {list(axes)} repeat")
    return list(axes)


def _amount(node: ir.Node, amount: Integer, keys: dict[Symbol, int]) -> Amount:
    if isinstance(amount, Symbol):
        key = keys.setdefault(amount, len(keys))
        return RunTime(max(amount.low, -LONGEST), min(amount.high, LONGEST), key, amount.from_data)
    if abs(amount) > LONGEST:
        raise _invalid(node, f"an amount of {amount:,} is beyond the limit of {LONGEST:,}")
    return amount


def _read_fill(node: ir.Node, fill: ir.Value, facts: Facts) -> bytes | None:
    known, data = facts[fill], facts[node.inputs[0]]
    if known.dtype and data.dtype and known.dtype != data.dtype:
        raise _invalid(node, f"its fill is {known.dtype} and its data is {data.dtype}")
    if any(size not in (None, 1) for size in known.shape or ()):
        raise _invalid(node, "its fill is not a single value")
    return None if known.constant is None else encode_fill(known.constant)


def _invalid(node: ir.Node, why: str) -> OnnxPadError:
    return OnnxPadError(f"The Pad '{printable(label(node))}' is invalid: {why}.")
