"""The stages of verification, in order. The first to fail ends it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from onnxpad._findings import findings
from onnxpad._graph.convert import to_ir
from onnxpad._passes.log import Log
from onnxpad._passes.survey import survey
from onnxpad._report import Finding, Verification
from onnxpad._runtime.backends import BACKENDS
from onnxpad._runtime.worker import NotInstalled, Worker
from onnxpad._targets import DEFAULT, Target
from onnxpad._verify.on_target import installed_as, is_older, verify_on
from onnxpad._verify.rewrites import verify_rewrites
from onnxpad._verify.whole_model import Comparison, compare

_SILENT_WITHOUT_THE_OPTIMISER = (
    "oversize-reflect",
    "oversize-wrap",
    "cropped-to-nothing",
    "wrong-gather",
)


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
    """A difference proves nothing if the installed release is known to get either model wrong."""
    if result.status != "failed":
        return result
    for name, model in (("original", comparison.before), ("result", comparison.after)):
        found = survey(to_ir(model), comparison.weights)
        for finding in findings(found, [installed_as(worker)], advise=False):
            known = finding.severity == "error" and (
                finding.code in _SILENT_WITHOUT_THE_OPTIMISER
                if name == "original"
                else "does not run" in result.detail
            )
            if known:
                detail = f"this release gets the {name} wrong: {finding.cause.rstrip('.')}"
                return Verification("model", result.runtime, "not compared", detail)
    return result
