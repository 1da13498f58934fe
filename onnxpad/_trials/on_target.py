"""Runs each rewrite on a target's own runtime, with its default optimisations."""

from __future__ import annotations

from onnxpad._forms.choice import objections_to
from onnxpad._passes.log import Log
from onnxpad._report import OnnxPadError, Verification, printable
from onnxpad._runtime.job import Job
from onnxpad._runtime.library import library_for
from onnxpad._runtime.worker import Worker
from onnxpad._targets import Target
from onnxpad._trials.reference import identical
from onnxpad._trials.rewrites import trials


def installed_as(worker: Worker) -> Target:
    """The one release that the worker runs."""
    return Target(worker.target, worker.version.partition(",")[0], only=True)


def is_older(worker: Worker, target: Target) -> bool:
    assumed = target.release.release
    return installed_as(worker).release.release[: len(assumed)] < assumed


def verify_on(target: Target, worker: Worker, log: Log) -> Verification:
    """A rewrite that the table says must fail on the installed release is not tried."""
    runtime, matched, total, reason = f"{target.name} {worker.version}", 0, 0, ""
    for trial in trials(log):
        total += 1
        label = printable(trial.label)
        if known := [
            o for o in objections_to(trial.form.ops, [installed_as(worker)]) if o.is_error
        ]:
            reason = f"'{label}' is known to fail here: {known[0].limit.cause.rstrip('.')}"
            continue
        try:
            library = library_for(trial.model)
        except OnnxPadError as error:
            return Verification("rewrites", runtime, "not compared", str(error))
        model, ran = trial.model.SerializeToString(), False
        for sample in trial.samples:
            answer = worker.run(Job(model, sample.feeds, library=library))
            if answer.failure and not answer.crashed:
                # It may not hold this type or opset at all, which no rewrite can help.
                reason = reason if sample.short else f"'{label}' was refused: {answer.failure}"
            elif answer.crashed or not identical(answer.outputs[0], sample.expected):
                cause = answer.failure or "it gave other values than the definition"
                detail = (
                    f"'{label}' as {trial.form.name}, on {list(sample.feeds['x'].shape)}: {cause}"
                )
                return Verification("rewrites", runtime, "failed", detail)
            else:
                ran = True
        matched += ran
    if matched < total:
        detail = f"{matched} of {total} match bit for bit; {reason or 'the others are too large'}"
        return Verification("rewrites", runtime, "not compared", detail)
    return Verification("rewrites", runtime, "verified", f"{total} match bit for bit")
