"""Which elements of its input each element of a node's output reads, along one axis.

An operator that has no rule here may read anything.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from onnxpad._analysis import folding
from onnxpad._analysis.operators import as_standard
from onnxpad._analysis.sizes import BROADCASTING
from onnxpad._analysis.values import Facts, is_pad
from onnxpad._meaning.pad import Mode, Pad
from onnxpad._meaning.quantisation import PAIR
from onnxpad._meaning.window import OPERATORS
from onnxpad._read import pads
from onnxpad._read.axes import RESIZES, Place
from onnxpad._read.site import PadSite
from onnxpad._read.windows import window_of

POINTWISE = BROADCASTING.union(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast
    Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN
    LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus
    Softsign Sqrt Swish Tan Tanh ThresholdedRelu""".split()
)
PRODUCTS = ("MatMul", "MatMulInteger")
REARRANGING = frozenset(
    "Reshape Flatten Squeeze Unsqueeze Transpose DepthToSpace SpaceToDepth".split()
)
_JUST_BELOW = Fraction(1, 1 << 16)
_FINEST_SCALE = 64
# What is added to a position before it is floored.
_NEAREST = {
    "floor": Fraction(0),
    "round_prefer_floor": Fraction(1, 2) - _JUST_BELOW,
    "round_prefer_ceil": Fraction(1, 2),
    "ceil": 1 - _JUST_BELOW,
}


class Unbounded(Exception):
    """Why a node's output cannot be had from a part of the axis. It follows the node's name."""


@dataclass(frozen=True)
class Reach:
    """Output `j` reads from floor(rate * j + first) to floor(rate * j + last), padding included.

    Attributes:
        starts: Where a Pad or a Slice starts on every axis. None may move with the length.
        inwards: How many elements its padding copies from the beginning, and from the end.
    """

    rate: Fraction = Fraction(1)
    first: Fraction = Fraction(0)
    last: Fraction = Fraction(0)
    starts: tuple[object, ...] = ()
    inwards: tuple[int, int] = field(default=(0, 0), compare=False)


def of_node(node: ir.Node, facts: Facts, x: ir.Value, old: Place, new: Place | None) -> Reach:
    """The axis lies at `old` in the operand `x`, and at `new` in the output. Raises Unbounded."""
    op, rank = as_standard(node)[0], len(facts[x].dims or ())
    axis = old.position + rank
    if op in REARRANGING:
        return regrouped(new.step / old.step) if new else Reach()
    if op in OPERATORS:
        return _of_window(node, facts, axis, old)
    if op in RESIZES:
        return _of_resize(node, facts, axis, old)
    if op == "Slice":
        return _of_slice(node, facts, axis, old)
    if axis in {mixed % rank for mixed in _mixed_axes(node, op, facts, x, rank)}:
        raise Unbounded("works along the whole axis")
    return Reach()


def regrouped(rate: Fraction) -> Reach:
    """Each output is `rate` neighbours taken as one, or a part of one element."""
    return Reach(rate, last=rate - _JUST_BELOW)


def of_pad(site: PadSite, facts: Facts, old: Place) -> Reach:
    pad: Pad | None = site.pad
    if is_pad(site.last):
        pad = pads.read(site.last, facts)[1]
    elif site.last.op_type == "CenterCropPad":
        pad = getattr(pads.read_centred(site.last, facts), "pad", None)
    if pad is None or pad.shape is None or not pad.has_constant_amounts:
        raise Unbounded("pads by amounts that the sizes do not decide")
    starts = tuple((axis.index, axis.begin) for axis in pad.axes if axis.begin)
    amounts = {axis.index - len(pad.shape): axis.constant for axis in pad.axes}
    begin, end = amounts.get(old.position) or (0, 0)
    _require_alone(old, begin or end)
    if pad.mode is Mode.WRAP and max(begin, end) > 0:
        raise Unbounded("wraps around to the other end")
    copied = (min(n, 1) if pad.mode is Mode.EDGE else n + (n > 0) for n in (begin, end))
    head, tail = (0, 0) if pad.mode is Mode.CONSTANT else (max(n, 0) for n in copied)
    return Reach(Fraction(1), Fraction(-begin), Fraction(-begin), starts, (head, tail))


def _require_alone(place: Place, is_worked_on: object = True) -> None:
    if is_worked_on and not place.is_alone:
        raise Unbounded("works along an axis in which a Reshape has joined this one with others")


def _of_window(node: ir.Node, facts: Facts, axis: int, old: Place) -> Reach:
    window = window_of(node, facts)
    if window is None or (node.op_type == "FusedConv" and len(facts.inputs(node)) > 3):
        raise Unbounded("has windows that cannot be worked out")
    if window.gives_indices:
        raise Unbounded("gives indices, which count from the input's beginning")
    if axis == 0:
        return Reach()
    if axis == 1:
        raise Unbounded("takes the axis for its channels")
    _require_alone(old)
    if (span := window.spans[axis - 2]).size is None:
        raise Unbounded("has an input whose size cannot be worked out")
    begin, stride = span.amounts(span.size)[0], Fraction(span.stride)
    if span.transposed:
        return Reach(1 / stride, (begin - span.reach + stride) / stride, begin / stride)
    return Reach(stride, Fraction(-begin), Fraction(span.reach - 1 - begin))


def _of_slice(node: ir.Node, facts: Facts, axis: int, old: Place) -> Reach:
    shape, contents = facts[node.inputs[0]].shape or (), [facts[v].content for v in node.inputs]
    cuts = folding.slice_arguments(contents, facts.attributes(node))
    kept = {a % len(shape): folding.slice_range(shape[a], *cut) for a, *cut in cuts}  # type: ignore[arg-type]
    own, starts = kept.get(axis, range(0)), tuple(each.start for each in kept.values())
    _require_alone(old, axis in kept and len(own) != shape[axis])
    if own.step < 0:
        raise Unbounded("reverses the axis")
    return Reach(Fraction(own.step), Fraction(own.start), Fraction(own.start), starts)


def _of_resize(node: ir.Node, facts: Facts, axis: int, old: Place) -> Reach:
    given, (length, scale) = facts.attributes(node), _scale(node, facts, axis)
    is_old = node.op_type == "Upsample" or facts.opset < 11
    how = given.get("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    is_nearest = given.get("mode", "nearest") == "nearest"
    if how == "tf_crop_and_resize" or given.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unbounded("samples at positions that depend on the whole input's size")
    if scale == 1 and how != "tf_half_pixel_for_nn":
        return Reach()
    _require_alone(old)
    if how == "align_corners" or (how == "half_pixel_symmetric" and length * scale % 1):
        raise Unbounded(f"samples with {how}, at positions that depend on the whole length")
    # Runtimes hold the scale as a float, whose rounding decides which element is the nearest.
    if scale.denominator > _FINEST_SCALE or (is_nearest and scale.denominator.bit_count() > 1):
        raise Unbounded(f"scales by {float(scale):.6g}, so its samples drift along the axis")
    centres = {"asymmetric": Fraction(0), "tf_half_pixel_for_nn": 1 / (2 * scale)}
    at = centres.get(how, (1 / scale - 1) / 2)
    if is_nearest:
        usual = ("floor" if scale > 1 else "ceil") if is_old else "round_prefer_floor"
        at += _NEAREST[given.get("nearest_mode", usual)]
        return Reach(1 / scale, at, at)
    radius = Fraction(2 if given["mode"] == "cubic" else 1)
    radius /= min(scale, Fraction(1)) if given.get("antialias") else 1
    return Reach(1 / scale, at - radius + 1, at + radius)


def _scale(node: ir.Node, facts: Facts, axis: int) -> tuple[int, Fraction]:
    """The input's length, and the scale as the node states it or as its sizes imply it."""
    inputs, given = facts.inputs(node), facts.attributes(node)
    old, new = (facts[value].shape or () for value in (inputs[0], node.outputs[0]))
    length, resized = old[axis], new[axis]
    if length is None or resized is None:
        raise Unbounded("scales by a factor that runtimes round in different ways, or is not known")
    if len(inputs) > 3 and facts[inputs[3]].shape != (0,):
        return length, Fraction(resized, length)
    scales = given.get("scales") or facts[inputs[1 if len(inputs) == 2 else 2]].constant
    axes = [each % len(old) for each in given.get("axes", range(len(old)))]
    return length, Fraction(float(scales[axes.index(axis)]) if axis in axes else 1)  # type: ignore[index]


def _mixed_axes(node: ir.Node, op: str, facts: Facts, x: ir.Value, rank: int) -> Iterable[int]:
    """The axes on which an element reads others than its own, or is treated by its position."""
    given, inputs = facts.attributes(node), facts.inputs(node)
    second = inputs[1] if len(inputs) > 1 else None

    def from_on(axis: int) -> range:
        return range(axis % rank, rank)

    if given.get("training_mode") or given.get("broadcast"):
        return range(rank)
    if op in POINTWISE or op in ("CastLike", "Expand"):
        return ()
    if op == "Dropout":
        is_off = len(inputs) < 3 or np.array_equal(facts[inputs[2]].constant, False)  # type: ignore[arg-type]
        return () if is_off else range(rank)
    if node.op_type in PAIR:
        shape = facts[second].shape
        if shape in ((), (1,)):
            return ()
        return [given.get("axis", 1)] if len(shape or ()) == 1 else range(rank)
    if op in PRODUCTS:
        sides = zip(as_standard(node)[1], (-1, -min(rank, 2)), strict=False)
        return [contracted for value, contracted in sides if value is x]
    if op in ("Softmax", "LogSoftmax", "Hardmax"):
        is_old = facts.opset < 13
        return from_on(given.get("axis", 1)) if is_old else [given.get("axis", -1)]
    if op in ("LayerNormalization", "RMSNormalization"):
        return from_on(given.get("axis", -1))
    if op in ("InstanceNormalization", "GroupNormalization") or op.startswith("Global"):
        return from_on(1)
    if op in ("BatchNormalization", "LRN"):
        return [1] if len(node.outputs) == 1 else range(rank)
    if op in ("Concat", "Split", "ArgMax", "ArgMin"):
        return [given.get("axis", 0)]
    if op in ("LpNormalization", "TopK"):
        return [given.get("axis", -1)]
    if op == "Gather":
        return [given.get("axis", 0)] * (x is inputs[0])
    if op == "Tile":
        return [axis for axis, n in enumerate(folding.integers(facts[second].content)) if n != 1]
    if op.startswith("Reduce") or op == "CumSum":
        axes = given.get("axes", ()) if second is None else folding.integers(facts[second].content)
        return axes or range(rank)
    if op in ("LSTM", "GRU", "RNN"):
        raise Unbounded("carries a state along the whole sequence")
    raise Unbounded("is not known to read only a neighbourhood")
