"""Runs an export at each size at which its module was run, and says where the two part ways."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import torch

from onnxpad._api.fix import run_fix
from onnxpad._api.request import request
from onnxpad._report import Finding, OnnxPadError, Severity, Status, Verification, printable
from onnxpad._runtime.job import Answer, Job
from onnxpad._runtime.library import library_for
from onnxpad._runtime.worker import Worker
from onnxpad._targets import DEFAULT
from onnxpad._trials.compare import distance
from onnxpad.torch._axes import Axes, Lengths
from onnxpad.torch._blame import Blame, Blamer
from onnxpad.torch._samples import Sample, Samples
from onnxpad.torch._subject import Subject, as_array
from onnxpad.torch._thaw.proof import Thaw, covering

# Differences, as a share of the largest value. Rounding gives about 1e-5; a wrong border, 1e-1.
_AT_THE_EXAMPLE, _ELSEWHERE = 2e-2, 1e-3
_FAINT = 1e-30  # below this, float32 has too few bits left to compare
_MOST_BLAMED = 6
_DECLARE = "declare only the sizes that the export is right for, with Dim(min=, max=) or dims="
_REMEDY = f"Pad without a branch, as onnxpad.torch.pad_to_multiple does. Or {_DECLARE}."

Run = Callable[[Lengths], Answer]


@dataclass(frozen=True)
class Verdict:
    """`wrong` counts the sizes at which the file is in error.

    It `is_explained` if a line that is frozen accounts for that, and so would in any other export.
    """

    step: Verification
    findings: tuple[Finding, ...] = ()
    wrong: int = 0
    is_explained: bool = False


class Comparison:
    """With no `worker`, which `absence` explains, only the module's own conditions are read."""

    def __init__(
        self, subject: Subject, axes: Axes, samples: Samples, worker: Worker | None, absence: str
    ) -> None:
        self._subject, self._axes, self._samples = subject, axes, samples
        self._worker, self._absence = worker, absence

    def __call__(self, path: Path, thaw: Thaw) -> Verdict:
        taken = self._samples.taken
        if not taken:
            reason = self._samples.refused[self._axes.example]
            return self._verdict("not compared", f"the module does not run: {reason}")
        blame = Blamer(self._subject, self._axes, thaw, taken)
        try:
            if self._worker is None:
                raise OnnxPadError(self._absence)
            graph = onnx.load(path, load_external_data=False).graph
            inputs = matched_inputs(self._subject, graph)
            return self._ran(self._runner(self._worker, path, inputs), inputs, blame)
        except OnnxPadError as reason:
            blamed = ((sample, blame(sample)) for sample in covering(taken)[1:])
            how = "takes another path than the one that was traced"
            found = [self._finding(s, b, f"The module {how}") for s, b in blamed if b.is_padding]
            found = found[:1] or [*self._of_a_program(None)]
            return self._verdict("not compared", str(reason), found)

    def _verdict(
        self, status: Status, detail: str, found: Sequence[Finding] = (), wrong: int = 0
    ) -> Verdict:
        runtime = f"{DEFAULT} {self._worker.version}" if self._worker else str(DEFAULT)
        return Verdict(
            Verification("module", runtime, status, detail.rstrip(".")), (*found,), wrong
        )

    def _runner(self, worker: Worker, path: Path, inputs: Mapping[int, onnx.ValueInfoProto]) -> Run:
        """The file is for the user's targets, so a copy is first fixed for the runtime at hand."""
        copy = path.with_name("compared.onnx")
        asked = request(f"{DEFAULT}@{worker.version}", any_size=True, verify=False)
        run_fix(path, copy, asked, lambda _: None)
        library = library_for(onnx.load(copy, load_external_data=False))

        def run(lengths: Lengths) -> Answer:
            leaves = self._axes.inputs(lengths)
            feeds = {value.name: as_array(leaves[index]) for index, value in inputs.items()}
            answer = worker.run(Job(str(copy), feeds, optimise=False, library=library))
            return replace(
                answer, failure=answer.failure and answer.failure.replace(str(copy), "it")
            )

        return run

    def _ran(self, run: Run, inputs: Mapping[int, onnx.ValueInfoProto], blame: Blamer) -> Verdict:
        example, *others = self._samples.taken
        answer = run(example.lengths)
        error = 0.0 if answer.failure else self._error_at(example, answer)
        if answer.failure or error > _AT_THE_EXAMPLE:
            cause = "The export's outputs differ from the module's on the example inputs."
            if answer.failure:
                cause = f"The export does not run on the example: {answer.failure.rstrip('.')}."
            finding = Finding("export-differs", "error", "", (), cause, "Do not ship this file.")
            return self._verdict("failed", cause, [finding], len(others) + 2)
        failing = {}
        for sample in others:
            if (answer := run(sample.lengths)).failure:
                failing[sample] = "fails", f" onnxruntime says: {answer.failure.rstrip('.')}."
            elif distance(answer.outputs, sample.outputs, _FAINT) > max(_ELSEWHERE, 20 * error):
                failing[sample] = "gives other results than the module", ""
        found = [*self._of_a_program(run)]
        blamed = sorted(failing, key=lambda s: self._samples.is_tiny(s.lengths))[:_MOST_BLAMED]
        for sample in blamed:
            how, more = failing[sample]
            what = f"The export is right at the example, but {how}"
            found.append(self._finding(sample, blame(sample), what, more))
        if found:
            found.sort(key=lambda finding: (finding.severity, finding.code != "frozen-padding"))
            errors = [finding for finding in found if finding.severity == "error"]
            wrong = max(
                sum(not self._samples.is_tiny(sample.lengths) for sample in failing), len(errors)
            )
            distinct = {finding.code: finding for finding in reversed(errors or found)}
            verdict = self._verdict("failed", found[0].cause, [*distinct.values()][::-1], wrong)
            return replace(verdict, is_explained=all(blame(sample).line for sample in blamed))
        detail = f"equal within rounding at the example and at {len(others)} other sizes"
        if gap := self._untried(inputs):
            return self._verdict("not compared", f"{detail}, but {gap}")
        return self._verdict("verified", detail)

    def _error_at(self, example: Sample, answer: Answer) -> float:
        outputs = example.outputs
        if len(answer.outputs) != len(outputs) or any(x.dtype.kind not in "fiub" for x in outputs):
            raise OnnxPadError("the file's outputs cannot be matched with the module's")
        error = distance(answer.outputs, outputs, _FAINT)
        if error > _ELSEWHERE and distance(self._subject(self._subject.leaves), outputs):
            raise OnnxPadError("the module is random: two runs differ")
        return error

    def _untried(self, inputs: Mapping[int, onnx.ValueInfoProto]) -> str | None:
        axes, taken = self._axes, self._samples.taken
        if all(abs(y.astype(float)).max(initial=0) < _FAINT for s in taken for y in s.outputs):
            return "the module's outputs are all but zero, so no border would show"
        for line, lengths in self._samples.out_of_reach.items():
            return f"the condition at {line} changes near {self._shapes(lengths)}, which is untried"
        varied = {
            (place.leaf, place.axis)
            for place in axes.places
            if len({sample.lengths[place.variable] for sample in taken}) > 1
        }
        for leaf, value in inputs.items():
            for axis, dim in enumerate(value.type.tensor_type.shape.dim):
                if not dim.HasField("dim_value") and (leaf, axis) not in varied:
                    return f"no other length of '{printable(value.name)}' on axis {axis} was taken"
        return None

    def _shapes(self, lengths: Lengths) -> str:
        return " and ".join(map(str, self._axes.shapes(lengths).values()))

    def _changed(self, lengths: Lengths) -> str:
        pairs = zip(self._axes.variables, lengths, strict=True)
        return ", ".join(variable.label for variable, n in pairs if n != variable.example)

    def _finding(self, sample: Sample, blame: Blame, what: str, more: str = "") -> Finding:
        cause = f"{what} on an input of {self._shapes(sample.lengths)}.{blame.words or more}"
        node = self._changed(sample.lengths)
        if blame.is_padding:
            return Finding("frozen-padding", "error", node, (), cause, _REMEDY)
        # Many models have another way for an input far smaller than they were made for.
        severity: Severity = "warning" if self._samples.is_tiny(sample.lengths) else "error"
        cause += " This is not about padding."
        remedy = f"Export at a size like those that you will use, and {_DECLARE}."
        return Finding("export-differs", severity, node, (), cause, remedy)

    def _of_a_program(self, run: Run | None) -> Iterator[Finding]:
        """A program has no Python left to ask, but refuses sizes that it was not traced for."""
        refused = self._samples.refused if self._subject.is_program else {}
        for lengths, error in refused.items():
            if "% " in error or "Mod(" in error:
                where, is_silent = self._shapes(lengths), run is None or not run(lengths).failure
                cause = f"Neither the program nor the file takes an input of {where}."
                if is_silent:
                    cause = f"The program refuses an input of {where}, and the file does not."
                cause += f" torch assumed: {error}."
                remedy = "Give onnxpad.export the module itself, whose padding it can thaw."
                severity: Severity = "error" if is_silent else "warning"
                yield Finding("frozen-padding", severity, self._changed(lengths), (), cause, remedy)
                if is_silent:
                    return


def matched_inputs(subject: Subject, graph: onnx.GraphProto) -> dict[int, onnx.ValueInfoProto]:
    """The graph's inputs, by the index of their leaves. TorchScript drops those that are unused."""
    weights = {tensor.name for tensor in graph.initializer}
    values = [value for value in graph.input if value.name not in weights]
    tensors = [i for i, leaf in enumerate(subject.leaves) if isinstance(leaf, torch.Tensor)]
    numbers = [i for i, leaf in enumerate(subject.leaves) if isinstance(leaf, int | float)]
    for indices in (tensors, sorted(tensors + numbers)):
        if len(indices) == len(values):
            return dict(zip(indices, values, strict=True))
    named = {name: leaf for leaf, name in subject.names.items()}
    if subject.dynamo or not all(value.name in named for value in values):
        raise OnnxPadError("the file's inputs cannot be matched with the example's. Name them")
    return {named[value.name]: value for value in values}
