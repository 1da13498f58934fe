"""`edit`."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from onnxpad import _findings as kinds
from onnxpad import _progress
from onnxpad._analysis.values import axis_name
from onnxpad._api.fix import Output, fix_source, load_for_writing, verifying, write
from onnxpad._api.request import DimRanges, Request, Targets, inputs_for, request
from onnxpad._api.result import Result
from onnxpad._compare.machines import RunnerLike
from onnxpad._edit import editor
from onnxpad._edit.names import site_label
from onnxpad._edit.patch import Change
from onnxpad._files.convert import quiet, to_proto
from onnxpad._files.load import ModelLike, Source
from onnxpad._meaning.pad import ONNX_MODES, Mode
from onnxpad._passes import mode as modes
from onnxpad._passes import multiple as multiples
from onnxpad._passes.context import Context
from onnxpad._plan import rounds
from onnxpad._progress import Progress
from onnxpad._read.axes import Axes, InputAxis
from onnxpad._read.survey import Survey
from onnxpad._report import OnnxPadError, printable
from onnxpad._verify.verdict import Verdict

if TYPE_CHECKING:
    from onnxpad._verify.verifier import Verifier

_TORCHS_NAMES = {"circular": "wrap", "replicate": "edge", "zeros": "constant"}
_RUN_TIME_PAD = 11  # the first opset whose Pad takes amounts as an input


@dataclass(frozen=True)
class Edit:
    """What is to change. A `multiple` of 0 asks for the smallest that the graph needs."""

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
    target: Targets | None = None,
    opset: str | int = "auto",
    any_size: bool = False,
    custom_op: bool = False,
    verify: bool = True,
    inputs: Mapping[str, Any] | None = None,
    dims: DimRanges | None = None,
    runner: RunnerLike | None = None,
    blocked: bool = False,
    strict: bool = False,
    tolerance: float | None = None,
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
    asked = request(
        target,
        opset=opset,
        any_size=any_size,
        custom_op=custom_op,
        verify=verify,
        inputs=inputs,
        dims=dims,
        runner=runner,
        blocked=blocked,
        strict=strict,
        tolerance=tolerance,
    )
    with _progress.shown("Reading the model") as progress:
        return run_edit(model, output, asked, progress, read_edit(mode, axes, multiple))


def read_edit(mode: str | None, axes: Iterable[int] | None, multiple: int | str | None) -> Edit:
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
    return Edit(None if mode is None else Mode(name), listed, step)


@quiet()
def run_edit(
    model: ModelLike, output: Output, asked: Request, progress: Progress, wanted: Edit
) -> Result:
    verdict = Verdict()
    with verifying(asked, progress) as verifier:
        source = loaded = load_for_writing(model, output, asked)
        progress("Editing")
        if wanted.mode is not None:
            source = _to_a_mode(source, wanted.mode, wanted.axes, asked, verifier, verdict)
        if wanted.multiple is not None:
            source = _to_a_multiple(source, wanted.multiple, wanted.axes, asked, verifier, verdict)
        asked = replace(asked, goal=replace(asked.goal, new_mode=wanted.mode))
        fixed = fix_source(source, asked, None if verdict.broken else verifier, progress, verdict)
    fixed = replace(fixed, work=replace(fixed.work, before=loaded.skeleton))
    return write(model, fixed.result, fixed.report(asked), output, progress)


def _to_a_mode(
    source: Source,
    mode: Mode,
    indices: Sequence[int] | None,
    asked: Request,
    verifier: Verifier | None,
    verdict: Verdict,
) -> Source:
    survey = rounds.read(source, asked.goal)
    axes = Axes(survey)
    chosen = None if indices is None else _named(axes, indices)
    borders, unchanged = modes.propose(Context(survey), axes, chosen, mode)
    verdict.findings.append(kinds.MODE_CHANGED(mode=mode, count=len(borders), left=len(unchanged)))
    for border in (border for border in borders if border.assumes_multiple):
        verdict.findings.append(kinds.ASSUMES_MULTIPLE(site_label(border.change.node)))
    for left in unchanged:
        kind = kinds.NOT_CHANGED if left.is_certain else kinds.MAYBE_NOT_CHANGED
        verdict.findings.append(kind(site_label(left.node), op=left.node.op_type, why=left.why))
    checks = verifier and verifier.edit_checks(
        source, survey, axes, inputs_for(source, asked, survey)
    )
    result = _apply(source, survey, [border.change for border in borders])
    if checks and borders:
        checks.has_the_mode(verdict, result, rounds.read(source, asked.goal), borders, mode)
    if checks and mode is Mode.WRAP:
        checks.tiles(verdict, result, chosen or axes.spatial)
    return result


def _to_a_multiple(
    source: Source,
    multiple: int,
    indices: Sequence[int] | None,
    asked: Request,
    verifier: Verifier | None,
    verdict: Verdict,
) -> Source:
    survey = rounds.read(source, asked.goal)
    axes, facts = Axes(survey), survey.facts
    chosen = axes.spatial if indices is None else _named(axes, indices)

    def is_dynamic(axis: InputAxis) -> bool:
        allowed = survey.allowed_lengths.get(axis_name(*axis))
        takes_any = indices is not None or not allowed or bool(allowed.period)
        return (facts[axis.value].shape or ())[axis.position] is None and takes_any

    padded = list(filter(is_dynamic, chosen))
    if not padded or (indices and padded != chosen):
        raise OnnxPadError(_why_not_padded([axis for axis in chosen if axis not in padded]))
    if facts.opset < _RUN_TIME_PAD:
        raise OnnxPadError(
            f"At opset {facts.opset} a Pad has fixed amounts. Run fix with --opset "
            f"{_RUN_TIME_PAD} first."
        )
    padding = multiples.plan(survey, axes, padded, multiple or None)
    dims = " and ".join(dict.fromkeys(axis_name(*axis) for axis in padded))
    if padding.multiple == 1:
        verdict.findings.append(kinds.TAKES_ANY_SIZE(dims=dims))
        return source
    how = "" if multiple else ", the smallest that the graph needs"
    count = len({index for index, _ in padding.crops})
    verdict.findings += (
        kinds.PADDED_TO_MULTIPLE(dims=dims, multiple=padding.multiple, how=how, count=count),
        *(kinds.NOT_CROPPED(str(value.name)) for value in padding.uncropped),
    )
    checks = verifier and verifier.edit_checks(
        source, survey, axes, inputs_for(source, asked, survey)
    )
    result = _apply(source, survey, list(multiples.propose(facts, padding)))
    if checks:
        checks.takes_any_size(verdict, result, padding)
    return result


def _apply(source: Source, survey: Survey, changes: Sequence[Change]) -> Source:
    if not editor.edit(survey.facts.model, changes):
        return source
    return replace(source, skeleton=to_proto(survey.facts.model))


def _named(axes: Axes, indices: Sequence[int]) -> list[InputAxis]:
    """The axes with these indices, in each input that has spatial axes, or else in the first."""
    inputs = dict.fromkeys(axis.value for axis in axes.spatial or axes.every[:1])
    named = []
    for value in inputs:
        own = [axis for axis in axes.every if axis.value is value]
        if wrong := [i for i in indices if not -len(own) <= i < len(own)]:
            name = printable(value.name)
            raise OnnxPadError(f"The input '{name}' has {len(own)} axes, and no axis {wrong[0]}.")
        named += sorted({own[i] for i in indices}, key=lambda axis: axis.position)
    if not named:
        raise OnnxPadError("No input of the model states its axes, so none can be named.")
    return named


def _why_not_padded(static_axes: Sequence[InputAxis]) -> str:
    if not static_axes:
        return (
            "No convolution, pool or Resize works along an axis of the inputs. Name some: --axes."
        )
    value, axis = static_axes[0]
    return (
        f"Axis {axis} of the input '{printable(value.name)}' has a fixed size, which the model's "
        f"other sizes may be built on. Export it again with that axis dynamic."
    )
