"""`fix` and `check`."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from onnxpad import _targets
from onnxpad._api.result import Result, as_given
from onnxpad._files import protos
from onnxpad._files.convert import quiet, to_ir
from onnxpad._files.load import ModelLike, Source, load
from onnxpad._files.save import check_destination, save
from onnxpad._forms.choice import Goal
from onnxpad._plan.findings import every_target, findings, summaries
from onnxpad._plan.rounds import Transformed, transform
from onnxpad._read.survey import survey
from onnxpad._report import (
    Finding,
    OnnxPadError,
    Report,
    Verification,
    VerificationError,
    printable,
)
from onnxpad._trials.inputs import Inputs

Targets = str | Iterable[str]


def check(model: ModelLike, *, target: Targets | None = None) -> Report:
    """Report what is wrong with the padding in `model`, and change nothing.

    With no `target` the findings cover every target, and `ok` follows ort-cpu.
    """
    requested = _targets.parse(_targets.DEFAULT if target is None else target)
    shown = every_target(requested) if target is None else requested
    source = load(model)
    found = survey(to_ir(source.skeleton), source.weights)
    problems = findings(found, shown, advise=True)
    nodes, opset = _count_nodes(source.skeleton), protos.opset(source.skeleton)
    pads = {"found": len(found.sites) + len(found.unreadable)}
    return Report(
        tuple(problems), summaries(problems, shown, requested), nodes, nodes, opset, opset, pads
    )


def fix(
    model: ModelLike,
    output: str | os.PathLike[str] | None = None,
    *,
    target: Targets = "ort-cpu",
    opset: str | int = "auto",
    any_size: bool = False,
    custom_op: bool = False,
    verify: bool = True,
    inputs: Mapping[str, Any] | None = None,
) -> Result:
    """Write every pad in `model` in the best form for the targets.

    Args:
        model: A path, an `onnx.ModelProto` or an `onnx_ir.Model`. It is not changed.
        output: Where to write the result. With None, nothing is written.
        target: One or several of `name[@oldest version]`.
        opset: "auto" raises a model that wraps to opset 19 if that helps; or "keep", or a number.
        any_size: Also rewrite a Pad that would only raise an error on a short input.
        custom_op: Write onnxpad's own faster Pad, which needs its library at run time.
        verify: Compare the rewrites with the definition, and the result with the original.
        inputs: Arrays by input name, for a model that does not run on generated ones.

    Raises:
        OnnxPadError: The model or an argument cannot be used, or verification failed.
    """
    goal = Goal(_targets.parse(target), any_size, custom_op)
    return run_fix(model, output, goal, opset, verify=verify, inputs=inputs)


@quiet()
def run_fix(
    model: ModelLike,
    output: str | os.PathLike[str] | None,
    goal: Goal,
    opset: str | int,
    *,
    verify: bool,
    inputs: Mapping[str, Any] | None = None,
    compare_models: bool = True,
    progress: Callable[[str], None] = lambda _: None,
) -> Result:
    """An export is compared with its module, and so does without `compare_models`."""
    opset = parse_opset(opset)
    if goal.custom_op and (cannot := [t for t in goal.targets if not t.runtime.loads_custom_op]):
        able = " and ".join(name for name, r in _targets.RUNTIMES.items() if r.loads_custom_op)
        raise OnnxPadError(f"{cannot[0]} cannot load the custom op. It is for {able} only.")
    progress("Reading the model")
    source = load(model)
    if output is not None:
        check_destination(Path(output), source.weights.files)
    feeds = Inputs(source.skeleton, inputs)
    first = survey(to_ir(source.skeleton), source.weights)
    before = findings(first, goal.targets, advise=False)
    progress("Rewriting the pads")
    result = transform(source, first, goal, opset)
    report = _report(source, result, before, goal)
    if verify and result.skeleton is not source.skeleton:
        report = _verified(
            report, source, result, feeds if compare_models else None, goal, progress
        )
    moved = None
    if output is not None:
        progress("Writing the model")
        moved = save(result.skeleton, source, Path(output))
        report = replace(report, output=os.fspath(output))
    return Result(report, functools.partial(as_given, model, result.skeleton, source, moved))


def parse_opset(opset: str | int) -> str | int:
    text, newest = str(opset).strip().lower(), onnx.defs.onnx_opset_version()
    if text in ("auto", "keep"):
        return text
    if text.isdecimal() and 7 <= int(text) <= newest:
        return int(text)
    raise OnnxPadError(
        f"The opset must be auto, keep or a number from 7 to {newest}, not '{printable(opset)}'."
    )


def _report(source: Source, result: Transformed, before: list[Finding], goal: Goal) -> Report:
    log, shown = result.log, every_target(goal.targets)
    remaining = findings(result.survey, goal.targets, advise=False)
    elsewhere = findings(result.survey, shown[len(goal.targets) :], advise=False)
    still = {(finding.node, finding.cause) for finding in remaining}
    repaired = [
        replace(f, severity="info", remedy=log.remedies.get(f.node, "Repaired."), least_length=None)
        for f in before
        if (f.node, f.cause) not in still
    ]
    found = (*remaining, *log.notes, *log.unfused.values(), *repaired)
    return Report(
        findings=found,
        targets=summaries([*found, *elsewhere], shown, goal.targets),
        nodes_before=_count_nodes(source.skeleton),
        nodes_after=_count_nodes(result.skeleton),
        opset_before=protos.opset(source.skeleton),
        opset_after=protos.opset(result.skeleton),
        pads={"found": len(log.outcomes), **dict(sorted(Counter(log.outcomes.values()).items()))},
    )


def _verified(
    report: Report,
    source: Source,
    result: Transformed,
    inputs: Inputs | None,
    goal: Goal,
    progress: Callable[[str], None],
) -> Report:
    # onnx's reference implementation is slow to import, and only verification needs it.
    from onnxpad._trials.stages import stages  # noqa: PLC0415
    from onnxpad._trials.whole_model import Comparison  # noqa: PLC0415

    log = result.log
    exact = not log.fusions and report.opset_before == report.opset_after
    least = max((note.least_length or 1 for note in log.notes), default=1)
    models = (source.skeleton, result.skeleton, source.weights)
    comparison = Comparison(*models, inputs, exact, least) if inputs else None
    for outcome in stages(comparison, goal.targets, log, progress):
        if not isinstance(outcome, Verification):
            report = replace(report, findings=(*report.findings, outcome))
            continue
        report = replace(report, verification=(*report.verification, outcome))
        if outcome.status == "failed":
            cause = f"Verification against {outcome.runtime} failed: {outcome.detail}."
            remedy = "Nothing was written. Please report this, with the model if you can."
            failure = Finding("verification-failed", "error", "", (), cause, remedy)
            raise VerificationError(
                f"{cause} {remedy}", replace(report, findings=(failure, *report.findings))
            )
    return report


def _count_nodes(model: onnx.ModelProto) -> int:
    return sum(len(body.node) for body in protos.bodies(model))
