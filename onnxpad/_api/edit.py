"""`edit`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from onnxpad import _progress
from onnxpad._analysis.values import axis_name
from onnxpad._api import blocked as blocking
from onnxpad._api.fix import Output, failure, fixed, verifying
from onnxpad._api.request import DimRanges, Request, Targets, inputs_for, request
from onnxpad._api.result import Result
from onnxpad._edit import editor
from onnxpad._edit.names import site_label
from onnxpad._edit.patch import Patch
from onnxpad._files import protos
from onnxpad._files.convert import quiet, to_proto
from onnxpad._files.load import ModelLike, Source, load
from onnxpad._files.save import check_destination
from onnxpad._meaning.pad import ONNX_MODES, Mode
from onnxpad._passes import mode as modes
from onnxpad._passes import multiple as multiples
from onnxpad._passes.context import Context, Goal
from onnxpad._plan import rounds
from onnxpad._progress import Progress
from onnxpad._read.axes import Axes, InputAxis
from onnxpad._read.survey import Survey
from onnxpad._report import Finding, OnnxPadError, Report, Verification, printable
from onnxpad._runtime.runner import RunnerLike
from onnxpad._targets import DEFAULT

if TYPE_CHECKING:
    from onnxpad._trials.verifier import Verifier

_TORCHS_NAMES = {"circular": "wrap", "replicate": "edge", "zeros": "constant"}
_RUN_TIME_PAD = 11  # the first opset whose Pad takes amounts as an input

Told = Finding | Verification


@dataclass(frozen=True)
class Wish:
    """What is to change. A `multiple` of 0 asks for the least that the graph needs."""

    mode: Mode | None
    axes: tuple[int, ...] | None
    multiple: int | None


def edit(
    model: ModelLike,
    output: Output = None,
    *,
    mode: str | None = None,
    axes: Iterable[int] | None = None,
    multiple: int | str | None = None,
    target: Targets = DEFAULT,
    opset: str | int = "auto",
    any_size: bool = False,
    custom_op: bool = False,
    verify: bool = True,
    inputs: Mapping[str, Any] | None = None,
    dims: DimRanges | None = None,
    runner: RunnerLike | None = None,
    blocked: bool = False,
) -> Result:
    """Change what a model does at its borders, and then `fix` the result.

    Args:
        mode: wrap, reflect, edge or constant, for every border on `axes`.
        axes: Axes of the model's inputs. By default, every spatial one.
        multiple: Pad the inputs to a multiple of this, and crop the outputs back. Or "auto".

    The other arguments are those of `fix`.

    Raises:
        OnnxPadError: The model cannot be edited so, or as for `fix`.
    """
    options = {"opset": opset, "any_size": any_size, "custom_op": custom_op, "blocked": blocked}
    asked = request(target, verify=verify, inputs=inputs, dims=dims, runner=runner, **options)  # type: ignore[arg-type]
    with _progress.shown("Reading the model") as progress:
        return run_edit(model, output, asked, progress, wish(mode, axes, multiple))


def wish(mode: str | None, axes: Iterable[int] | None, multiple: int | str | None) -> Wish:
    if mode is None and multiple is None:
        raise OnnxPadError("Say what to change: a mode, a multiple, or both.")
    name = str(mode).strip().lower()
    name = _TORCHS_NAMES.get(name, name)
    if mode is not None and name not in ONNX_MODES:
        raise OnnxPadError(f"The mode must be {', '.join(ONNX_MODES)}, not '{printable(mode)}'.")
    text = str(multiple).strip().lower()
    is_number = text.isdecimal() and 1 <= int(text) <= multiples.LARGEST
    if multiple is not None and text != "auto" and not is_number:
        raise OnnxPadError(
            f"The multiple must be auto or a number from 1 to {multiples.LARGEST}, "
            f"not '{printable(multiple)}'."
        )
    try:
        listed = None if axes is None else tuple(map(operator.index, axes))
    except TypeError:
        listed = ()
    if listed == ():
        raise OnnxPadError("axes must be a list of one or more whole numbers.")
    step = None if multiple is None else int(text) if is_number else 0
    return Wish(None if mode is None else Mode(name), listed, step)


@quiet()
def run_edit(
    model: ModelLike, output: Output, asked: Request, progress: Progress, wanted: Wish
) -> Result:
    with verifying(asked, progress) as verifier:
        source = load(model)
        blocking.require_plain(source.skeleton)
        if output is not None:
            check_destination(output, source.weights.files)
        progress("Editing")
        editing = _Editing(source, wanted, asked, verifier)
        told = [*editing.to_a_multiple(), *editing.to_a_mode()]
        return fixed(model, source, output, asked, verifier, progress, told, editing.source)


class _Editing:
    """Each step leaves its result in `source`."""

    def __init__(
        self, source: Source, wanted: Wish, asked: Request, verifier: Verifier | None
    ) -> None:
        self.source, self._wanted, self._asked, self._verifier = source, wanted, asked, verifier
        self._inputs = inputs_for(source, asked)
        self._goal = Goal(asked.goal.targets, ranges=asked.goal.ranges)

    def to_a_multiple(self) -> Iterator[Told]:
        if self._wanted.multiple is None:
            return
        survey, axes, chosen = self._read()
        facts = survey.facts
        padded = [
            a for a in chosen or axes.spatial if (facts[a.value].shape or ())[a.position] is None
        ]
        if not padded or (chosen and len(padded) < len(chosen)):
            raise OnnxPadError(
                _why_not_padded([a for a in chosen or axes.spatial if a not in padded])
            )
        if facts.opset < _RUN_TIME_PAD:
            raise OnnxPadError(
                f"At opset {facts.opset} a Pad has fixed amounts. Run fix with --opset "
                f"{_RUN_TIME_PAD} first."
            )
        padding = multiples.plan(facts, axes, padded, self._wanted.multiple or None)
        for value in multiples.uncropped(facts, padding):
            cause = "This output may grow with the padding, along an axis that is not the input's."
            remedy = "It is left as the model gives it for the padded input."
            yield Finding("not-cropped", "warning", str(value.name), (), cause, remedy)
        names = " and ".join(dict.fromkeys(axis_name(*axis) for axis in padded))
        how = "" if self._wanted.multiple else ", the least that the graph needs"
        if padding.multiple == 1:
            yield _note(f"The model takes any size of {names} as it is.", "Nothing is padded.")
            return
        cause = f"{names}: padded at the end to a multiple of {padding.multiple}{how}."
        count = len({place for place, _ in padding.crops})
        yield _note(cause, f"Outputs that are cropped back: {count}.")
        before = self._apply(survey, list(multiples.propose(facts, padding)))
        if self._verifier:
            from onnxpad._trials import edits  # noqa: PLC0415

            check = functools.partial(
                edits.takes_any_size, padding, self._inputs, edits.tolerance(before)
            )
            yield self._sound(edits.checked(self._verifier.machines, before, self.source, check))

    def to_a_mode(self) -> Iterator[Told]:
        if (mode := self._wanted.mode) is None:
            return
        survey, axes, chosen = self._read()
        found = list(modes.propose(Context(survey), axes, chosen, mode))
        patches = [patch for _, patch in found if isinstance(patch, Patch)]
        for node, patch in found:
            if isinstance(patch, Patch) and patch.why == modes.ONLY_AT_MULTIPLES:
                remedy = "At other sizes its samples now lie a little elsewhere. See --multiple."
                yield Finding(
                    "assumes-multiple", "warning", site_label(node), (), patch.why, remedy
                )
        for node, why in ((node, why) for node, why in found if isinstance(why, str)):
            cause = f"This {node.op_type} keeps its border, since {why}."
            remedy = "Change it in the model's source, if it matters to you."
            yield Finding("not-changed", "warning", site_label(node), (), cause, remedy)
        yield _note(
            f"Borders that are now {mode}: {len(patches)}.", "The others were so, or are listed."
        )
        strides = {axis: axes.stride(axis) for axis in chosen or axes.spatial}
        outputs = {
            (place, i): track
            for place, value in enumerate(survey.facts.model.graph.outputs)
            for i in range(len(survey.facts[value].dims or ()))
            if (track := axes.of(value, i)) and track.axis in strides
        }
        before = self._apply(survey, patches)
        if not self._verifier:
            return
        from onnxpad._trials import edits  # noqa: PLC0415

        def check(old: edits.Run, new: edits.Run) -> edits.Outcome:
            outcome = edits.keeps_its_shapes(strides, self._inputs, old, new)
            self._sound(Verification("edit", DEFAULT, *outcome))
            if mode is not Mode.WRAP:
                return outcome
            return edits.tiles(strides, outputs, self._inputs, edits.tolerance(before), new)

        yield (step := edits.checked(self._verifier.machines, before, self.source, check))
        if step.status == "failed":
            cause = f"The result does not tile: {step.detail}."
            remedy = (
                "Look at any border that is listed as not changed, and for what depends on the "
                "position, such as an embedding or a convolution with no padding."
            )
            yield Finding("does-not-tile", "error", "", (), cause, remedy, evidence="measured")

    def _read(self) -> tuple[Survey, Axes, list[InputAxis] | None]:
        survey = rounds.read(self.source, self._goal)
        axes = Axes(survey)
        return survey, axes, None if self._wanted.axes is None else _named(axes, self._wanted.axes)

    def _apply(self, survey: Survey, changes: Sequence[Any]) -> Source:
        """Returns the model as it was."""
        before = self.source
        if editor.edit(survey.facts.model, changes):
            self.source = replace(before, skeleton=to_proto(survey.facts.model))
        return before

    def _sound(self, step: Verification) -> Verification:
        if step.status == "failed":
            opset, nodes = protos.opset(self.source.skeleton), len(self.source.skeleton.graph.node)
            raise failure(
                Report((), (), nodes, nodes, opset, opset, {"found": 0}, windows={"found": 0}), step
            )
        return step


def _named(axes: Axes, indices: Sequence[int]) -> list[InputAxis]:
    """Of each input that has spatial axes, or else of the first."""
    inputs = dict.fromkeys(axis.value for axis in axes.spatial or axes.every[:1])
    found = []
    for value in inputs:
        own = [axis for axis in axes.every if axis.value is value]
        if wrong := [i for i in indices if not -len(own) <= i < len(own)]:
            name = printable(value.name)
            raise OnnxPadError(f"The input '{name}' has {len(own)} axes, and no axis {wrong[0]}.")
        found += sorted({own[i] for i in indices}, key=lambda axis: axis.position)
    if not found:
        raise OnnxPadError("No input of the model states its axes, so none can be named.")
    return found


def _why_not_padded(fixed_axes: Sequence[InputAxis]) -> str:
    if not fixed_axes:
        return (
            "No convolution, pool or Resize works along an axis of the inputs. Name some: --axes."
        )
    value, axis = fixed_axes[0]
    return (
        f"Axis {axis} of the input '{printable(value.name)}' has a fixed size, which the model's "
        f"other sizes may be built on. Export it again with that axis dynamic."
    )


def _note(cause: str, remedy: str) -> Finding:
    return Finding("edited", "info", "", (), cause, remedy)
