"""Finds how far a cut in the inputs is felt in the outputs.

Of each tensor that has the axis, one range is *valid*: the same as if the input went on beyond both
ends. Each step maps that range by its edges, and branches join by intersection.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpad._flow.edges import Edge, Local, Opaque, Step
from onnxpad._flow.layout import Part, alone, followed
from onnxpad._flow.lengths import Lengths
from onnxpad._flow.walk import Flow
from onnxpad._meaning.pad import Array, Mode


class Obstacle(NamedTuple):
    """An edge across which no halo is known to carry a cut."""

    step: Step
    edge: Edge


@dataclass(frozen=True)
class Extent:
    """How far a cut is felt, in elements of the input.

    `least` is the shortest piece that is right. `shifts` say where each step then starts to read.
    """

    before: int
    after: int
    least: int
    shifts: tuple[int, ...]


class _ValidRange(NamedTuple):
    """The range start:stop, for a cut that is 0, 1, 2, ... elements inside each end."""

    start: Array
    stop: Array


def is_local(edge: Edge) -> bool:
    """Whether it reads only a neighbourhood. Wrap reads the other end."""
    return isinstance(edge, Local) and not (edge.border and edge.border.mode is Mode.WRAP)


def obstacles(flow: Flow, lengths: Lengths, remainder: int) -> list[Obstacle]:
    """List every obstacle along the axis, in the graph's order, at lengths of this remainder."""
    axis, length = lengths.axis, lengths.long(remainder)
    found = [
        Obstacle(step, edge)
        for step, edge in flow.edges
        if edge.axis is axis
        and (not is_local(edge) or (isinstance(edge, Local) and lengths.at(edge.drift, length)))
    ]
    for y in flow.facts.model.graph.outputs:
        layout, step = flow.layout(y), flow.step_of.get(y.producer())  # type: ignore[arg-type]
        why = "gives an output that depends on the whole length" * (axis in flow.lengths_in(y))
        if any(not alone(layout[position]) for position, _ in followed(layout, axis)):
            why = "gives an output in which the axis is joined with others"
        if why and step:
            found.append(Obstacle(step, Opaque(axis=axis, what="an output", why=why)))
    return found


def extent(
    flow: Flow, lengths: Lengths, remainder: int, steps: Sequence[Step], outputs: Iterable[ir.Value]
) -> Extent:
    """Fold the reach of steps that hold no obstacle. Whatever they do not make is cut."""
    axis, length, inset = lengths.axis, lengths.long(remainder), np.arange(lengths.stride)
    valid: dict[ir.Value, _ValidRange] = {}
    least, shifts = max(lengths.least, lengths.settled), []

    def size_of(part: Part) -> int:
        return int(lengths.at(part.size, length))

    def whole(part: Part) -> _ValidRange:
        lost = -(-inset * part.step.denominator // part.step.numerator)
        return _ValidRange(lost, size_of(part) - lost)

    for step in steps:
        ranges, edges = [], {e.operand: e for e in step.along(axis) if isinstance(e, Local)}
        for index, x in enumerate(step.inputs):
            if x is None or (place := flow.part(x, axis)) is None:
                continue
            own = valid.get(x) or whole(place[1])
            if edge := edges.get(index):
                shifts.append(shift := int(lengths.at(edge.shift, length)))
                if step.pad and edge.border and edge.border.mode is not Mode.CONSTANT:
                    # What is copied at a true edge must be valid, though the other end is cut.
                    grown = (flow.part(step.outputs[0], axis) or place)[1]
                    widest = max(shift, size_of(grown) - size_of(place[1]) - shift)
                    copied = 1 if edge.border.mode is Mode.EDGE else widest + 1
                    spare = min(own.stop[0], size_of(place[1]) - own.start[0]) - copied
                    strides = math.floor(int(spare) * place[1].step / lengths.stride)
                    least = max(least, length - strides * lengths.stride)
                own = _read_by(edge, shift, own)
            ranges.append(own)
        for y in step.outputs:
            if place := flow.part(y, axis):
                starts, stops = zip(*(ranges or [whole(place[1])]), strict=True)
                start, stop = np.max(starts, 0).clip(0), np.min(stops, 0)
                valid[y] = _ValidRange(start, stop.clip(max=size_of(place[1])))
    before = after = 0
    for y in outputs:
        if place := flow.part(y, axis):
            (start, stop), (top, bottom) = (
                valid.get(y) or whole(place[1]),
                place[1].step.as_integer_ratio(),
            )
            # The last output that is not valid at the start, and the first at the end, read a cut.
            before = max(before, int(((start - 1) * top // bottom - inset).max()) + 1)
            after = max(after, int((length - inset + (-(stop + 1) * top // bottom)).max()) + 1)
    return Extent(before, after, least, tuple(shifts))


def _read_by(edge: Local, shift: int, valid: _ValidRange) -> _ValidRange:
    """The outputs that read only within the range."""

    def first_to_reach(bound: Array, offset: Fraction) -> Array:
        (a, b), (c, d) = (offset - shift).as_integer_ratio(), edge.rate.as_integer_ratio()
        return np.asarray(-((a - bound * b) * d // (b * c)))

    return _ValidRange(
        first_to_reach(valid.start, edge.first), first_to_reach(valid.stop, edge.last)
    )
