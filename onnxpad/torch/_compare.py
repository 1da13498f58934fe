"""Runs an export beside its module, at the example and at other sizes of each dynamic axis.

Both exporters trace one path through the Python code, so `if width % 4: pad` leaves a file that is
right at the example alone. torch's recorded conditions say where to look and what to blame. The
verdict comes from running both, since most conditions are harmless.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from onnxpad._api.fix import run_fix
from onnxpad._api.request import request
from onnxpad._meaning.pad import Array
from onnxpad._report import Finding, OnnxPadError, Severity, Verification, brief
from onnxpad._runtime.job import Answer, Job
from onnxpad._runtime.worker import Worker
from onnxpad._targets import DEFAULT
from onnxpad.torch import _sizes
from onnxpad.torch._subject import Subject, as_array

# Differences, as a share of the largest value. Rounding gives about 1e-5; a wrong border, 1e-1.
_AT_THE_EXAMPLE, _ELSEWHERE = 2e-2, 1e-3
_REMEDY = (
    "Remove the Python branch on that size: onnxpad.torch.pad_to_multiple pads without one. "
    "Or declare only the sizes that the export is right for."
)

Run = Callable[[Sequence[Any]], Answer]


def compare(
    subject: Subject, program: Any, path: Path, scratch: Path
) -> tuple[Verification, list[Finding]]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        runtime, run, reason = DEFAULT, None, ""
        try:
            inputs = _match_inputs(subject, onnx.load(path, load_external_data=False).graph)
            axes = (
                _sizes.of_program(subject, program, inputs)
                if program
                else _sizes.of_onnx(subject, inputs)
            )
        except OnnxPadError as error:
            return Verification("module", runtime, "not compared", str(error)), []
        try:
            worker = stack.enter_context(Worker(DEFAULT))
            runtime, run = f"{DEFAULT} {worker.version}", _runner(worker, path, scratch, inputs)
            error_at_example = _at_the_example(subject, run)
        except OnnxPadError as error:
            run, reason, error_at_example = None, str(error), 0.0
        if error_at_example > _AT_THE_EXAMPLE:
            cause = "The export's outputs differ from the module's on the example inputs."
            finding = Finding("export-differs", "error", "", (), cause, "Do not ship this file.")
            return Verification("module", runtime, "failed", cause.rstrip(".")), [finding]
        tolerance = max(_ELSEWHERE, 20 * error_at_example)
        matched, found = _at_other_sizes(subject, axes, run, tolerance)
    if run is None:
        return Verification("module", runtime, "not compared", reason), found
    if found and found[0].severity == "error":
        return Verification("module", runtime, "failed", found[0].cause.rstrip(".")), found
    if axes.example and not matched:
        detail = "equal at the example, but the module took none of the other sizes tried"
        return Verification("module", runtime, "not compared", detail), found
    detail = f"equal within rounding at the example and at {matched} other sizes"
    return Verification("module", runtime, "verified", detail), found


def _match_inputs(subject: Subject, graph: onnx.GraphProto) -> dict[int, onnx.ValueInfoProto]:
    """The graph's inputs, by the index of their leaves. TorchScript drops those that are unused."""
    weights = {tensor.name for tensor in graph.initializer}
    values = [value for value in graph.input if value.name not in weights]
    tensors = [i for i, leaf in enumerate(subject.leaves) if isinstance(leaf, torch.Tensor)]
    numbers = [i for i, leaf in enumerate(subject.leaves) if isinstance(leaf, int | float)]
    for indices in (tensors, sorted(tensors + numbers)):
        if len(indices) == len(values):
            return dict(zip(indices, values, strict=True))
    named = dict(zip(subject.options.get("input_names") or (), indices, strict=False))
    if subject.dynamo or not all(value.name in named for value in values):
        raise OnnxPadError("the file's inputs cannot be matched with the example's. Name them")
    return {named[value.name]: value for value in values}


def _runner(
    worker: Worker, path: Path, scratch: Path, inputs: dict[int, onnx.ValueInfoProto]
) -> Run:
    """The file is for the user's targets, so a copy is first fixed for the runtime at hand."""
    copy = scratch / "compared.onnx"
    run_fix(
        path,
        copy,
        request(f"ort-cpu@{worker.version}", any_size=True, verify=False),
        lambda _: None,
    )

    def run(leaves: Sequence[Any]) -> Answer:
        feeds = {value.name: as_array(leaves[index]) for index, value in inputs.items()}
        return worker.run(Job(str(copy), feeds, optimise=False))

    return run


def _at_the_example(subject: Subject, run: Run) -> float:
    try:
        first, second = subject(subject.leaves), subject(subject.leaves)
    except Exception as error:  # the user's code may raise anything
        raise OnnxPadError(f"the module does not run: {brief(error)}") from None
    answer = run(subject.leaves)
    if answer.failure:
        raise OnnxPadError(f"the export does not run here: {answer.failure}")
    if len(answer.outputs) != len(first) or any(x.dtype.kind not in "fiub" for x in first):
        raise OnnxPadError("the file's outputs cannot be matched with the module's")
    if _difference(second, first) > _ELSEWHERE:
        raise OnnxPadError("the module is random: two runs differ")
    return _difference(answer.outputs, first)


def _at_other_sizes(
    subject: Subject, axes: _sizes.Axes, run: Run | None, tolerance: float
) -> tuple[int, list[Finding]]:
    """How many sizes match, and a finding for the first that does not."""
    matched, refused = 0, []
    for sizes in axes.trials():
        shapes, broken = axes.shapes_at(sizes), axes.broken_by(sizes)
        leaves = [
            _resized(x, shapes[i]) if i in shapes else x for i, x in enumerate(subject.leaves)
        ]
        changed = [name for s, name in axes.names.items() if sizes[s] != axes.example[s]]
        where = " and ".join(str(shapes[i]) for i in shapes if leaves[i] is not subject.leaves[i])
        try:
            wanted = subject(leaves)
        except Exception as error:  # the module does not take this size either
            # A program has no Python left to ask, but refuses sizes that it was not traced for.
            if subject.is_program and any(sign in str(error) for sign in ("% ", "Mod(")):
                if run is None or not run(leaves).failure:
                    cause = f"The program refuses an input of {where}, and the file does not."
                    return matched, [_frozen("error", changed, cause, [brief(error)])]
                cause = f"Neither the program nor the file takes an input of {where}."
                refused.append(_frozen("warning", changed, cause, [brief(error)]))
            continue
        if run is None:
            if remainders := [condition for condition in broken if "Mod(" in condition]:
                cause = f"The module takes an input of {where}, which was not traced."
                return matched, [_frozen("error", changed, cause, remainders)]
        elif (answer := run(leaves)).failure or _difference(answer.outputs, wanted) > tolerance:
            how = "fails" if answer.failure else "gives other results than the module"
            cause = f"The export is right at the example, but {how} on an input of {where}."
            return matched, [_frozen("error", changed, cause, broken)]
        else:
            matched += 1
    return matched, refused[:1]


def _frozen(severity: Severity, axes: list[str], cause: str, conditions: list[str]) -> Finding:
    if conditions:
        cause += f" torch assumed: {brief('; '.join(conditions[:3]))}."
    return Finding("frozen-padding", severity, ", ".join(axes), (), cause, _REMEDY)


def _resized(example: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """Values drawn from the example, which are valid as ids or masks are."""
    generator, x = torch.Generator().manual_seed(0), example.detach()
    for axis, size in enumerate(shape):
        if size != x.shape[axis] and x.shape[axis]:
            drawn = torch.randint(x.shape[axis], (size,), generator=generator)
            x = x.index_select(axis, drawn.to(x.device))
    if x.shape == example.shape:
        return example
    if x.is_floating_point() and x.numel() and x.min() == x.max():  # no border would show
        return x + torch.rand(x.shape, generator=generator).to(x)
    return x


def _difference(got: Sequence[Any], wanted: Sequence[Array]) -> float:
    if [np.shape(x) for x in got] != [x.shape for x in wanted]:
        return math.inf
    return max(map(_relative, got, wanted), default=0.0)


def _relative(got: Array, wanted: Array) -> float:
    if wanted.dtype.kind != "f":  # rounding may flip a near tie in an argmax
        return float(np.count_nonzero(got != wanted) / max(wanted.size, 1))
    finite = np.isfinite(wanted) & np.isfinite(got)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    a, b = (x[finite].astype(np.float64) for x in (got, wanted))
    return float(np.abs(a - b).max(initial=0) / max(np.abs(b).max(initial=0), 1e-3))
