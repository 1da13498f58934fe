"""Runs the whole model: before and after on onnxruntime, and then the result on each target.

The truth is what onnxruntime's CPU provider computes with its optimiser off. Where its own
operator departs from the definition, a form that has been held against the definition stands in.
"""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxpad._files import protos
from onnxpad._files.convert import all_nodes
from onnxpad._files.load import Source
from onnxpad._files.save import stage
from onnxpad._meaning.pad import Array
from onnxpad._meaning.window import OPERATORS
from onnxpad._passes.context import Goal
from onnxpad._plan import rounds
from onnxpad._plan.rounds import Plan
from onnxpad._read.site import Site
from onnxpad._report import (
    Broken,
    Finding,
    OnnxPadError,
    Severity,
    Status,
    Verification,
    brief,
    printable,
)
from onnxpad._runtime.job import Answer, Job, Machine
from onnxpad._runtime.library import library_for
from onnxpad._runtime.worker import Worker
from onnxpad._targets import DEFAULT, Objection, Target, objections_to
from onnxpad._targets.ort_cpu import UNOPTIMISED
from onnxpad._trials import randomness
from onnxpad._trials.compare import HALF_ROUNDING, ROUNDING, distance
from onnxpad._trials.inputs import Inputs
from onnxpad._trials.machines import Bench, Machines
from onnxpad._trials.sites import SiteTrials

MOST_WEIGHT_BYTES = 2 * 10**9
_ENOUGH_SIZES = 2
_ENOUGH_SECONDS = 30  # a model this slow is compared at one size
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)

Feeds = dict[str, Array]


class _NotCompared(OnnxPadError):
    """There is nothing to hold the result against."""


@dataclass(frozen=True)
class Comparison:
    """`least` is the greatest length that the report asks of an axis.

    Unless `is_of_inputs`, it lies inside the model, and may be short though the inputs are not.
    """

    source: Source
    plan: Plan
    result: Source
    goal: Goal
    inputs: Inputs
    least: int
    is_of_inputs: bool


def compare(
    comparison: Comparison, machines: Machines, progress: Callable[[str], None]
) -> Iterator[Verification | Finding]:
    runtime, runs = str(DEFAULT), None
    with contextlib.ExitStack() as stack:
        try:
            progress("Running the model before and after")
            worker = machines.reference()
            runtime = f"{DEFAULT} {worker.version}"
            runs = _Runs(comparison, worker, stack)
            first = Verification("model", runtime, *runs.before_and_after())
        except OnnxPadError as reason:
            if runs and runs.mismatch:
                raise Broken(Verification("model", runtime, "failed", runs.mismatch)) from None
            yield Verification("model", runtime, "not compared", str(reason).rstrip("."))
            return
        if first.status == "failed":
            raise Broken(first)
        yield from runs.departures()
        benches = machines.benches()
        if all(bench.machine is not worker for bench in benches) and runs.is_changed:
            yield first
        for bench in benches:
            progress(f"Running the model on {bench.target.name}")
            for found in runs.on(bench):
                if isinstance(found, Finding) or bench.machine is not worker or not runs.is_changed:
                    yield found
                elif found.status == "verified":
                    yield replace(first, detail=f"{first.detail}; within rounding once optimised")
                else:
                    yield from (first, found)


class _Runs:
    def __init__(self, comparison: Comparison, worker: Worker, stack: contextlib.ExitStack) -> None:
        source, plan, result = comparison.source, comparison.plan, comparison.result.skeleton
        if source.weights.total_bytes > MOST_WEIGHT_BYTES and not comparison.inputs.given:
            raise _NotCompared("its weights, over 2 GB, are loaded only if --input or --shape asks")
        self._comparison, self._worker = comparison, worker
        self._kernels = Target(UNOPTIMISED).installed(worker.version)
        self._names = tuple(value.name for value in source.skeleton.graph.output)
        self.mismatch: str | None = None
        self._cases: list[tuple[Feeds, list[Any]]] = []
        self.is_changed = result is not source.skeleton
        facts = plan.survey.facts
        types = {
            str(v.name): int(t)
            for n in all_nodes(facts.model)
            for v in n.outputs
            if (t := facts[v].dtype)
        }
        ops = {node.op_type for node in protos.nodes(source.skeleton)}
        is_half = not set(_HALVES).isdisjoint(types.values())
        is_coarse = is_half or any("Quantize" in op or op.startswith("QLinear") for op in ops)
        self._is_random = not ops.isdisjoint(randomness.DRAWS)
        self._departing = [site for site in plan.first if self._faults([site])]
        final = [choice.site for choice in plan.last]
        models = {
            "original": source.skeleton,
            "result": result,
            "meant": self._as_meant(source.skeleton, plan.first, "original"),
            "after": self._as_meant(result, final, "result"),
        }
        steady = {id(model): randomness.fixed(model, types) for model in models.values()}
        self._models = {name: steady[id(model)] for name, model in models.items()}
        moved = (op for choice in plan.made for op in choice.patch.ops)
        reorders = any(op.type in OPERATORS for op in moved) or bool(
            self._departing or self._faults(final)
        )
        # onnxruntime computes float16 in float32, and rounds wherever the nodes happen to change.
        is_exact = (
            result is plan.skeleton
            and not reorders
            and not is_half
            and protos.opset(source.skeleton) == protos.opset(plan.skeleton)
        )
        self._rounding = 5 * HALF_ROUNDING if is_coarse else 10 * ROUNDING
        self._between = 0 if is_exact else HALF_ROUNDING if is_coarse else ROUNDING
        try:
            self._folder = Path(
                stack.enter_context(
                    tempfile.TemporaryDirectory("", "onnxpad-", ignore_cleanup_errors=True)
                )
            )
            stack.callback(worker.close)  # Windows cannot remove a file that the runtime has mapped
            self._paths = dict(
                zip(
                    models,
                    stage([*self._models.values()], source.weights, self._folder),
                    strict=True,
                )
            )
        except OSError as error:
            raise _NotCompared(f"cannot write a temporary copy: {error.strerror}") from None

    def before_and_after(self) -> tuple[Status, str]:
        comparison, failure = self._comparison, None
        deadline = time.monotonic() + _ENOUGH_SECONDS
        for group in comparison.inputs.attempts(comparison.least):
            for feeds in group:
                if (want := self._plainly("meant", feeds)).failure is None:
                    break
                failure = failure or want.failure
                if want.crashed or "cannot open the model" in want.failure:
                    if not self._cases and not self.mismatch:
                        raise _NotCompared(f"the original does not run: {want.failure}")
            else:
                continue
            got = self._plainly("after", feeds) if self.is_changed else want
            if difference := self._difference(got, want.outputs, self._between, feeds):
                again = self._plainly("meant", feeds)
                if not again.failure and distance(again.outputs, want.outputs):
                    raise _NotCompared("the model is random in a way that cannot be fixed")
                self.mismatch = f"with {_shapes(feeds)}, {difference}"
                if self._cases or comparison.is_of_inputs:
                    return "failed", self.mismatch
            else:
                self._cases.append((feeds, want.outputs))
            if len(self._cases) == _ENOUGH_SIZES or (self._cases and time.monotonic() > deadline):
                break
        if not self._cases and self.mismatch:
            return "failed", self.mismatch
        if not self._cases:
            raise _NotCompared(
                f"the original does not run: {failure}. Give it inputs with --input or --shape"
            )
        return "verified", self._told(
            "outputs equal within rounding" if self._between else "identical outputs"
        )

    def departures(self) -> Iterator[Finding]:
        """If the outputs are not those that onnxruntime gave, since it was wrong."""
        feeds, wanted = self._cases[0]
        raw = self._plainly("original", feeds) if self._departing and self.is_changed else None
        if raw and not raw.failure and distance(raw.outputs, wanted) > self._rounding / 10:
            site = self._departing[0]
            cause = (
                f"The outputs are not those that onnxruntime {self._worker.version} gave for the "
                f"original, but those that ONNX defines. {self._faults([site])[0].limit.cause}"
            )
            remedy = "Check them if anything was tuned or recorded on the old outputs."
            yield Finding(
                "result-changes", "warning", site.label, (), cause, remedy, evidence="measured"
            )

    def on(self, bench: Bench) -> Iterator[Verification | Finding]:
        def step(status: Status, detail: str) -> Verification:
            return Verification("model", str(bench), status, detail.rstrip("."))

        final = [choice.site for choice in self._comparison.plan.last]
        known = [o for s in final for o in objections_to(s.ops, [bench.installed]) if o.is_error]
        known += (
            o
            for c in self._comparison.plan.last
            for o in c.objections
            if o.is_error and o.target == bench.target
        )
        if known:
            yield step("not compared", f"it is known to fail: {known[0].limit.cause}")
            return
        if bench.target.runtime.static and not self._comparison.plan.survey.facts.is_static:
            yield step("not compared", "its sizes are not fixed")
            return
        tolerance = max(self._rounding, 40 * bench.error)
        for feeds, wanted in self._cases:
            got = self._optimised(bench.machine, "result", feeds)
            if not (difference := self._difference(got, wanted, tolerance, feeds, bench.error)):
                continue
            old = self._optimised(bench.machine, "original", feeds) if self.is_changed else got
            failed = step("failed", f"with {_shapes(feeds)}, {difference}")
            if not self._difference(old, wanted, tolerance, feeds, bench.error):
                raise Broken(failed)
            is_refused = bool(got.failure and old.failure and not got.crashed)
            yield (
                step("not compared", f"the original does not run there either: {got.failure}")
                if is_refused
                else failed
            )
            cause = f"On {bench}, {difference.rstrip('.')}. The original fails there too."
            remedy = "No border was found at fault, so look at the model's other operators."
            if is_own := bench.machine is self._worker and not got.failure:
                cause = f"{bench} gives other outputs with its optimiser on, for the original too."
            severity: Severity = "warning" if is_refused or is_own else "error"
            yield Finding(
                "fails-on-target",
                severity,
                "",
                (str(bench.target),),
                cause,
                remedy,
                evidence="measured",
            )
            return
        yield step("verified", self._told("outputs equal within rounding"))

    def _faults(self, sites: Sequence[Site]) -> list[Objection]:
        found = objections_to((op for site in sites for op in site.ops), [self._kernels])
        return [objection for objection in found if objection.is_error]

    def _as_meant(
        self, model: onnx.ModelProto, sites: Sequence[Site], name: str
    ) -> onnx.ModelProto:
        if not self._faults(sites):
            return model
        goal = Goal((self._kernels,), ranges=self._comparison.goal.ranges, repair_only=True)
        source = replace(self._comparison.source, skeleton=model)
        plan = rounds.make(source, goal, "keep", SiteTrials(None, lambda _: None))
        if left := self._faults([choice.site for choice in plan.last]):
            raise _NotCompared(f"the {name} fails on this release: {left[0].limit.code}")
        if any(seen.status == "failed" for choice in plan.made for seen in choice.seen or ()):
            raise _NotCompared(f"no form stands in for what this release gets wrong in the {name}")
        return plan.skeleton

    def _plainly(self, name: str, feeds: Feeds) -> Answer:
        library = library_for(self._models[name])
        return self._worker.run(Job(str(self._paths[name]), feeds, optimise=False, library=library))

    def _optimised(self, machine: Machine, name: str, feeds: Feeds) -> Answer:
        """Only onnxruntime is sure to find weights in another file."""
        model, weights = self._models[name], self._comparison.source.weights
        is_apart = machine is self._worker or weights.total_bytes > MOST_WEIGHT_BYTES
        content = str(self._paths[name]) if is_apart else weights.embed(model)
        return machine.run(Job(content, feeds, self._names, library=library_for(model)))

    def _difference(
        self, got: Answer, wanted: list[Any], tolerance: float, feeds: Feeds, error: float = 0
    ) -> str | None:
        if got.failure:
            return f"the result does not run: {brief(got.failure)}"
        if len(got.outputs) != len(wanted):
            return f"it gives {len(got.outputs)} outputs for {len(wanted)}"
        for index, (name, new, old) in enumerate(
            zip(self._names, got.outputs, wanted, strict=True)
        ):
            gap = distance(new, old)
            if gap > tolerance and not (
                tolerance and gap <= self._sensitivity(feeds, old, index, error)
            ):
                return f"the output '{printable(name)}' differs"
        return None

    def _sensitivity(self, feeds: Feeds, wanted: Any, index: int, error: float) -> float:
        """How far the original's own output moves when its inputs are rounded another way."""
        rng, size = np.random.default_rng(0), max(error, self._rounding / 1000)
        jolted = {
            name: (x * (1 + size * rng.uniform(-1, 1, x.shape))).astype(x.dtype)
            if x.dtype.kind == "f"
            else x
            for name, x in feeds.items()
        }
        answer = self._plainly("meant", jolted)
        return 0 if answer.failure else min(10 * distance(answer.outputs[index], wanted), 0.1)

    def _told(self, how: str) -> str:
        sizes = "; and with ".join(_shapes(feeds) for feeds, _ in self._cases)
        notes = [", its randomness fixed"] * self._is_random
        notes += [", by the definition where onnxruntime departs from it"] * bool(self._departing)
        return f"{how} with {sizes}{''.join(notes)}"


def _shapes(feeds: Feeds) -> str:
    return (
        ", ".join(f"{printable(name)} {list(x.shape)}" for name, x in feeds.items()) or "no inputs"
    )
