"""From a model to its masked file: which axes vary, the bucket, and what the report says."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxpad import _findings as kinds
from onnxpad._compare.inputs import CannotGenerate, Feeds, Inputs
from onnxpad._compare.outcome import NotRun, Same
from onnxpad._files.load import Source
from onnxpad._flow.axes import Reading, by_name, read
from onnxpad._flow.layout import FollowedAxis
from onnxpad._flow.lengths import Lengths
from onnxpad._mask import claims
from onnxpad._mask.build import METADATA, Masked, MaskedTensor, masked
from onnxpad._passes.freeze import frozen
from onnxpad._report import Finding, OnnxPadError, printable
from onnxpad._verify.claims import Checker
from onnxpad._verify.verdict import Verdict


def to_masked(
    source: Source,
    indices: Sequence[int] | None,
    bucket: Sequence[int] | None,
    given: Inputs,
    verdict: Verdict,
    checker: Checker | None,
) -> tuple[Source, list[Feeds]]:
    """The masked model, and the batches on which it was verified."""
    if any(entry.key == METADATA for entry in source.skeleton.metadata_props):
        raise OnnxPadError("The model is masked already. Give the original.")
    reading = read(source, batched=True)
    axes = _chosen(reading, indices)
    sizes = _sizes(reading, bucket, given.given_sizes()) if bucket else {}
    if pinned := {a: n for a, n in sizes.items() if a not in axes and not (a.is_batch and n > 1)}:
        reading = read(source, by_name(pinned), batched=True)
        same = {(str(a.first.value.name), a.first.position): a for a in reading.axes}
        sizes = {same[str(a.first.value.name), a.first.position]: n for a, n in sizes.items()}
        axes = [same[str(a.first.value.name), a.first.position] for a in axes]
    made = masked(reading, axes, reading.batch)
    result = replace(source, skeleton=made.model)
    count = (made.batch.fixed or sizes.get(made.batch)) if made.batch else 1
    if bucket:
        result = replace(source, skeleton=frozen(result, _shapes(reading, made, sizes, count or 1)))
    verdict.findings += _described(made)
    if checker is None:
        return result, []
    checks = checker.of(source, reading.survey, by_name(sizes))
    try:
        batches = claims.batches(made, checks.inputs, sizes, count)
    except CannotGenerate as reason:
        verdict.record("mask", checks.reference.name, NotRun(str(reason)))
        return result, []
    outcome, detail = checks.check(claims.claim(made, source, result, batches))
    verdict.require("mask", checks.reference.name, outcome, detail)
    if isinstance(outcome, Same) and (off := claims.error_of_zeros(made, source, batches, checks)):
        verdict.findings.append(kinds.ZEROS_WERE_OFF(error=off[0], largest=off[1]))
    return result, batches


def _chosen(reading: Reading, indices: Sequence[int] | None) -> list[FollowedAxis]:
    axes = reading.varying if indices is None else reading.named(indices)
    for axis in axes:
        where = f"Axis {axis.first.position} of the input '{printable(axis.first.value.name)}'"
        if axis.is_batch:
            raise OnnxPadError(f"{where} is the batch. Name the axes in which the items differ.")
        if axis.fixed:
            raise OnnxPadError(f"{where} has a fixed size. Export it again with that axis dynamic.")
    if not axes:
        raise OnnxPadError(
            "No input has a dynamic axis but the batch, so the items cannot differ in size. Export "
            "the model again with the axes that vary dynamic."
        )
    return axes


def _sizes(
    reading: Reading, bucket: Sequence[int], given: Mapping[str, int]
) -> dict[FollowedAxis, int]:
    """The length of every dynamic axis: from the bucket, or else from the inputs that are given."""
    first = reading.axes[0].first.value
    own = {at.position: a for a in reading.axes for at in a.inputs if at.value is first}
    shape = [own[i].fixed or n for i, n in enumerate(bucket) if i in own]
    if len(bucket) != len(own) or shape != list(bucket):
        wanted = "x".join(str(own[i].fixed or "N") for i in sorted(own))
        raise OnnxPadError(
            f"The bucket must be a shape of the input '{printable(first.name)}', which takes "
            f"{wanted}, and not {'x'.join(map(str, bucket))}."
        )
    sizes = {a: given.get(a.name, 0) for a in reading.axes if not a.fixed}
    sizes |= {a: bucket[i] for i, a in own.items() if not a.fixed}
    for axis in (axis for axis, length in sizes.items() if not length):
        raise OnnxPadError(
            f"The bucket leaves axis {axis.first.position} of the input "
            f"'{printable(axis.first.value.name)}' open. Give that input's shape with --shape."
        )
    return sizes


def _shapes(
    reading: Reading, made: Masked, sizes: Mapping[FollowedAxis, int], count: int
) -> dict[str, list[int]]:
    for axis, lengths in made.lengths.items():
        if (near := lengths.near(sizes[axis])) != sizes[axis]:
            raise OnnxPadError(
                f"The model does not take a length of {sizes[axis]} on axis {axis.first.position}, "
                f"so that cannot be the bucket's. It takes {near}."
            )
    shapes: dict[str, dict[int, int]] = {}
    for axis in reading.axes:
        for (value, position), step in axis.inputs.items():
            length = sizes.get(axis, axis.fixed or 0)
            shapes.setdefault(str(value.name), {})[position] = -(-length // step)
    result = {name: [each[i] for i in sorted(each)] for name, each in shapes.items()}
    for tensor in (tensor for tensor in made.inputs.values() if tensor.lengths):
        columns = [len(tensor.axes)] if len(tensor.axes) > 1 else []
        result[str(tensor.lengths)] = [count, *columns]
    return result


def _described(made: Masked) -> list[Finding]:
    def listed(tensors: Mapping[str, MaskedTensor]) -> str:
        named = [f"{t.lengths} for {name}" for name, t in tensors.items() if t.lengths]
        return ", ".join(named) or "none"

    def taken(lengths: Lengths) -> str:
        multiple = lengths.multiple or 1
        return f"{lengths.axis.name} from {lengths.least}" + (
            f", in multiples of {multiple}" if multiple > 1 else ""
        )

    lengths = "; ".join(map(taken, made.lengths.values()))
    return [kinds.MASKED(inputs=listed(made.inputs), outputs=listed(made.outputs), lengths=lengths)]
