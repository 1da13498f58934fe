"""Follows the axes of the model's inputs through the graph, and how coarse each has become.

    x: [1, 3, H, W]                 H and W, each at step 1
    Conv, stride 2                  H and W, each at step 2
    Reshape to [1, C, H/2 * W/2]    one axis of two parts, which is neither
    Reshape back, Transpose         H and W again, wherever they now lie

Dynamic axes are given a stand-in length that every usual stride divides.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import onnx_ir as ir

from onnxpad._analysis import folding
from onnxpad._analysis.constraints import ROUND_LENGTH
from onnxpad._analysis.inference import Fact
from onnxpad._analysis.operators import as_standard
from onnxpad._analysis.values import Facts, axis_name
from onnxpad._files.convert import subgraphs
from onnxpad._read.site import PadSite
from onnxpad._read.survey import Survey
from onnxpad._read.windows import window_of

_KEEP_THE_ORDER = ("Pad", "CenterCropPad")
_REARRANGE = ("Concat", "Split", "Tile")
_SHUFFLE = ("GatherElements", "ScatterElements", "ScatterND", "ReverseSequence", "TopK", "DFT")
_MIX_THE_AXES = ("Einsum", "Gemm", "Shape", "NonZero")
RESIZES = ("Resize", "Upsample")


class InputAxis(NamedTuple):
    value: ir.Value
    position: int


@dataclass(frozen=True)
class AxisOrigin:
    """One element along a tensor's axis stands for `step` elements of the input's `axis`.

    `direction` is 1 if they are in the input's order, -1 if reversed, and 0 if rearranged.
    """

    axis: InputAxis
    step: Fraction = Fraction(1)
    direction: int = 1


class Place(NamedTuple):
    """Where an input's axis lies in a tensor: at `position`, counted from the last axis as -1.

    If a Reshape has joined it with others there, `inner` is the size of those that follow it.
    """

    position: int
    step: Fraction
    inner: int | None = None

    @property
    def is_alone(self) -> bool:
        return self.inner is None


class _Part(NamedTuple):
    origin: AxisOrigin | None
    size: int | None


_Layout = list[list[_Part]]
"""For each axis, what a Reshape has joined in it, the outermost first."""


def at_lengths(survey: Survey, lengths: Mapping[InputAxis, int]) -> Facts:
    """The facts with every input at a fixed size.

    Any other dynamic axis gets a round length, or one that the graph takes if it takes only a few.
    A dynamic first axis is taken for a batch of one.
    """
    facts, given = survey.facts, {}

    def length(value: ir.Value, axis: int, rank: int) -> int:
        allowed = survey.allowed_lengths.get(axis_name(value, axis))
        usual = 1 if axis == 0 < rank - 1 else ROUND_LENGTH
        usual = allowed.lengths[-1] if allowed and not allowed.period else usual
        return lengths.get(InputAxis(value, axis), usual)

    for value in facts.model.graph.inputs:
        if (shape := facts[value].shape) is not None and None in shape:
            sizes = (length(value, i, len(shape)) if n is None else n for i, n in enumerate(shape))
            given[value] = Fact(facts[value].dtype, tuple(sizes))
    return Facts(facts.model, facts.weights, given=given) if given else facts


class Axes:
    """`spatial` are the inputs' axes along which some convolution, pool or Resize works.

    `sized` are the facts at the stand-in lengths.
    """

    def __init__(self, survey: Survey) -> None:
        self._dynamic, self.sized = survey.facts, at_lengths(survey, {})
        self._sources = {s.output: s.source for s in survey.sites if isinstance(s, PadSite)}
        self._layouts: dict[ir.Value, _Layout] = {}
        self._origins: dict[ir.Value, list[AxisOrigin | None]] = {}
        self._strides: dict[InputAxis, int] = {}
        self._worked: set[InputAxis] = set()
        graph = survey.facts.model.graph
        inputs = [value for value in graph.inputs if not value.is_initializer()]
        for value in inputs:
            sizes = enumerate(self._shape(value))
            self._record(value, [[_Part(AxisOrigin(InputAxis(value, i)), n)] for i, n in sizes])
        self._visit(graph)
        self.every = [InputAxis(v, i) for v in inputs for i in range(len(self._shape(v)))]
        self.spatial = self._with_namesakes(self._worked)

    def of(self, value: ir.Value | None, axis: int) -> AxisOrigin | None:
        origins = self._origins.get(value, []) if value else []
        return origins[axis] if -len(origins) <= axis < len(origins) else None

    def place(self, value: ir.Value | None, steps: Mapping[InputAxis, Fraction]) -> Place | None:
        """The one place of any of these axes, if it has just one. `steps` scale each of them."""
        places, layout = [], self._layout(value)
        for position, parts in enumerate(layout, -len(layout)):
            if (origin := _origin(parts)) and origin.axis in steps:
                places.append(Place(position, origin.step * steps[origin.axis]))
                continue
            for index, (origin, _) in enumerate(parts):
                if origin and origin.axis in steps:
                    inner = math.prod(part.size or 0 for part in parts[index + 1 :])
                    places.append(Place(position, origin.step * steps[origin.axis], inner))
        return places[0] if len(places) == 1 else None

    def stride(self, axis: InputAxis) -> int:
        """The least shift along it that is a whole number of elements everywhere."""
        return self._strides.get(axis, 1)

    def _with_namesakes(self, axes: set[InputAxis]) -> list[InputAxis]:
        """A mask that is only multiplied in has the axes of the image, under the same names."""

        names = {axis_name(*axis) for axis in axes}
        return [axis for axis in self.every if axis_name(*axis) in names]

    def _shape(self, value: ir.Value | None) -> Sequence[int | None]:
        return self.sized[value].shape or ()

    def _layout(self, value: ir.Value | None) -> _Layout:
        known = self._layouts.get(value) if value else None
        return known or [[_Part(None, size)] for size in self._shape(value)]

    def _record(self, value: ir.Value, layout: _Layout) -> None:
        """A function's values keep only the origins on which all of its calls agree."""
        self._layouts[value], origins = layout, list(map(_origin, layout))
        for origin in filter(None, origins):
            self._strides[origin.axis] = math.lcm(self.stride(origin.axis), origin.step.numerator)
        old = self._origins.get(value, origins)
        pairs = zip(old, origins, strict=True) if len(old) == len(origins) else ()
        self._origins[value] = [a if a and b and a.axis == b.axis else None for a, b in pairs]

    def _visit(self, graph: ir.Graph) -> list[_Layout]:
        for node in graph:
            layouts: list[_Layout] = []
            if (function := self.sized.callee(node)) is not None:
                for inner, outer in zip(function.inputs, node.inputs, strict=False):
                    self._record(inner, self._layout(outer))
                layouts = self._visit(function.graph)
            elif branches := [self._visit(inner) for inner in subgraphs(node)]:
                if node.op_type == "If":
                    layouts = [a if a == b else [] for a, b in zip(*branches, strict=False)]
            elif node.inputs and node.op_type not in _MIX_THE_AXES:
                with contextlib.suppress(*folding.CANNOT_FOLD):
                    layouts = [self._output(node, value) for value in node.outputs]
            for value, layout in zip(node.outputs, layouts, strict=False):
                self._record(value, layout)
        return [self._layout(value) for value in graph.outputs]

    def _output(self, node: ir.Node, y: ir.Value) -> _Layout:
        (op, inputs), given, shape = as_standard(node), self.sized.attributes(node), self._shape(y)
        x = self._layout(self._sources.get(y, inputs[0]))
        if op == "Concat" and y not in self._sources:
            x = max(map(self._layout, inputs), key=lambda own: sum(map(bool, map(_origin, own))))
        resized = functools.partial(_resized, x, shape)
        if y in self._sources or op in _KEEP_THE_ORDER:
            return resized({})
        if op in _REARRANGE:
            before = [self._shape(value) for value in (inputs if op == "Concat" else inputs[:1])]
            moved = (
                i for i, n in enumerate(shape) if any(own[i : i + 1] != (n,) for own in before)
            )
            return _turned(resized({}), dict.fromkeys(moved, 0))
        if op in _SHUFFLE:
            return _turned(self._broadcast(node, shape), dict.fromkeys(range(len(shape)), 0))
        if (window := window_of(node, self.sized)) is not None:
            steps = [Fraction(s.stride) ** (-1 if s.transposed else 1) for s in window.spans]
            return self._worked_on(
                resized({1: None, **dict(enumerate(steps, 2))}), range(2, len(x))
            )
        if op in RESIZES:
            ratios = {i: self._ratio(node, i) for i in range(len(x))}
            return self._worked_on(resized(ratios), [i for i in ratios if ratios[i] != 1])
        if op in ("DepthToSpace", "SpaceToDepth"):
            step = Fraction(given["blocksize"]) ** (1 if op == "SpaceToDepth" else -1)
            return resized({1: None, 2: step, 3: step})
        if op == "Slice":
            cuts = folding.slice_arguments([self.sized[v].content for v in node.inputs], given)
            sliced = resized({axis % len(x): Fraction(abs(step)) for axis, *_, step in cuts})
            return _turned(sliced, {axis % len(x): -1 for axis, *_, step in cuts if step < 0})
        if op == "Transpose":
            return [x[i] for i in given.get("perm") or range(len(x))[::-1]]
        if op in ("Reshape", "Squeeze", "Unsqueeze", "Flatten"):
            return _reshaped(x, shape)
        if op == "Gather":
            axis = given.get("axis", 0) % len(x)
            return [*x[:axis], *self._layout(node.inputs[1]), *x[axis + 1 :]]
        if op.startswith(("Reduce", "ArgM")) and not given.get("keepdims", 1):
            stated = self.sized[node.inputs[1]].constant if len(node.inputs) > 1 else None
            gone = given.get("axes", [given.get("axis", 0)] if stated is None else stated)
            kept = [x[i] for i in range(len(x)) if i not in {a % len(x) for a in gone}]
            return kept if len(kept) == len(shape) else []
        return self._broadcast(node, shape)

    def _worked_on(self, layout: _Layout, axes: Sequence[int]) -> _Layout:
        self._worked.update(origin.axis for i in axes if (origin := _origin(layout[i])))
        return layout

    def _ratio(self, node: ir.Node, axis: int) -> Fraction | None:
        """The old length over the new. None if unknown, or if a dynamic axis gets a fixed size."""
        ends = (node.inputs[0], node.outputs[0])
        old, new = (self._shape(value)[axis] for value in ends)
        was_open, is_open = ((self._dynamic[v].shape or [None] * 64)[axis] is None for v in ends)
        return Fraction(old, new) if old and new and (is_open or not was_open) else None

    def _broadcast(self, node: ir.Node, shape: Sequence[int | None]) -> _Layout:
        """Each axis is that of an operand which has the same size there, counted from the last."""
        layout: _Layout = [[_Part(None, size)] for size in shape]
        for value in reversed(node.inputs):
            own, sizes = self._layout(value), self._shape(value)
            for i in range(-len(own), 0) if len(sizes) == len(own) <= len(shape) else ():
                # A branch that was rolled and rolled back may be added to one that never was.
                is_worse = _is_in_order(layout[i]) and not _is_in_order(own[i])
                if sizes[i] == shape[i] and any(part.origin for part in own[i]) and not is_worse:
                    layout[i] = own[i]
        return layout


def _origin(parts: Sequence[_Part]) -> AxisOrigin | None:
    """Each part after the first makes the axis finer, unless it is another axis of the input."""
    first, *finer = [part for part in parts if part.size != 1] or [*parts[:1], _Part(None, 1)]
    if first.origin is None or any(part.origin or not part.size for part in finer):
        return None
    return replace(
        first.origin, step=first.origin.step / math.prod(part.size or 1 for part in finer)
    )


def _resized(
    x: _Layout, shape: Sequence[int | None], steps: Mapping[int, Fraction | None]
) -> _Layout:
    """The same axes at other sizes, and coarser by `steps`. None says that an axis is a new one."""

    def one(parts: list[_Part], size: int | None, step: Fraction | None) -> list[_Part]:
        if step == 1 and size == math.prod(part.size or 0 for part in parts):
            return parts
        origin = _origin(parts)
        return [_Part(replace(origin, step=origin.step * step) if origin and step else None, size)]

    sizes = shape or [None] * len(x)
    pairs = enumerate(zip(x, sizes, strict=True))
    return [one(parts, size, steps.get(i, Fraction(1))) for i, (parts, size) in pairs]


def _reshaped(x: _Layout, shape: Sequence[int | None]) -> _Layout:
    """Deals the parts out in order. Of one that is cut in two, the outer keeps the origin."""
    pending = [part for parts in x for part in parts if part.size != 1][::-1]
    layout: _Layout = []
    for size in shape:
        parts, left = [], size
        while left != 1:
            origin, length = pending.pop()
            if not left or not length or max(left, length) % min(left, length):
                return []
            if length > left:
                pending.append(_Part(None, rest := length // left))
                origin, length = origin and replace(origin, step=origin.step * rest), left
            parts.append(_Part(origin, length))
            left //= length
        layout.append(parts or [_Part(None, 1)])
    return layout


def _is_in_order(parts: Sequence[_Part]) -> bool:
    return any(part.origin and part.origin.direction == 1 for part in parts)


def _turned(x: _Layout, factors: Mapping[int, int]) -> _Layout:
    """The same axes, with the direction of some multiplied by a factor."""

    def turn(part: _Part, factor: int) -> _Part:
        origin = part.origin and replace(part.origin, direction=part.origin.direction * factor)
        return _Part(origin, part.size)

    return [[turn(part, factors.get(i, 1)) for part in parts] for i, parts in enumerate(x)]
