"""The axes of the inputs that must be cut together, their stride, and where they come out."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction

import onnx_ir as ir

from onnxpad._analysis import symbols
from onnxpad._analysis.constraints import ROUND_LENGTH
from onnxpad._analysis.operators import as_standard
from onnxpad._analysis.periodic import QuasiAffine
from onnxpad._analysis.sizes import BROADCASTING
from onnxpad._analysis.values import Facts, axis_name
from onnxpad._meaning.tiles import Along
from onnxpad._read.axes import Axes, InputAxis, Place, at_lengths
from onnxpad._read.survey import Survey

_LONGEST_STRIDE = 1 << 13  # a longer one comes from a Resize that drifts, which is refused


def of_model(survey: Survey) -> dict[int, TiedAxes]:
    """By the spatial or time axes of the first input that has any.

    If no window or Resize tells which those are, they are the dynamic axes after the first.
    """
    axes, facts = Axes(survey), survey.facts
    others = [axis for axis in axes.every if axis.position]
    dynamic = [a for a in others if (facts[a.value].shape or ())[a.position] is None]
    found = axes.spatial or dynamic or [axis for axis in others if axis.position > 1]
    return {a.position: TiedAxes(survey, axes, a) for a in found if a.value is found[0].value}


class TiedAxes:
    """An axis, with those of other inputs that have its name or are combined with it.

    Attributes:
        steps: How many elements of the first axis one element of each stands for.
        lengths: The symbols of those that are dynamic.
        fixed: The length of the first, if one of them is not dynamic.
        settles_at: The length from which all size arithmetic repeats with the stride.
    """

    def __init__(self, survey: Survey, axes: Axes, first: InputAxis) -> None:
        self.survey, self._axes, facts = survey, axes, survey.facts
        self.steps = {first: Fraction(1)}
        ties = list(self._ties())
        while new := [(b, self.steps[a] * k) for a, b, k in ties if self._joins(a, b)]:
            self.steps[new[0][0]] = new[0][1]
        sizes = {(facts[a.value].dims or ())[a.position]: k for a, k in self.steps.items()}
        self.lengths = {n: k for n, k in sizes.items() if isinstance(n, symbols.Symbol)}
        self.fixed = next((int(n * k) for n, k in sizes.items() if isinstance(n, int)), None)
        values = [value for node in facts.model.graph for value in node.outputs]
        periodic = list(self._periodic(values))
        steps = [place.step for value in values if (place := self.place(value))]
        steps += (*self.steps.values(), *(f.period * k for f, k in periodic))
        self.stride = math.lcm(*(k.numerator for k in steps if k.numerator <= _LONGEST_STRIDE))
        self.settles_at = max((math.ceil(f.start * k) for f, k in periodic), default=0)
        self.facts_at = functools.lru_cache(4)(self._facts_at)

    def place(self, value: ir.Value | None) -> Place | None:
        return self._axes.place(value, self.steps)

    def trial_lengths(self, remainder: int) -> tuple[int, ...]:
        """Two long ones with this remainder by the stride, or the only one that the model takes."""
        length = ROUND_LENGTH + -ROUND_LENGTH % self.stride + remainder
        return (self.fixed,) if self.fixed else (length, length + self.stride)

    def along(self, output: ir.Value) -> Along | None:
        """Where an output has the axis. If that was not followed, its growth may still tell."""
        lengths = self.trial_lengths(0)
        short, long = (self.facts_at(n)[output].shape or () for n in (lengths[0], lengths[-1]))
        if (place := self.place(output)) and place.is_alone:
            return Along(place.position + len(short), place.step)
        pairs = enumerate(zip(short, long, strict=False))
        grown = [(i, b - a) for i, (a, b) in pairs if a and b and b > a]
        if place or len(grown) != 1:
            return None
        return Along(grown[0][0], Fraction(self.stride, grown[0][1]))

    def _facts_at(self, length: int) -> Facts:
        return at_lengths(self.survey, {a: math.ceil(length / k) for a, k in self.steps.items()})

    def _joins(self, known: InputAxis, other: InputAxis) -> bool:
        return known in self.steps and all(other.value is not axis.value for axis in self.steps)

    def _ties(self) -> Iterator[tuple[InputAxis, InputAxis, Fraction]]:
        """Two axes, and how many elements of the first stand for one of the second."""
        axes, facts = self._axes, self._axes.sized
        for node in facts.model.graph:
            op, inputs = as_standard(node)
            rank = len(facts[node.outputs[0]].dims or ()) if node.outputs else 0
            for position in range(-rank, 0) if op in (*BROADCASTING, "Concat") else ():
                if op == "Concat" and facts.attributes(node).get("axis") in (
                    position,
                    position + rank,
                ):
                    continue
                wide = (x for x in inputs if (facts[x].shape or ())[position:][:1] != (1,))
                origins = filter(None, (axes.of(x, position) for x in wide))
                for a, b in itertools.permutations(dict.fromkeys(origins), 2):
                    yield a.axis, b.axis, a.step / b.step
        for one, other in itertools.permutations(axes.spatial, 2):
            if axis_name(*one) == axis_name(*other) and other.position:
                yield one, other, Fraction(1)

    def _periodic(self, values: list[ir.Value]) -> Iterator[tuple[QuasiAffine, Fraction]]:
        """Every size and amount that one of the axes decides, and that axis's step."""
        for fact in map(self.survey.facts.__getitem__, values):
            for number in (
                *(fact.dims or ()),
                *(() if fact.content is None else fact.content.flat),
            ):
                if isinstance(number, symbols.Symbol) and number.axis in self.lengths:
                    if number.function is not None:
                        yield number.function, self.lengths[number.axis]
