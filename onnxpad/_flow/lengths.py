"""The lengths of one followed axis: its stride, and which of them the model takes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from onnxpad._analysis import symbols
from onnxpad._analysis.symbols import Integer
from onnxpad._flow.edges import Local, Step
from onnxpad._flow.layout import FollowedAxis, Part, followed
from onnxpad._flow.walk import Flow
from onnxpad._meaning.pad import Array

_LONGEST_STRIDE = 1 << 13  # a longer one comes from a Resize that drifts, which is an obstacle
_FARTHEST = 1 << 21


class Lengths:
    """Every size along the axis repeats with the `stride`, from the length `settled` on.

    So what holds at each of the `samples` holds at every length that the model takes.

    Attributes:
        least: From this length on, no tensor is empty and every rule holds.
    """

    def __init__(self, flow: Flow, axis: FollowedAxis) -> None:
        self._flow, self.axis = flow, axis
        values = [*flow.facts.model.graph.inputs, *(y for s in flow.steps for y in s.outputs)]
        parts = {part for value in values for _, part in followed(flow.layout(value), axis)}
        self._needs = {pair for s in flow.steps for pair in s.needs if self._is_own(pair[0])}
        self._equal = {pair: s for s in flow.steps[::-1] for pair in s.equal if self._is_own(*pair)}
        numbers = [part.size for part in parts] + [n for pair in self._equal for n in pair]
        for step, edge in flow.edges:
            if edge.axis is axis and isinstance(edge, Local):
                numbers += (edge.shift, edge.drift, *(step.pad.amounts if step.pad else ()))
        own = (n for n in numbers if flow.axis_of(n) is axis)
        functions = [f for n in own if (f := symbols.quasi_affine_of(n)[1])]
        periods = [part.step.numerator for part in parts] + [f.period for f in functions]
        self.stride = math.lcm(*(n for n in periods if n <= _LONGEST_STRIDE))
        self.settled = axis.length.low + max((f.start for f in functions), default=0)
        self.remainder = (axis.fixed or 0) % self.stride
        self._parts = parts

    def _is_own(self, *numbers: Integer) -> bool:
        return set(symbols.leaves(numbers)) == {self.axis.length}

    def size(self, part: Part) -> Integer:
        """The part's size at any length. In a fixed model it keeps its distance from the end."""
        if not self.axis.fixed:
            return part.size
        do = self._flow.facts.algebra.apply
        less = do("Mul", do("Sub", self.axis.fixed, self.axis.length), part.step.denominator)
        return do("Sub", part.size, do("Div", less, part.step.numerator))

    def at(self, number: Integer, lengths: Any) -> Any:
        """Evaluate a number that only this axis decides, at a length or an array of them."""
        [value] = symbols.evaluate([number], lambda _: lengths)
        return value + 0 * lengths

    @functools.cached_property
    def least(self) -> int:
        needs = [*self._needs, *((self.size(part), 1) for part in self._parts if self.axis.fixed)]
        end = self.settled + 2 * self.stride
        while True:
            lengths, known = np.arange(1, end + 1), dict[Integer, Any]()
            values = symbols.evaluate([n for n, _ in needs], lambda _, n=lengths: n, known)  # type: ignore[misc]
            fails = np.zeros(end, bool)
            for value, (_, least) in zip(values, needs, strict=True):
                fails |= value < least
            if not fails[-self.stride :].any() or end > _FARTHEST:
                return int(lengths[fails].max(initial=0)) + 1
            end *= 2

    @functools.cached_property
    def samples(self) -> Array:
        """The lengths that the model takes, up to two strides after all has settled."""
        if fixed := self.axis.fixed:
            return np.arange(fixed, self.least - 1, -self.stride)[::-1]
        lengths = np.arange(self.least, max(self.least, self.settled) + 2 * self.stride)
        fits = np.ones(len(lengths), bool)
        for _, own in self._fits(lengths):
            fits &= own
        return np.asarray(lengths[fits])

    def _fits(self, lengths: Any) -> Iterator[tuple[Step, Any]]:
        known = dict[Integer, Any]()
        for pair, step in self._equal.items():
            a, b = symbols.evaluate(pair, lambda _: lengths, known)
            yield step, a == b

    def misfit(self, length: int) -> Step | None:
        """A step whose sizes do not fit at this length."""
        return next((step for step, fits in self._fits(length) if not fits), None)

    @property
    def multiple(self) -> int | None:
        """The least number all of whose long multiples the model takes, if there is one."""
        taken = set((self.samples[self.samples >= self.settled] % self.stride).tolist())
        divisors = (m for m in range(1, self.stride + 1) if not self.stride % m)
        return next((m for m in divisors if taken.issuperset(range(0, self.stride, m))), None)

    def near(self, length: int) -> int:
        """The longest length up to this one that the model takes, or else the shortest of all."""
        below = range(length, max(length - self.stride, self.least - 1), -1)
        return next(
            (n for n in below if not self.misfit(n)), int(self.samples.min(initial=1 << 31))
        )

    def long(self, remainder: int) -> int:
        """A length with this remainder by the stride, far beyond any border."""
        return self.axis.fixed or _FARTHEST + -_FARTHEST % self.stride + remainder

    def values(self, number: Integer) -> set[int]:
        """All that a periodic number comes to, at the lengths that the model takes."""
        return {number} if isinstance(number, int) else set(self.at(number, self.samples).tolist())

    def overreach(self, edge: Local, before: Part, after: Part) -> tuple[int, int]:
        """How far the edge reads beyond each end of its operand, at most."""
        old, new, shift = (
            self.at(n, self.samples) for n in (self.size(before), self.size(after), edge.shift)
        )
        last = floor_of(edge.rate, edge.last, new - 1) - shift
        first = math.floor(edge.first) - shift
        return int((-first).max(initial=0)), int((last - old + 1).max(initial=0))


def floor_of(rate: Fraction, offset: Fraction, j: Any) -> Any:
    """floor(rate * j + offset), in integers."""
    (a, b), (c, d) = rate.as_integer_ratio(), offset.as_integer_ratio()
    return (a * d * j + c * b) // (b * d)
