"""Runs the smallest case of each measured limit on a real runtime, and compares with the table."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

from onnxpad._analysis.values import Facts
from onnxpad._files.convert import to_ir
from onnxpad._files.weights import Weights
from onnxpad._forms.choice import objections_to
from onnxpad._meaning.op import Op
from onnxpad._meaning.pad import Array
from onnxpad._read.describe import describe
from onnxpad._runtime.backends import BACKENDS
from onnxpad._runtime.job import Job
from onnxpad._runtime.worker import NotInstalled, Worker
from onnxpad._targets.conditions import MOVES_DATA
from onnxpad._targets.limit import Effect, Limit, Measured
from onnxpad._trials.on_target import installed_as
from onnxpad._trials.reference import Evaluator, identical
from onnxpad._trials.samples import noise
from onnxpad._trials.whole_model import close

_RIGHT = "right"
# Reading stray memory gives wrong values or a crash, as luck has it.
_ALIKE = {Effect.WRONG_VALUES.value, Effect.CRASH.value}


@dataclass(frozen=True)
class Row:
    code: str
    cause: str
    expected: str
    observed: str
    agrees: bool


@dataclass(frozen=True)
class Probe:
    """A runtime that is not installed has no `version`, and a `reason`."""

    target: str
    version: str | None
    reason: str | None
    limits: tuple[Row, ...]


def probe_installed(progress: Callable[[str], None]) -> list[Probe]:
    found = []
    for name in BACKENDS:
        progress(f"Probing {name}")
        try:
            with Worker(name) as worker:
                found.append(probe(worker))
        except NotInstalled as reason:
            found.append(Probe(name, None, str(reason), ()))
    return found


def probe(worker: Worker) -> Probe:
    """Rows for other releases are run too: the fault must then be absent."""
    rows = (
        _row(limit, limit.evidence, worker)
        for limit in installed_as(worker).runtime.limits
        if isinstance(limit.evidence, Measured)
    )
    return Probe(worker.target, worker.version, None, tuple(rows))


def ops_of_case(case: Measured) -> list[Op]:
    """Those that move data, as opposed to computing indices."""
    facts = Facts(to_ir(onnx.parser.parse_model(case.case)), Weights())
    ops = (describe(node, facts) for node in facts.model.graph)
    return [op for op in ops if MOVES_DATA(op) and op.dtype != "int64"]


def _row(limit: Limit, case: Measured, worker: Worker) -> Row:
    release, ops = installed_as(worker), ops_of_case(case)
    on_placement = limit.effect is Effect.LEAVES_ACCELERATOR
    others = [
        found.limit.effect.value
        for found in objections_to(ops, [release])
        if (found.limit.effect is Effect.LEAVES_ACCELERATOR) == on_placement
    ]
    expected = [limit.effect.value] if release.suffers(limit) else others or [_RIGHT]
    # Values of its own, or stray memory might hold the right answer from the row before.
    rng = np.random.default_rng(list(limit.cause.encode()))
    observed = _observe(case, {op.type for op in ops if on_placement}, worker, rng)
    agrees = any(observed == effect or {observed, effect} <= _ALIKE for effect in expected)
    return Row(limit.code, limit.cause, expected[0], observed, agrees)


def _observe(case: Measured, watched: set[str], worker: Worker, rng: np.random.Generator) -> str:
    model = onnx.parser.parse_model(case.case)
    feeds = {value.name: _feed(value, case.length, rng) for value in model.graph.input}
    answer = worker.run(Job(model.SerializeToString(), feeds, placement=bool(watched)))
    if answer.failure:
        return (Effect.CRASH if answer.crashed else Effect.REFUSED).value
    got, wanted = answer.outputs[0], Evaluator(model)(feeds)
    computes = any(node.op_type in ("Conv", "AveragePool") for node in model.graph.node)
    if not (close if computes else identical)(got, wanted):
        return Effect.WRONG_VALUES.value
    return Effect.LEAVES_ACCELERATOR.value if watched & {*answer.on_cpu} else _RIGHT


def _feed(value: onnx.ValueInfoProto, length: int, rng: np.random.Generator) -> Array:
    tensor = value.type.tensor_type
    shape = tuple(d.dim_value if d.HasField("dim_value") else length for d in tensor.shape.dim)
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    is_amounts = dtype == np.int64
    return np.ones(shape, dtype) if is_amounts else noise(shape, dtype, rng)
