"""`halo`, and how it becomes a way to cut each axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from onnxpad._files.convert import quiet, to_ir
from onnxpad._files.load import ModelLike, Source, load
from onnxpad._meaning.tiles import Along, Cut
from onnxpad._read import tied_axes
from onnxpad._read.flatten import flat_survey
from onnxpad._read.halo import Felt, Obstacle, find
from onnxpad._report import OnnxPadError, printable


@dataclass(frozen=True)
class Halo:
    """How far an output reads along one axis, in elements of the input.

    The first output stands over the first input. If the halo is unbounded, its sizes are None.

    Attributes:
        before: How far back an output reads.
        after: How far ahead.
        size: The larger of the two, in whole strides.
        stride: Tiles start on multiples of it.
        unbounded_by: The name of the first node that reads, or depends on, the whole axis.
        reason: What that node does.
    """

    before: int | None
    after: int | None
    size: int | None
    stride: int
    unbounded_by: str | None = None
    reason: str | None = None


def halo(model: ModelLike) -> dict[int, Halo]:
    """The exact halo of each spatial or time axis of the model's input, from the file alone.

    The keys are axes of the first input that has any. The figures are for a length that is a
    multiple of the stride, or for the model's own if that is fixed. Nothing is run.

    Raises:
        OnnxPadError: The model cannot be read, or has no such axis.
    """
    return {position: axis.halo for position, axis in axes_of(load(model)).items()}


def recipes(model: ModelLike) -> list[dict[str, Any]]:
    """Each halo, with all else that someone needs who cuts the tiles in another language."""

    def places(tensors: Mapping[str, Along | None]) -> list[dict[str, Any]]:
        having = ((name, along) for name, along in tensors.items() if along)
        return [{"name": k, "axis": at.axis, "scale": str(1 / at.step)} for k, at in having]

    found = []
    for position, axis in axes_of(load(model)).items():
        cut = None if axis.halo.size is None else axis.cut(axis.remainder)
        lengths = {"fixed": axis.fixed, "shortest": cut and cut.least}
        tensors = {"inputs": places(axis.inputs), "outputs": places(cut.outputs if cut else {})}
        found.append({"axis": position, **asdict(axis.halo), **lengths, **tensors})
    return found


@quiet()
def axes_of(source: Source) -> dict[int, Axis]:
    found = tied_axes.of_model(flat_survey(to_ir(source.skeleton), source.weights))
    if not found:
        raise OnnxPadError("No input of the model has a spatial or time axis.")
    return {position: Axis(position, tied) for position, tied in found.items()}


class Axis:
    """One axis of a model. What a cut does to it may hang on the length's remainder."""

    def __init__(self, position: int, tied: tied_axes.TiedAxes) -> None:
        self.position, self.tied = position, tied
        self.stride, self.fixed = tied.stride, tied.fixed
        self.remainder = (tied.fixed or 0) % tied.stride
        self.inputs = {str(a.value.name): Along(a.position, k) for a, k in tied.steps.items()}
        first = next(iter(tied.steps)).value
        self.name, self.rank = str(first.name), len(first.shape or ())
        self.felt = functools.cache(functools.partial(find, tied))

    @property
    def halo(self) -> Halo:
        felt = self.felt(self.remainder)
        if isinstance(felt, Obstacle):
            return Halo(None, None, None, self.stride, felt.node, f"It {felt.reason}.")
        size = max(felt.before, felt.after)
        return Halo(felt.before, felt.after, size + -size % self.stride, self.stride)

    def cut(self, remainder: int, given: int | None = None) -> Cut:
        """With the exact halo, or with the one that is `given`. Raises if there is none."""
        tied, felt = self.tied, self.felt(remainder)
        if isinstance(felt, Obstacle) and given is None:
            raise OnnxPadError(
                f"No halo makes tiles exact along axis {self.position}: the node "
                f"'{printable(felt.node)}' {felt.reason}."
            )
        values = tied.survey.facts.model.graph.outputs
        outputs = {str(value.name): tied.along(value) for value in values}
        if isinstance(felt, Obstacle) and (lost := [k for k, v in outputs.items() if not v]):
            raise OnnxPadError(
                f"The output '{printable(lost[0])}' cannot be put together from tiles: it is not "
                f"known to have axis {self.position} of the input."
            )
        least = felt.least if isinstance(felt, Felt) else tied.settles_at
        before = after = given or 0
        if given is None and isinstance(felt, Felt):
            before, after = felt.before, felt.after
        length, shortfalls = tied.trial_lengths(remainder)[0], {}
        for value in values:
            along, shape = outputs[name := str(value.name)], tied.facts_at(length)[value].shape
            if along and shape and (size := shape[along.axis]):
                shortfalls[name] = length - size * along.step
                # An unpadded model gives nothing over the end of a run, whatever the halo.
                after = max(after, math.ceil(shortfalls[name] + 1 - along.step))
        least, known = max(least, 1), shortfalls if isinstance(felt, Felt) else {}
        return Cut(before, after, self.stride, least, self.fixed, self.inputs, outputs, known)

    def dim(self, along: Along) -> str:
        """A name for the axis in each of the `inputs`. Those of one step share it."""
        return f"axis {self.position}" + f" / {along.step}" * (along.step != 1)

    def require_size(self, length: int) -> None:
        """A fixed-size model is exact only at its size plus a multiple of the stride."""
        if self.fixed and (length < self.fixed or (length - self.fixed) % self.stride):
            raise self._not_exact(length, f"the model's size is fixed at {self.fixed}")

    def require_usual_reach(self, length: int) -> None:
        """Raises unless every node reads at this length as at a multiple of the stride."""
        usual, own = self.felt(self.remainder), self.felt(length % self.stride)
        if isinstance(own, Obstacle):
            raise self._not_exact(length, f"the node '{printable(own.node)}' {own.reason}")
        if isinstance(usual, Felt) and own.reaches != usual.reaches:
            why = "the model then pads its beginning otherwise than the pieces so far assumed"
            raise self._not_exact(length, why)

    def _not_exact(self, length: int, why: str) -> OnnxPadError:
        below, least = length - (length - self.remainder) % self.stride, self.fixed or 1
        nearest = f"lengths that work are {below} and {below + self.stride}"
        if below < least:
            nearest = f"length that works is {max(least, below + self.stride)}"
        return OnnxPadError(
            f"Pieces cannot be exact at a length of {length} along axis {self.position}: {why}. "
            f"The nearest {nearest}."
        )
