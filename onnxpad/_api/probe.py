"""Runs the smallest case of each measured limit on a real runtime, and compares with the table."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

from onnxpad._analysis.values import Facts
from onnxpad._files.convert import to_ir
from onnxpad._files.weights import Weights
from onnxpad._meaning.op import Op
from onnxpad._meaning.pad import Array
from onnxpad._read.describe import around, describe
from onnxpad._read.site import Site
from onnxpad._runtime.backends import BACKENDS
from onnxpad._runtime.job import Job
from onnxpad._runtime.worker import NotInstalled, Worker
from onnxpad._targets import RUNTIMES, Target, objections_to
from onnxpad._targets.limit import Effect, Limit, Measured
from onnxpad._trials.compare import matches
from onnxpad._trials.machines import own_error
from onnxpad._trials.reference import Evaluator
from onnxpad._trials.samples import noise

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
    release, error = Target(RUNTIMES[worker.target]).installed(worker.version), own_error(worker)
    rows = (
        _row(limit, limit.evidence, release, worker, error)
        for limit in release.runtime.limits
        if isinstance(limit.evidence, Measured)
    )
    return Probe(worker.target, worker.version, None, tuple(rows))


def ops_of_case(case: Measured) -> list[Op]:
    """Those that move data, as opposed to computing indices."""
    facts, ops = Facts(to_ir(case.model()), Weights()), []
    for node in (node for node in facts.model.graph if node.inputs and node.inputs[0]):
        site = Site(nodes=(node,), source=node.inputs[0])  # type: ignore[arg-type]
        ops.append(describe(node, facts, around(site, facts), site.output))
    moving = (op for op in ops if op.dtype != "int64" or op is ops[-1])
    return [op for op in moving if op.type not in ("Shape", "Transpose")]


def _row(limit: Limit, case: Measured, release: Target, worker: Worker, error: float) -> Row:
    ops = ops_of_case(case)
    on_placement = limit.effect is Effect.LEAVES_ACCELERATOR
    others = [
        found.limit.effect.value
        for found in objections_to(ops, [release])
        if (found.limit.effect is Effect.LEAVES_ACCELERATOR) == on_placement
    ]
    expected = [limit.effect.value] if release.suffers(limit) else [*others, _RIGHT]
    # Values of its own, or stray memory might hold the right answer from the row before.
    rng = np.random.default_rng(list(limit.cause.encode()))
    model = case.model()
    feeds = {value.name: _feed(value, case.length, rng) for value in model.graph.input}
    wanted = Evaluator(model)(feeds)
    if release.runtime.static:
        element = model.graph.output[0].type.tensor_type.elem_type
        model.graph.output[0].type.CopyFrom(
            onnx.helper.make_tensor_type_proto(element, wanted.shape)
        )
    answer = worker.run(Job(model.SerializeToString(), feeds, placement=on_placement))
    observed = _RIGHT
    if answer.failure:
        observed = (Effect.CRASH if answer.crashed else Effect.REFUSED).value
    elif not matches(answer.outputs[0], wanted, error, computes=any(op.window for op in ops)):
        observed = Effect.WRONG_VALUES.value
    elif on_placement and {op.type for op in ops} & {*answer.on_cpu}:
        observed = Effect.LEAVES_ACCELERATOR.value
    agrees = any(observed == effect or {observed, effect} <= _ALIKE for effect in expected)
    return Row(limit.code, limit.cause, expected[0], observed, agrees)


def _feed(value: onnx.ValueInfoProto, length: int, rng: np.random.Generator) -> Array:
    tensor = value.type.tensor_type
    shape = tuple(d.dim_value if d.HasField("dim_value") else length for d in tensor.shape.dim)
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    is_amounts = dtype == np.int64
    return np.ones(shape, dtype) if is_amounts else noise(shape, dtype, rng)
