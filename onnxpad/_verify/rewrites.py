"""Compares each rewrite with the definition, bit for bit. Needs no runtime."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnxpad._forms.choice import Form, build
from onnxpad._passes.log import Log
from onnxpad._report import Verification, brief, printable
from onnxpad._verify.reference import Evaluator, identical
from onnxpad._verify.samples import MOST_ELEMENTS, Sample, miniature, samples


@dataclass(frozen=True)
class Trial:
    """A form in miniature, with inputs to run it on."""

    label: str
    form: Form
    model: onnx.ModelProto
    samples: list[Sample]


def trial(form: Form, label: str) -> Trial:
    small = miniature(form.pad)
    if small != form.pad:
        form = build(form.name, small, form.model.opset_imports[""]) or form
    model = ir.to_proto(form.model)
    # onnx's checker and several runtimes want an output to state its rank.
    for _ in form.pad.shape or ():
        model.graph.output[0].type.tensor_type.shape.dim.add()
    inputs = [value.name for value in model.graph.input]
    found = [
        Sample({name: sample.feeds[name] for name in inputs}, sample.expected, sample.short)
        for sample in samples(form.pad, form.least_length)
    ]
    return Trial(label, form, model, found)


def trials(log: Log) -> Iterator[Trial]:
    """One at a time, since each holds tensors."""
    return (trial(form, label) for form, label in log.forms.items())


def verify_rewrites(log: Log) -> Verification:
    checks: list[tuple[str, Callable[[], bool | None]]] = []
    for form, label in log.forms.items():
        checks.append((label, lambda form=form, label=label: _matches(trial(form, label))))  # type: ignore[misc]
    #CHECKS
    skipped = []
    for label, check in checks:
        try:
            matches, cause = check(), "differs from the definition"
        except Exception as error:  # a wrong graph fails in any way that NumPy can
            matches, cause = False, f"does not run: {brief(error)}"
        if matches is None:
            skipped.append(label)
        elif not matches:
            detail = f"the rewrite of '{printable(label)}' {cause}"
            return Verification("rewrites", "the definition", "failed", detail)
    if skipped:
        detail = (
            f"{len(skipped)} of {len(checks)}, the first at '{printable(skipped[0])}', would need "
            f"tensors of over {MOST_ELEMENTS:,} elements; the others match bit for bit"
        )
        return Verification("rewrites", "the definition", "not compared", detail)
    return Verification("rewrites", "the definition", "verified", f"{len(checks)} match bit for bit")


def _matches(trial: Trial) -> bool | None:
    if not trial.samples:
        return None
    evaluate = Evaluator(trial.model)
    return all(identical(evaluate(sample.feeds), sample.expected) for sample in trial.samples)
