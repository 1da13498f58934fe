"""How an axis is cut into runs that overlap, and which part of each run is kept.

    input    0 . . . . . . . . . . . . . . . . . . . N
    run 1    [ kept . . . . . . ) after )
    run 2              [ before [ kept . . . . . . . )

Every run starts on a multiple of the stride, and has the whole input's remainder by the stride.
Nothing is padded, so at a true edge the model's own padding acts.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from onnxpad._meaning.pad import Array


class Along(NamedTuple):
    """A tensor's `axis`, on which one element stands for `step` elements of the input."""

    axis: int
    step: Fraction

    def element(self, position: int) -> int:
        """The one that stands over this position of the input."""
        return int(position / self.step)

    def view(self, x: Array, start: int, stop: int | None) -> Array:
        """What stands over start:stop of the input."""
        kept = slice(self.element(start), None if stop is None else self.element(stop))
        return x[(slice(None),) * self.axis + (kept,)]


class Run(NamedTuple):
    """It is given start:stop, and its outputs over first:last are kept. None means to the end."""

    start: int
    stop: int
    first: int
    last: int | None

    def counted_from(self, origin: int) -> Run:
        last = None if self.last is None else self.last - origin
        return Run(self.start - origin, self.stop - origin, self.first - origin, last)


@dataclass(frozen=True)
class Cut:
    """One axis of a model. All lengths are in elements of its first input that has the axis.

    Attributes:
        before, after: What a kept output needs of the input on either side of it.
        least: The shortest run that is right, since reflection reads inwards from a true edge.
        fixed: The only length that the model takes, if it is not dynamic.
        outputs: None for an output that does not depend on the axis.
        shortfalls: By how much less than its run each output covers, where that is known.
    """

    before: int
    after: int
    stride: int
    least: int
    fixed: int | None
    inputs: Mapping[str, Along]
    outputs: Mapping[str, Along | None]
    shortfalls: Mapping[str, Fraction]

    def in_strides(self, length: int) -> int:
        return length + -length % self.stride

    def smallest_tile(self, remainder: int) -> int:
        length = self.in_strides(self.before) + self.in_strides(self.after) + self.stride
        length = max(length, self.least)
        return length + (remainder - length) % self.stride

    def start_for(self, first: int, stop: int) -> int:
        """The latest start of a run up to `stop` that keeps the outputs from `first` on."""
        start = min(first - self.before, stop - (self.fixed or self.least))
        return max(start - start % self.stride, 0)

    def last_for(self, stop: int) -> int:
        """Up to where the outputs are final, in a run that is cut at `stop`."""
        grain = math.lcm(*(along.step.numerator for along in self.outputs.values() if along))
        return (stop - self.after) // grain * grain

    def runs(self, length: int, tile: int) -> Iterator[Run]:
        """`tile` has the remainder of `length`, and is no less than the smallest."""
        first = 0
        while (stop := self.start_for(first, length) + tile) < length:
            yield Run(stop - tile, stop, first, first := self.last_for(stop))
        yield Run(self.start_for(first, length), length, first, None)
