"""Checks on onnxruntime that an edit does what was asked."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxpad._files import protos
from onnxpad._files.load import Source
from onnxpad._files.save import stage
from onnxpad._meaning.pad import Array, Mode, apply
from onnxpad._passes.context import Goal
from onnxpad._passes.multiple import Padding
from onnxpad._plan import rounds
from onnxpad._read.axes import AxisOrigin, InputAxis
from onnxpad._report import OnnxPadError, Status, Verification, VerificationError, brief, printable
from onnxpad._runtime.job import Job
from onnxpad._runtime.library import library_for
from onnxpad._targets import DEFAULT, Target
from onnxpad._targets.ort_cpu import UNOPTIMISED
from onnxpad._trials.compare import HALF_ROUNDING, ROUNDING, distance
from onnxpad._trials.inputs import Inputs
from onnxpad._trials.machines import Machines
from onnxpad._trials.samples import MOST_ELEMENTS
from onnxpad._trials.whole_model import MOST_WEIGHT_BYTES

Feeds = dict[str, Array]
Run = Callable[[Feeds], list[Any]]
Outcome = tuple[Status, str]


class _Fails(OnnxPadError):
    """A model does not run on these inputs."""


def checked(
    machines: Machines, before: Source, after: Source, check: Callable[[Run, Run], Outcome]
) -> Verification:
    """`check` is given a way to run each model."""
    runtime = str(DEFAULT)
    try:
        worker = machines.reference()
        runtime = f"{DEFAULT} {worker.version}"
        if before.weights.total_bytes > MOST_WEIGHT_BYTES:
            raise OnnxPadError("its weights are over 2 GB")
        kernels = Goal((Target(UNOPTIMISED).installed(worker.version),), True, repair_only=True)
        models = [rounds.make(source, kernels, "keep").skeleton for source in (before, after)]
        with tempfile.TemporaryDirectory("", "onnxpad-", ignore_cleanup_errors=True) as folder:
            paths = stage(models, before.weights, Path(folder))

            def runner(index: int) -> Run:
                job = Job(str(paths[index]), {}, optimise=False, library=library_for(models[index]))

                def run(feeds: Feeds) -> list[Any]:
                    if (answer := worker.run(replace(job, feeds=feeds))).failure:
                        raise _Fails(brief(answer.failure).rstrip("."))
                    return answer.outputs

                return run

            with contextlib.closing(worker):
                return Verification("edit", runtime, *check(runner(0), runner(1)))
    except VerificationError:
        raise
    except (OnnxPadError, OSError) as reason:
        return Verification("edit", runtime, "not compared", str(reason).rstrip("."))


def tolerance(source: Source) -> float:
    """Quantised and half-precision models round coarsely."""
    ops = {node.op_type for node in protos.nodes(source.skeleton)}
    is_half = any(tensor.data_type in (10, 16) for tensor in protos.tensors(source.skeleton))
    is_coarse = is_half or any("Quantize" in op or op.startswith("QLinear") for op in ops)
    return 5 * HALF_ROUNDING if is_coarse else 10 * ROUNDING


def takes_any_size(padding: Padding, inputs: Inputs, most: float, old: Run, new: Run) -> Outcome:
    """The result equals the original on the padded input, less what stands over the padding."""
    seen, step = [], padding.multiple
    for lengths in _two_sizes(padding.padded, step):
        feeds = _feeds(inputs, lengths)
        padded = dict(feeds)
        for value, axis in padding.padded:
            x = padded[str(value.name)]
            padded[str(value.name)] = apply(x, Mode.EDGE, [(axis, 0, -x.shape[axis] % step)])
        wanted = _steady(old, padded)
        for (place, axis), track in padding.crops.items():
            surplus = padding.surplus(track, _length(feeds, track.axis))
            wanted[place] = apply(wanted[place], Mode.CONSTANT, [(axis, 0, -surplus)])
        seen.append(_shapes(feeds))
        if difference := _difference(new, feeds, wanted, most):
            return "failed", f"with {seen[-1]}, {difference}"
    return "verified", f"it equals the original on the padded input, with {' and '.join(seen)}"


def keeps_its_shapes(
    strides: Mapping[InputAxis, int], inputs: Inputs, old: Run, new: Run
) -> Outcome:
    """All that the whole model can show of a mode other than wrap, and a part of what wrap must."""
    feeds = _feeds(inputs, _whole_strides(strides))
    wanted = old(feeds)
    try:
        if list(map(np.shape, new(feeds))) != list(map(np.shape, wanted)):
            return "failed", f"with {_shapes(feeds)}, the outputs have other shapes"
    except _Fails as failure:
        return "failed", f"with {_shapes(feeds)}, the result does not run: {failure}"
    return "not compared", "it runs and keeps its shapes, but only wrap has a test of its values"


def tiles(
    strides: Mapping[InputAxis, int],
    outputs: Mapping[tuple[int, int], AxisOrigin],
    inputs: Inputs,
    most: float,
    new: Run,
) -> Outcome:
    """Rolling the input by the net's stride rolls the output."""
    feeds = _feeds(inputs, _whole_strides(strides))
    shift = math.lcm(*strides.values())
    shifts = {
        axis: shift if _length(feeds, axis) % shift == 0 else n for axis, n in strides.items()
    }
    if not outputs:
        return "not compared", "no output has an axis that follows an edited one"
    if any(_length(feeds, axis) % n or _length(feeds, axis) == n for axis, n in shifts.items()):
        return "not compared", f"the input is not two or more strides of {shift} long"
    wanted, rolled = _steady(new, feeds), dict(feeds)
    for (value, axis), n in shifts.items():
        rolled[str(value.name)] = np.roll(rolled[str(value.name)], n, axis)
    for (place, axis), track in outputs.items():
        wanted[place] = np.roll(wanted[place], int(shifts[track.axis] / track.step), axis)
    got = new(rolled)
    told = f"rolling the input by {shift}"
    if any(distance(got[place], wanted[place]) > most for place, _ in outputs):
        return "failed", f"with {_shapes(feeds)}, {told} does not just roll the output"
    return "verified", f"{told} rolls the output, with {_shapes(feeds)}"


def _two_sizes(axes: Sequence[InputAxis], step: int) -> Iterator[dict[InputAxis, int]]:
    """Neither is a multiple. Axes as far from the end of their inputs are equally long."""
    for least in (33, 70):
        base = -(-least // step) * step
        yield {a: base + 1 + 2 * ((len(a.value.shape or ()) - a.position) % 3) for a in axes}


def _whole_strides(strides: Mapping[InputAxis, int]) -> dict[InputAxis, int]:
    step = math.lcm(*strides.values())
    return dict.fromkeys(strides, max(3, -(-48 // step)) * step)


def _feeds(inputs: Inputs, lengths: Mapping[InputAxis, int]) -> Feeds:
    """With these lengths on the axes that are dynamic."""
    feeds = next(inputs.attempts())[0]
    for (value, axis), length in lengths.items():
        x = feeds[str(value.name)]
        if value.shape is not None and value.shape.is_dynamic(axis):
            if x.size // max(x.shape[axis], 1) * length > MOST_ELEMENTS:
                raise OnnxPadError(f"the input would have over {MOST_ELEMENTS:,} elements")
            picks = np.random.default_rng(axis).integers(0, x.shape[axis], length)
            feeds[str(value.name)] = x.take(picks, axis)
    return feeds


def _steady(run: Run, feeds: Feeds) -> list[Any]:
    if distance(outputs := run(feeds), run(feeds)):
        raise OnnxPadError("the model is random")
    return outputs


def _difference(run: Run, feeds: Feeds, wanted: list[Any], most: float) -> str | None:
    try:
        return "the outputs differ" if distance(run(feeds), wanted) > most else None
    except _Fails as failure:
        return f"the result does not run: {failure}"


def _length(feeds: Feeds, axis: InputAxis) -> int:
    return int(feeds[str(axis.value.name)].shape[axis.position])


def _shapes(feeds: Feeds) -> str:
    return ", ".join(f"{printable(name)} {list(x.shape)}" for name, x in feeds.items())
