"""Runs the model before and after on onnxruntime's CPU provider, with its optimiser off."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxpad._files import protos
from onnxpad._files.save import stage
from onnxpad._files.weights import Weights
from onnxpad._meaning.pad import Array
from onnxpad._report import OnnxPadError, Status, Verification, printable
from onnxpad._runtime.job import Answer, Job
from onnxpad._runtime.library import library_for
from onnxpad._runtime.worker import Worker
from onnxpad._trials.inputs import Inputs
from onnxpad._trials.reference import identical

MOST_WEIGHT_BYTES = 2 * 10**9
_ENOUGH_SIZES = 2
_ENOUGH_SECONDS = 30  # a model this slow is compared at one size
_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_RANDOM |= {"Bernoulli", "Multinomial", "Dropout"}
_HINT = "Give it inputs with --input or --shape"


@dataclass(frozen=True)
class Comparison:
    """`exact` is false once arithmetic may be done in another order.

    `least_length` is the greatest that any rewrite assumed of an axis inside the model.
    """

    before: onnx.ModelProto
    after: onnx.ModelProto
    weights: Weights
    inputs: Inputs
    exact: bool
    least_length: int


def compare(comparison: Comparison, worker: Worker) -> Verification:
    try:
        if comparison.weights.total_bytes > MOST_WEIGHT_BYTES and not comparison.inputs.given:
            raise OnnxPadError("its weights, over 2 GB, are loaded only if --input or --shape asks")
        with tempfile.TemporaryDirectory(prefix="onnxpad-") as folder:
            models = (comparison.before, comparison.after)
            paths = stage(models, comparison.weights, Path(folder))
            before, after = (_runner(*pair, worker) for pair in zip(models, paths, strict=True))
            status, detail = _compare_runs(comparison, before, after)
            worker.close()  # Windows cannot remove a file that the runtime has mapped
    except OSError as error:
        status, detail = "not compared", f"cannot write a temporary copy: {error.strerror}"
    except OnnxPadError as error:
        status, detail = "not compared", str(error).rstrip(".")
    return Verification("model", f"{worker.target} {worker.version}", status, detail)


_Run = Callable[[dict[str, Array]], Answer]


def _runner(model: onnx.ModelProto, path: Path, worker: Worker) -> _Run:
    library = library_for(model)
    return lambda feeds: worker.run(Job(str(path), feeds, optimise=False, library=library))


def _compare_runs(comparison: Comparison, before: _Run, after: _Run) -> tuple[Status, str]:
    names = [value.name for value in comparison.before.graph.output]
    matched: list[str] = []
    failure = mismatch = None
    draws = any(node.op_type in _RANDOM for node in protos.nodes(comparison.before))
    deadline = time.monotonic() + _ENOUGH_SECONDS
    for group in comparison.inputs.attempts(comparison.least_length):
        for feeds in group:
            want = before(feeds)
            if want.failure is None:
                break
            failure = failure or want.failure
            if want.crashed or "cannot open the model" in want.failure:
                return "not compared", f"the original does not run: {want.failure}"
        else:
            continue
        shapes = ", ".join(f"{printable(name)} {list(x.shape)}" for name, x in feeds.items())
        if draws and not matched and _differs(before(feeds), want, names, exact=True):
            return "not compared", "the model is random: two runs of the original differ"
        got = after(feeds)
        if difference := _differs(got, want, names, exact=comparison.exact):
            if _differs(before(feeds), want, names, exact=True):
                return "not compared", "the model is random: two runs of the original differ"
            mismatch = f"with {shapes}, {difference}"
            # An axis inside the model may be shorter than a rewrite said it must be.
            if matched or comparison.least_length <= 1:
                return "failed", mismatch
        else:
            matched.append(shapes)
        if len(matched) == _ENOUGH_SIZES or (matched and time.monotonic() > deadline):
            break
    if matched:
        how = "identical outputs" if comparison.exact else "outputs equal within rounding"
        return "verified", f"{how} with {'; and with '.join(matched) or 'no inputs'}"
    if mismatch:
        return "failed", mismatch
    return "not compared", f"the original does not run: {failure}. {_HINT}"


def _differs(got: Answer, want: Answer, names: Sequence[str], *, exact: bool) -> str | None:
    if got.failure:
        return f"the result does not run: {got.failure}"
    for name, new, old in zip(names, got.outputs, want.outputs, strict=True):
        if not _same(new, old, exact=exact):
            return f"the output '{printable(name)}' differs"
    return None


def _same(new: Any, old: Any, *, exact: bool) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        return len(new) == len(old) and all(
            _same(a, b, exact=exact) for a, b in zip(new, old, strict=True)
        )
    if not isinstance(old, np.ndarray) or not isinstance(new, np.ndarray):
        return type(new) is type(old) and repr(new) == repr(old)
    return identical(new, old) or (old.dtype.kind == "f" and close(new, old, exact=exact))


def close(new: Array, old: Array, *, exact: bool = False) -> bool:
    """Equal within rounding, relative to the largest value. If `exact`, only NaNs may differ."""
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        return False
    if exact:
        return identical(*(np.where(np.isnan(x), x.dtype.type(np.nan), x) for x in (new, old)))
    tolerance = 1e-2 if old.dtype.itemsize < 4 else 1e-4
    scale = float(np.abs(old[np.isfinite(old)]).max(initial=0))
    return bool(np.allclose(new, old, tolerance, tolerance * scale, equal_nan=True))
