"""Thaws a module, exports it to a temporary folder, fixes that file, and compares the two."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import onnx
import onnx_ir as ir
import torch

from onnxpad._api.fix import run_fix
from onnxpad._api.request import Request
from onnxpad._api.result import Result, as_given
from onnxpad._files.load import load
from onnxpad._files.save import check_destination, save
from onnxpad._meaning.pad import LONGEST
from onnxpad._progress import Progress
from onnxpad._report import Finding, OnnxPadError, Report, printable
from onnxpad._runtime.worker import NotInstalled, Worker
from onnxpad._targets import DEFAULT
from onnxpad.torch._any_rank import any_rank
from onnxpad.torch._axes import Axes, Lengths
from onnxpad.torch._compare import Comparison, Verdict, matched_inputs
from onnxpad.torch._samples import Samples
from onnxpad.torch._subject import Subject
from onnxpad.torch._thaw.proof import Thaw, prove
from onnxpad.torch._tracer import ExportError, trace


@dataclass(frozen=True)
class _Attempt:
    path: Path
    report: Report
    thaw: Thaw
    verdict: Verdict


def export_and_fix(
    subject: Subject,
    f: str | os.PathLike[str] | IO[bytes] | None,
    asked: Request,
    progress: Progress,
) -> Result:
    output = Path(f) if isinstance(f, str | os.PathLike) else None
    if isinstance(f, str | os.PathLike):
        check_destination(f)
    # Beside the output, since the system's temporary folder may be too small for the weights.
    beside = output and output.absolute().parent
    with tempfile.TemporaryDirectory(prefix=".onnxpad-", dir=beside) as folder:
        with any_rank(), torch.random.fork_rng(devices=[]):
            best = _best(subject, asked, Path(folder), progress)
        told = (*best.verdict.findings, *_on_the_thaw(best.thaw), *best.report.findings)
        steps = (*best.report.verification, *[best.verdict.step] * asked.verify)
        report = replace(best.report, findings=told, verification=steps, output=None)
        if output is None:
            whole = onnx.load(best.path)
            if f is not None:
                onnx.save(whole, f)
            return Result(report, lambda: ir.from_proto(whole))
        progress("Writing the model")
        source = load(best.path)
        moved = save(source.skeleton, source, output)
    files = {span.path.name for span in moved.values()}
    told += tuple(_on_the_weights(name, asked) for name in files)
    report = replace(report, findings=told, output=os.fspath(output))
    return Result(report, lambda: as_given(output, source.skeleton, source, moved))


def _best(subject: Subject, asked: Request, folder: Path, progress: Progress) -> _Attempt:
    """The first export that is right, or else the one that is wrong at the fewest sizes."""
    with contextlib.ExitStack() as stack:
        worker, absence = None, "verification is off"
        try:
            worker = stack.enter_context(Worker(DEFAULT)) if asked.verify else None
            worker = worker and worker.started()
        except NotInstalled as reason:
            worker, absence = None, str(reason)
        axes = Axes(subject, asked.goal.ranges)
        samples = Samples(subject, axes, progress)
        compare = Comparison(subject, axes, samples, worker, absence)
        made: list[_Attempt] = []
        errors: list[ExportError] = []
        thawed = prove(subject, axes, samples.taken, progress)
        for turn, (thaw, lengths) in enumerate(_ways(thawed, samples, subject)):
            raw = folder / str(turn) / "model.onnx"
            raw.parent.mkdir()
            progress("Exporting")
            try:
                with thaw.applied(), subject.unchanged():
                    trace(subject, axes.inputs(lengths), raw, int(asked.opset))
            except ExportError as error:
                errors.append(error)
                continue
            report = run_fix(raw, raw, _with_ranges(asked, subject, axes, raw), progress).report
            progress("Comparing the file with the module")
            made.append(_Attempt(raw, report, thaw, compare(raw, thaw)))
            if not made[-1].verdict.wrong or made[-1].verdict.is_explained:
                break
        if not made:
            raise errors[-1]
        return min(made, key=lambda attempt: attempt.verdict.wrong)


def _ways(thaw: Thaw, samples: Samples, subject: Subject) -> Iterator[tuple[Thaw, Lengths]]:
    example = samples.axes.example
    yield thaw, example
    if thaw.thawed:
        if subject.dynamo and (uneven := samples.most_uneven()) != example:
            yield thaw, uneven
        why = "torch did not export the thawed code rightly"
        yield replace(thaw, thawed=(), left=thaw.left | dict.fromkeys(thaw.thawed, why)), example


def _with_ranges(asked: Request, subject: Subject, axes: Axes, path: Path) -> Request:
    """With those that were declared to torch, under the names that the file gives its axes."""
    ranges = dict(asked.goal.ranges)
    with contextlib.suppress(OnnxPadError):
        inputs = matched_inputs(subject, onnx.load(path, load_external_data=False).graph)
        for place in (place for place in axes.places if place.leaf in inputs):
            variable = axes.variables[place.variable]
            name = inputs[place.leaf].type.tensor_type.shape.dim[place.axis].dim_param
            if name and (variable.low or variable.high < LONGEST):
                low, high = place.length(variable.low), place.length(variable.high)
                ranges[name] = max(low, 0), min(high, LONGEST)
    return replace(asked, goal=replace(asked.goal, ranges=ranges))


def _on_the_thaw(thaw: Thaw) -> Iterator[Finding]:
    lines = defaultdict(list)
    for decision in thaw.thawed:
        lines[decision.line].append(f"`{decision.what}`")
    for line, words in lines.items():
        what = ", ".join(dict.fromkeys(words))
        cause = f"The exporter could have frozen {what} on a size at {line}. It is now arithmetic."
        remedy = "Nothing: with it thawed, the module gave the same outputs on both sides."
        yield Finding("thawed", "info", str(line), (), cause, remedy)


def _on_the_weights(name: str, asked: Request) -> Finding:
    cause = f"The weights are in a second file, {printable(name)}, which must ship with the model."
    remedy = "A web page must load it separately, by `externalData`. Or pass external_data=False."
    pages = tuple(str(target) for target in asked.goal.targets if target.runtime.in_a_page)
    return Finding("external-data", "warning" if pages else "info", "", pages, cause, remedy)
