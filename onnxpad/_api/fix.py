"""`fix` and `check`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from onnxpad import _progress
from onnxpad._api import blocked as blocking
from onnxpad._api.request import (
    DimRanges,
    Request,
    Targets,
    for_static_targets,
    inputs_for,
    request,
)
from onnxpad._api.result import Result, as_given
from onnxpad._files import protos
from onnxpad._files.convert import quiet
from onnxpad._files.load import ModelLike, Source, load
from onnxpad._files.save import check_destination, save
from onnxpad._passes.context import Goal
from onnxpad._plan import findings, outcome, rounds
from onnxpad._plan.planner import Choice
from onnxpad._progress import Progress
from onnxpad._read.site import Site
from onnxpad._report import Broken, Finding, Report, Verification, VerificationError
from onnxpad._runtime.runner import RunnerLike
from onnxpad._targets import DEFAULT, Target

if TYPE_CHECKING:
    from onnxpad._trials.verifier import Verifier

Output = str | os.PathLike[str] | None


def check(
    model: ModelLike,
    *,
    target: Targets | None = None,
    dims: DimRanges | None = None,
    runner: RunnerLike | None = None,
    verify: bool = True,
) -> Report:
    """Report what is wrong with the padding in `model`, and change nothing.

    With no `target` and no `runner` the findings cover every target, and `ok` follows ort-cpu.
    The other arguments are those of `fix`.
    """
    asked = request(target, dims=dims, runner=runner, verify=verify)
    with _progress.shown("Reading the model") as progress:
        return run_check(model, asked, progress, everywhere=target is None and runner is None)


def fix(
    model: ModelLike,
    output: Output = None,
    *,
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
    """Write all the padding in `model` in the best form for the targets.

    Args:
        model: A path, an `onnx.ModelProto` or an `onnx_ir.Model`. It is not changed.
        output: Where to write the result. With None, nothing is written.
        target: One or several of `name[@oldest version]`.
        opset: "auto" raises a model that wraps to opset 19 if that helps; or "keep", or a number.
        any_size: Also rewrite a Pad that would only raise an error on a short input.
        custom_op: Write onnxpad's own faster Pad, which needs its library at run time.
        verify: Try each border on the targets, and compare the result with the original.
        inputs: Arrays by input name, for a model that does not run on generated ones.
        dims: The (least, greatest) length of the inputs' dynamic axes, by name. Either may be None.
        runner: `runner(path, feeds) -> outputs`, or a command, that runs a model on your runtime.
        blocked: Write the graph that `session` runs, for onnxruntime on a CPU like this one.

    Raises:
        OnnxPadError: The model or an argument cannot be used, or verification failed.
    """
    options = {"opset": opset, "any_size": any_size, "custom_op": custom_op, "blocked": blocked}
    asked = request(target, verify=verify, inputs=inputs, dims=dims, runner=runner, **options)  # type: ignore[arg-type]
    with _progress.shown("Reading the model") as progress:
        return run_fix(model, output, asked, progress)


@quiet()
def run_check(model: ModelLike, asked: Request, progress: Progress, *, everywhere: bool) -> Report:
    goal = asked.goal
    with verifying(asked, progress) as verifier:
        source = load(model)
        source, notes = for_static_targets(source, goal, inputs_for(source, asked))
        shown = (*goal.targets, *(findings.other_targets(goal.targets) if everywhere else ()))
        survey = rounds.read(source, goal)
        found, choices = findings.advised(
            survey, replace(goal, targets=shown), verifier.trials if verifier else None
        )
        found += (*notes, *blocking.what_it_is(source.skeleton, shown))
        steps = [*verifier.of_sites(choices)] if verifier else []
    report = _report(source.skeleton, source.skeleton, survey.sites, None)
    return _with(report, [*found, *steps], shown, goal, choices)


@quiet()
def run_fix(model: ModelLike, output: Output, asked: Request, progress: Progress) -> Result:
    with verifying(asked, progress) as verifier:
        source = load(model)
        if output is not None:
            check_destination(output, source.weights.files)
        return fixed(model, source, output, asked, verifier, progress)


def fixed(
    given: ModelLike,
    source: Source,
    output: Output,
    asked: Request,
    verifier: Verifier | None,
    progress: Progress,
    earlier: Sequence[Finding | Verification] = (),
    edited: Source | None = None,
) -> Result:
    """`earlier` is what a step before this one has to report, and `edited` what it made."""
    blocking.require_plain(source.skeleton)
    goal, loaded, source = asked.goal, source.skeleton, edited or source
    source, notes = for_static_targets(source, goal, inputs_for(source, asked))
    inputs = inputs_for(source, replace(asked, goal=replace(goal, ranges={})) if notes else asked)
    progress("Planning")
    plan = rounds.make(source, goal, asked.opset, verifier.trials if verifier else None)
    told: list[Finding | Verification] = [*earlier, *outcome.findings(plan, goal), *notes]
    result = replace(source, skeleton=plan.skeleton)
    if asked.blocked:
        progress("Blocking the channels")
        result, said = blocking.for_a_file(result)
        told += said
    report = _report(loaded, result.skeleton, plan.first, plan.made)
    shown = (*goal.targets, *findings.other_targets(goal.targets))
    summed = functools.partial(
        _with, shown=shown, goal=goal, last=plan.tried, more=outcome.elsewhere(plan, goal)
    )
    try:
        for step in verifier.of_plan(source, plan, result, goal, inputs, told) if verifier else ():
            told.append(step)
    except Broken as broken:
        raise failure(summed(report, told), broken.step) from None
    report, moved = summed(report, told), None
    if output is not None:
        progress("Writing the model")
        moved = save(result.skeleton, result, Path(output))
        report = replace(report, output=os.fspath(output))
    return Result(report, functools.partial(as_given, given, result.skeleton, result, moved))


def failure(report: Report, step: Verification) -> VerificationError:
    cause = f"Verification against {step.runtime} failed: {step.detail}."
    remedy = "Nothing was written. Please report this, with the model if you can."
    found = (Finding("verification-failed", "error", "", (), cause, remedy), *report.findings)
    report = replace(report, findings=found, verification=(*report.verification, step))
    return VerificationError(f"{cause} {remedy}", report)


@contextlib.contextmanager
def verifying(asked: Request, progress: Progress) -> Iterator[Verifier | None]:
    if not asked.verify:
        yield None
        return
    # The child processes start first. onnx's reference implementation is slow to import.
    from onnxpad._trials.machines import Machines  # noqa: PLC0415

    with Machines(asked.goal.targets, asked.runner) as machines:
        from onnxpad._trials.verifier import Verifier  # noqa: PLC0415

        yield Verifier(machines, asked.goal.targets, progress)


def _report(
    before: onnx.ModelProto,
    after: onnx.ModelProto,
    sites: Sequence[Site],
    made: Sequence[Choice] | None,
) -> Report:
    old, new = (sum(len(body.node) for body in protos.bodies(model)) for model in (before, after))
    pads, windows = (outcome.tally(sites, made, windows=which) for which in (False, True))
    return Report(
        (), (), old, new, protos.opset(before), protos.opset(after), pads, windows=windows
    )


def _with(
    report: Report,
    told: Iterable[Finding | Verification],
    shown: Sequence[Target],
    goal: Goal,
    last: Sequence[Choice],
    more: Sequence[Finding] = (),
) -> Report:
    """`more` count towards the summaries of the targets, but are not listed."""
    found = tuple(each for each in told if isinstance(each, Finding))
    steps = tuple(each for each in told if isinstance(each, Verification))
    counted = [f for f in found if f.code != "breaks-other-target"] + list(more)
    summaries = findings.summaries(counted, shown, goal.targets, last)
    return replace(report, findings=found, verification=steps, targets=summaries)
