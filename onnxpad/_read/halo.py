"""Finds how far a cut in an input is felt in the outputs.

Of each tensor that depends on the axis, one stretch is *sound*: the same as if the input went on
beyond both ends. Each node maps that stretch by its `Reach`, and branches join by intersection.
The graph is read at two lengths. A node whose reach differs between them, or whose output does not
grow in step, has no bound.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpad._analysis import floats, folding, symbols
from onnxpad._analysis.operators import as_standard
from onnxpad._files.convert import label, subgraphs, walk
from onnxpad._meaning.pad import Array
from onnxpad._read import reach
from onnxpad._read.axes import RESIZES, Place
from onnxpad._read.constant_blocks import MOST_READ
from onnxpad._read.reach import POINTWISE, PRODUCTS, REARRANGING, Reach, Unbounded
from onnxpad._read.site import PadSite
from onnxpad._read.tied_axes import TiedAxes

# The operands after the first say where the data goes, and so may follow the length.
_STEERED = (*REARRANGING, *RESIZES, "Slice", "Expand", "Tile", "Split")
_BROADCAST = (*POINTWISE, *PRODUCTS, "Concat", "LayerNormalization", "RMSNormalization")
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_DEEPEST = 32


class Obstacle(NamedTuple):
    """The first node that makes the halo unbounded, with its place among the nodes."""

    order: int
    node: str
    reason: str


@dataclass(frozen=True)
class Felt:
    """How far a cut is felt, in elements of the input. `reaches` are those of every node."""

    before: int
    after: int
    least: int
    reaches: tuple[Reach, ...]


class _Sound(NamedTuple):
    """The stretch start:stop, for a cut that is 0, 1, 2, ... elements inside each end."""

    start: Array
    stop: Array


def find(tied: TiedAxes, remainder: int) -> Felt | Obstacle:
    """For inputs whose length has this remainder by the stride."""
    return _Trace(tied, remainder).result()


class _Trace:
    def __init__(self, tied: TiedAxes, remainder: int) -> None:
        self._tied, self._dynamic = tied, tied.survey.facts
        self._lengths = tied.trial_lengths(remainder)
        self._sized = [tied.facts_at(length) for length in self._lengths]
        self._inset = np.arange(tied.stride)
        self._sound: dict[ir.Value, _Sound] = {}
        self._obstacles: dict[ir.Value, Obstacle] = {}
        self._varying: set[ir.Value] = set()  # it has no such axis, but changes with the length
        self._reaches: list[Reach] = []
        self._least = tied.settles_at
        for axis, step in tied.steps.items():
            whole = _Sound(self._inset, self._lengths[0] - self._inset)
            self._sound[axis.value] = _read_by(reach.regrouped(step), whole)
        sites = {s.last: s for s in tied.survey.sites if isinstance(s, PadSite)}
        inner = {node for site in sites.values() for node in site.nodes[:-1]}
        for order, node in enumerate(self._dynamic.model.graph):
            self._visit(order, node, sites.get(node), is_inner=node in inner)

    def result(self) -> Felt | Obstacle:
        outputs, before, after = self._dynamic.model.graph.outputs, 0, 0
        if obstacles := [self._obstacles[y] for y in outputs if y in self._obstacles]:
            return min(obstacles)
        for y in outputs:
            place, name = self._tied.place(y), label(node) if (node := y.producer()) else ""
            if y in self._varying:
                return Obstacle(0, name, "gives an output that depends on the whole length")
            if y not in self._sound:
                continue
            if place is None or not place.is_alone or self._is_shared(y, place):
                return Obstacle(0, name, "gives an output in which the axis is joined with others")
            (start, stop), (top, bottom) = self._sound[y], place.step.as_integer_ratio()
            # The last output that is not sound at the start, and the first at the end, read a cut.
            before = max(before, int(((start - 1) * top // bottom - self._inset).max()) + 1)
            beyond = self._lengths[0] - self._inset + (-(stop + 1) * top // bottom)
            after = max(after, int(beyond.max()) + 1)
        return Felt(before, after, self._least, tuple(self._reaches))

    def _visit(self, order: int, node: ir.Node, site: PadSite | None, *, is_inner: bool) -> None:
        captured = (v for graph in subgraphs(node) for n in walk(graph) for v in n.inputs)
        returned = (value for graph in subgraphs(node) for value in graph.outputs)
        inputs = [value for value in (*node.inputs, *captured, *returned) if value]
        inputs += [site.source] if site else []
        obstacles = [self._obstacles[value] for value in inputs if value in self._obstacles]
        if node.op_type in ("Shape", "Size") or is_inner or not self._has_axis(inputs):
            is_touched = self._has_axis(inputs) or not self._varying.isdisjoint(inputs)
            if is_touched or node.op_type.startswith(_RANDOM):
                self._varying.update(y for y in node.outputs if not self._is_steady(y))
        elif obstacles:
            self._obstacles |= dict.fromkeys(node.outputs, min(obstacles))
        else:
            try:
                for y in (y for y in node.outputs if y.name):
                    self._sound[y] = self._of_output(node, site, y)
            except (Unbounded, *folding.CANNOT_FOLD) as error:
                why = error if isinstance(error, Unbounded) else "has operands that are not known"
                obstacle = Obstacle(order, site.label if site else label(node), f"{why}")
                self._obstacles |= dict.fromkeys(node.outputs, obstacle)

    def _has_axis(self, values: Sequence[ir.Value]) -> bool:
        return any(value in self._sound or value in self._obstacles for value in values)

    def _is_steady(self, value: ir.Value) -> bool:
        """Whether its content is known, and owes nothing to this axis."""
        if (content := self._dynamic[value].content) is None:
            return False
        numbers = (n.top if isinstance(n, floats.Ratio) else n for n in content.flat)
        return all(leaf.name and leaf not in self._tied.lengths for leaf in symbols.leaves(numbers))

    def _is_shared(self, value: ir.Value, place: Place) -> bool:
        """The trial lengths have a batch of one, and so do not show it joined to the axis."""
        size = (self._dynamic[value].dims or ())[place.position :][:1] * place.is_alone
        return any(leaf.name and leaf not in self._tied.lengths for leaf in symbols.leaves(size))

    def _of_output(self, node: ir.Node, site: PadSite | None, y: ir.Value) -> _Sound:
        op, new = as_standard(node)[0], self._tied.place(y)
        if any(subgraphs(node)):
            raise Unbounded("holds a graph, which is not followed")
        operands = self._operands(node, site)
        stretches = []
        for x in (x for x in operands if x in self._sound):
            if (old := self._tied.place(x)) is None:
                raise Unbounded("moves the axis in a way that is not followed")
            first, *others = (
                reach.of_pad(site, facts, old) if site else reach.of_node(node, facts, x, old, new)
                for facts in self._sized
            )
            if any(other != first for other in others):
                raise Unbounded("reads at positions that move with the whole length")
            if op not in REARRANGING and first != Reach() and self._is_shared(x, old):
                raise Unbounded("works along an axis whose length another dynamic one decides too")
            self._reaches.append(first)
            self._allow_for_edges(x, old, first.inwards)
            stretches.append((old, first, _read_by(first, self._sound[x])))
        if not stretches or not self._has_only_steady_settings(node, site, operands):
            raise Unbounded("takes a weight or a setting that depends on the whole axis")
        if new is None or any(old.step * each.rate != new.step for old, each, _ in stretches):
            raise Unbounded("moves the axis in a way that is not followed")
        if not site and op in _BROADCAST:
            self._require_alike(op, operands, new)
        start = np.max([sound.start for *_, sound in stretches], axis=0)
        stop = np.min([sound.stop for *_, sound in stretches], axis=0)
        return _Sound(start.clip(0), stop.clip(max=self._length(y, new)) if new.is_alone else stop)

    def _operands(self, node: ir.Node, site: PadSite | None) -> list[ir.Value]:
        """The inputs that may have the axis."""
        op, inputs = as_standard(node)
        count = 2 if op in (*PRODUCTS, "Gather") else None if op in _BROADCAST else 1
        return [site.source] if site else [value for value in inputs[:count] if value]

    def _has_only_steady_settings(
        self, node: ir.Node, site: PadSite | None, operands: Sequence[ir.Value]
    ) -> bool:
        """Whether its other inputs, such as weights and fills, owe nothing to the axis."""
        op = "Pad" if site else as_standard(node)[0]
        others = [site.source, site.fill] if site else list(node.inputs)
        for x in operands:
            if x in self._sound or op in _BROADCAST:
                others.remove(x)
        settings = [] if op == "CastLike" else [value for value in others if value]
        return not self._has_axis(settings) and (
            op in _STEERED or self._varying.isdisjoint(settings)
        )

    def _require_alike(self, op: str, operands: Sequence[ir.Value], new: Place) -> None:
        for index, x in enumerate(operands):
            is_contracted = op in PRODUCTS and new.position == -1 - index
            if x in self._sound:
                if self._tied.place(x) != new:
                    raise Unbounded("combines elements from different places along the axis")
            elif x in self._varying if is_contracted else not self._is_even(x, new.position):
                raise Unbounded("has an operand that varies with the position or with the length")

    def _is_even(self, value: ir.Value | None, position: int, depth: int = 0) -> bool:
        """Whether it is the same all along the axis, at every length."""
        shape = self._sized[0][value].shape
        if value is None or shape is None or depth > _DEEPEST:
            return False
        is_broadcast = len(shape) < -position or shape[position] == 1
        if is_broadcast and value not in self._varying:
            return True
        if (stored := self._dynamic.stored(value, MOST_READ)) is not None:
            return bool((stored == stored.take([0], position)).all())
        if (node := value.producer()) is None or node.domain:
            return False
        if node.op_type in ("Expand", "Tile", "CastLike"):
            return self._is_even(node.inputs[0], position, depth + 1)
        return node.op_type == "ConstantOfShape" or (
            node.op_type in POINTWISE
            and all(self._is_even(x, position, depth + 1) for x in node.inputs if x)
        )

    def _length(self, y: ir.Value, place: Place) -> int:
        """Its length along the axis, which must grow with the input's, and alone."""
        shapes = [list(facts[y].shape or ()) for facts in self._sized]
        lengths = [shape.pop(place.position) if shape else None for shape in shapes]
        if lengths[0] is None or lengths[-1] is None:
            raise Unbounded("has an output whose size cannot be worked out")
        growth = (lengths[-1] - lengths[0]) * place.step
        if (
            lengths[0] < 2
            or growth != self._lengths[-1] - self._lengths[0]
            or shapes[0] != shapes[-1]
        ):
            raise Unbounded("has an output that does not grow in step with the input")
        self._require(lengths[0], 1, place)
        return lengths[0]

    def _allow_for_edges(self, x: ir.Value, place: Place, inwards: tuple[int, int]) -> None:
        """What padding copies at a true edge must be sound, though the other end is cut."""
        (start, stop), (head, tail) = self._sound[x], inwards
        if head:
            self._require(int(stop[0]), head, place)
        if tail:
            self._require(self._length(x, place) - int(start[0]), tail, place)

    def _require(self, has: int, needs: int, place: Place) -> None:
        spare = math.floor((has - needs) * place.step / self._tied.stride) * self._tied.stride
        self._least = max(self._least, self._lengths[0] - spare)


def _read_by(each: Reach, sound: _Sound) -> _Sound:
    """The outputs that read only within the stretch."""

    def first_to_reach(bound: Array, offset: Fraction) -> Array:
        (a, b), (c, d) = offset.as_integer_ratio(), each.rate.as_integer_ratio()
        return np.asarray(-((a - bound * b) * d // (b * c)))

    return _Sound(first_to_reach(sound.start, each.first), first_to_reach(sound.stop, each.last))
