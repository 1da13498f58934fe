"""The stages of verification, in order. The first to fail ends it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import onnx

from onnxpad._files.convert import to_ir
from onnxpad._passes.log import Log
from onnxpad._plan.findings import findings
from onnxpad._read.survey import survey
from onnxpad._report import Finding, Verification
from onnxpad._runtime.backends import BACKENDS
from onnxpad._runtime.worker import NotInstalled, Worker
from onnxpad._targets import DEFAULT, Target
from onnxpad._targets.limit import Effect
from onnxpad._targets.ort_cpu import KERNELS
from onnxpad._trials.on_target import installed_as, is_older, verify_on
from onnxpad._trials.rewrites import verify_rewrites
from onnxpad._trials.whole_model import Comparison, compare

# The models are compared with the optimiser off, so only the faults of kernels can show.
_OF_THE_KERNELS = {limit.code for limit in KERNELS}
_SILENT_IN_THE_KERNELS = {limit.code for limit in KERNELS if limit.effect is Effect.WRONG_VALUES}


def stages(
    comparison: Comparison | None,
    targets: Sequence[Target],
    log: Log,
    progress: Callable[[str], None],
) -> Iterator[Verification | Finding]:
    with contextlib.ExitStack() as stack:
        workers: dict[str, Worker | NotInstalled] = {}

        def start(name: str) -> Worker | NotInstalled:
            if name not in workers:
                try:
                    workers[name] = stack.enter_context(Worker(name))
                except NotInstalled as reason:
                    workers[name] = reason
            return workers[name]

        if log.forms or log.fusions:
            progress("Comparing each rewrite with the definition")
            yield verify_rewrites(log)
        for target in (target for target in targets if target.name in BACKENDS and log.forms):
            progress(f"Running the rewrites on {target.name}")
            worker = start(target.name)
            if isinstance(worker, NotInstalled):
                yield Verification("rewrites", target.name, "not compared", str(worker))
                continue
            if is_older(worker, target):
                yield _older(worker, target)
            yield verify_on(target, worker, log)
        if comparison is None:
            return
        progress("Running the model before and after")
        worker = start(DEFAULT)
        if isinstance(worker, NotInstalled):
            yield Verification("model", DEFAULT, "not compared", str(worker))
        else:
            yield _excused(compare(comparison, worker), comparison, worker)


def _older(worker: Worker, target: Target) -> Finding:
    installed = installed_as(worker)
    cause = f"The installed release, {installed.release}, is older than {target.release}."
    remedy = f"If you ship with it, run fix with -t {installed}."
    return Finding("older-runtime", "warning", "", (str(target),), cause, remedy)


def _excused(result: Verification, comparison: Comparison, worker: Worker) -> Verification:
    """A comparison proves nothing if the installed release is known to get either model wrong."""

    def errors_in(model: onnx.ModelProto) -> list[Finding]:
        found = findings(survey(to_ir(model), comparison.weights), [release], advise=False)
        return [finding for finding in found if finding.severity == "error"]

    release, name, known = installed_as(worker), "original", []
    if result.detail.startswith("the original does not run"):
        known = [f for f in errors_in(comparison.before) if f.code in _OF_THE_KERNELS]
    elif result.status == "failed":
        known = [f for f in errors_in(comparison.before) if f.code in _SILENT_IN_THE_KERNELS]
        if not known and "does not run" in result.detail:
            name, known = "result", errors_in(comparison.after)
    if not known:
        return result
    detail = f"the {name} fails on this release: {known[0].code}"
    return Verification("model", result.runtime, "not compared", detail)
