"""Compares each rewrite with the definition, bit for bit. Needs no runtime."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import onnx
import onnx_ir as ir

from onnxpad._forms.choice import Form, build
from onnxpad._passes.log import Log, Reading
from onnxpad._report import Verification, brief, printable
from onnxpad._trials.fusions import fusion_matches
from onnxpad._trials.reference import Evaluator, identical
from onnxpad._trials.samples import Sample, miniature, samples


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
    distinct = {repr(replace(fusion, label="")): fusion for fusion in log.fusions}.values()
    checks: list[tuple[str, Callable[[], bool | None]]] = [
        *((label, partial(_form_matches, form)) for form, label in log.forms.items()),
        *((label, partial(_reading_matches, claim)) for claim, label in log.readings.items()),
        *((fusion.label, partial(fusion_matches, fusion)) for fusion in distinct),
    ]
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
            f"{len(skipped)} of {len(checks)}, the first at '{printable(skipped[0])}', are too "
            f"large or too entangled to run apart; the others match bit for bit"
        )
        return Verification("rewrites", "the definition", "not compared", detail)
    return Verification(
        "rewrites", "the definition", "verified", f"{len(checks)} match bit for bit"
    )


def _form_matches(form: Form) -> bool | None:
    small = trial(form, "")
    return _matches(small.model, small.samples)


def _reading_matches(claim: Reading) -> bool | None:
    if claim.model is None:
        return None
    model = onnx.ModelProto.FromString(claim.model)
    # Other ops hold the sizes in their bounds and indices, and so cannot be run smaller.
    only_pads = all(node.op_type == "Pad" for node in model.graph.node)
    pad = miniature(claim.pad) if only_pads else claim.pad
    return _matches(model, list(samples(pad, claim.least_length)))


def _matches(model: onnx.ModelProto, found: list[Sample]) -> bool | None:
    if not found:
        return None
    evaluate = Evaluator(model)
    return all(identical(evaluate(sample.feeds), sample.expected) for sample in found)
