"""Trials: runs each site on each target as it will be written, against the definition."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from onnxpad._analysis.values import Facts
from onnxpad._edit.patch import Fragment, Patch
from onnxpad._forms.small_graph import Builder
from onnxpad._forms.windows import AS_STATED
from onnxpad._meaning.op import CUSTOM_VERSION
from onnxpad._meaning.pad import Array
from onnxpad._meaning.window import Undefined
from onnxpad._passes.windows import write_window
from onnxpad._plan.planner import Seen
from onnxpad._read.site import Site, WindowSite
from onnxpad._report import OnnxPadError, brief, printable
from onnxpad._runtime.job import Job
from onnxpad._runtime.library import library_for
from onnxpad._runtime.worker import NotInstalled
from onnxpad._targets import Objection, objections_to
from onnxpad._targets.limit import Effect, seen
from onnxpad._trials import cut, samples
from onnxpad._trials.compare import distance, matches
from onnxpad._trials.cut import CannotExtract, Cut, Extent
from onnxpad._trials.machines import Bench, Machines
from onnxpad._trials.reference import Evaluator
from onnxpad._trials.samples import Point, Sampler

_HELD = 4  # small models, with their weights and expected outputs


@dataclass(frozen=True)
class _Trial:
    """A cut, and what it is fed at each point. Trials that are equal are run once."""

    graph: bytes
    opset: int
    inputs: tuple[tuple[str, np.dtype[Any], tuple[int | None, ...]], ...]
    blanks: tuple[cut.PlaceholderWeight, ...]
    feeds: tuple[tuple[samples.Feed, ...], ...]
    computes: bool


@dataclass(frozen=True)
class _Fault:
    """What went wrong at one point."""

    index: int
    effect: Effect
    detail: str


class SiteTrials:
    def __init__(self, machines: Machines | None, progress: Callable[[str], None]) -> None:
        """With no `machines`, patches are only held against the definition."""
        self._machines, self._progress = machines, progress
        self._faults: dict[tuple[Bench, _Trial], tuple[_Fault, ...] | None] = {}
        self._proofs: dict[tuple[_Trial, _Trial], str | None] = {}
        self._models: dict[
            _Trial, tuple[onnx.ModelProto, list[tuple[dict[str, Array], Array | None]]]
        ] = {}
        self._hopeless: dict[tuple[Bench, Site], Seen] = {}
        self._begun: set[Site] = set()
        self._expected = 0

    def expect(self, sites: int) -> None:
        self._begun, self._expected = set(), sites

    def run(self, site: Site, patch: Patch, facts: Facts) -> Sequence[Seen]:
        self._begun.add(site)
        found = []
        for bench in self._machines.benches() if self._machines else ():
            count = f"{len(self._begun)} of {self._expected}"
            self._progress(f"Trying border {count} on {bench.target.name}")
            try:
                found.append(
                    self._hopeless.get((bench, site)) or self._on(bench, site, patch, facts)
                )
            except (CannotExtract, OnnxPadError) as reason:
                found.append(Seen(bench.target, "not compared", str(reason).rstrip(".")))
        return found

    def prove(self, site: Site, patch: Patch, facts: Facts) -> Seen:
        try:
            for extent in cut.alone(site, patch):
                old, sampler, points = _sampled(extent, site, patch, facts)
                new = cut.cut(extent, site, sampler.dims, patch, facts)
                pair = (_trial(old, sampler, points, facts), _trial(new, sampler, points, facts))
                if pair not in self._proofs:
                    self._proofs[pair] = self._difference(*pair, facts)
                # A form may hold the site's own sizes, and then says nothing at smaller ones.
                if self._proofs[pair] and sampler.is_shrunk:
                    raise CannotExtract("it is too large to run apart")
                if cause := self._proofs[pair]:
                    return Seen(None, "failed", f"the rewrite of '{printable(site.label)}' {cause}")
        except CannotExtract as reason:
            return Seen(None, "not compared", str(reason))
        return Seen(None, "verified")

    def agree(self, before: onnx.ModelProto, after: onnx.ModelProto) -> bool:
        """On onnxruntime, at each of three sizes that it takes."""
        if self._machines is None:
            return False
        try:
            worker, matched = self._machines.reference(), []
            for length in (5, 12, 37):
                feeds = samples.for_graph(before.graph, length)
                old, new = (
                    worker.run(Job(m.SerializeToString(), feeds, optimise=False))
                    for m in (before, after)
                )
                if not old.failure:
                    matched.append(not new.failure and distance(new.outputs, old.outputs) <= 1e-5)
        except (NotInstalled, CannotExtract):
            return False
        return bool(matched) and all(matched)

    def _on(self, bench: Bench, site: Site, patch: Patch, facts: Facts) -> Seen:
        known = objections_to(patch.ops, [bench.installed])
        if errors := [objection for objection in known if objection.is_error]:
            return Seen(
                bench.target,
                "not compared",
                f"it is known to fail: {errors[0].limit.cause}".rstrip("."),
            )
        may_refuse = any(objection.only_refuses_some for objection in known)

        def first_failure(
            extents: Sequence[Extent], tried: Patch
        ) -> tuple[list[_Fault], list[Point]] | None:
            for extent in extents:
                _, sampler, points = _sampled(extent, site, tried, facts)
                points = [point for point in points if not (point.short and may_refuse)]
                trial = _trial(
                    cut.cut(extent, site, sampler.dims, tried, facts), sampler, points, facts
                )
                if faults := self._run(bench, trial, facts):
                    return list(faults), points
            return None

        extents, alone = cut.with_neighbours(site, patch), cut.alone(site, patch)
        try:
            failure = first_failure(extents, patch)
        except CannotExtract:
            extents, failure = alone, first_failure(alone, patch)
        if failure and extents != alone:
            others = [replace(each, inside=each.inside - alone[0].inside) for each in extents]
            behind = [each for each in others if each.end.producer() in each.inside]
            if self._fail_without(lambda: first_failure(behind, replace(patch, replacements={}))):
                failure = first_failure(alone, patch)  # it is the neighbours that are at fault
        if failure is None:
            return Seen(bench.target, "verified")
        control = _without_padding(site, facts)
        if control and (
            own := self._fail_without(lambda: first_failure(cut.alone(site, control), control))
        ):
            self._hopeless[bench, site] = _not_of_padding(bench, site, own[0][0])
            return self._hopeless[bench, site]
        return _objected(bench, site, patch, *failure, known)

    @staticmethod
    def _fail_without(attempt: Callable[[], Any]) -> Any:
        try:
            return attempt()
        except CannotExtract:
            return None

    def _run(self, bench: Bench, trial: _Trial, facts: Facts) -> tuple[_Fault, ...]:
        if (bench, trial) not in self._faults:
            model, cases = self._model(trial, facts)
            ran = any(wanted is not None for _, wanted in cases)
            self._faults[bench, trial] = (
                tuple(_faults(bench, model, cases, trial.computes)) if ran else None
            )
        if (faults := self._faults[bench, trial]) is None:
            raise CannotExtract("no input that it takes was found")
        return faults

    def _difference(self, old: _Trial, new: _Trial, facts: Facts) -> str | None:
        pairs = zip(self._model(old, facts)[1], self._model(new, facts)[1], strict=True)
        results = [(got, wanted) for (_, wanted), (_, got) in pairs if wanted is not None]
        if not results:
            raise CannotExtract("no input that it takes was found")
        if any(got is None for got, _ in results):
            return "does not run"
        is_same = all(matches(got, wanted, 0, computes=old.computes) for got, wanted in results)
        return None if is_same else "differs from the definition"

    def _model(
        self, trial: _Trial, facts: Facts
    ) -> tuple[onnx.ModelProto, list[tuple[dict[str, Array], Array | None]]]:
        """With each set of inputs, and the definition's output if it has one."""
        if trial not in self._models:
            if len(self._models) == _HELD:
                del self._models[next(iter(self._models))]
            model = _whole(trial, facts)
            cases = [(feeds, _expected(model, feeds)) for feeds in _feeds(trial)]
            _declare_output(model, trial, [y for _, y in cases if y is not None])
            self._models[trial] = model, cases
        return self._models[trial]


def _sampled(
    extent: Extent, site: Site, patch: Patch, facts: Facts
) -> tuple[Cut, Sampler, list[Point]]:
    dims = samples.source_dims(site)
    plain = cut.cut(extent, site, dims, None, facts)
    sampler = Sampler(site, dims, plain, patch.min_length or 0)
    return plain, sampler, sampler.points[: 1 if facts.is_static else None]


def _trial(found: Cut, sampler: Sampler, points: Sequence[Point], facts: Facts) -> _Trial:
    if not points:
        raise CannotExtract("every size tried is too short for it")
    feeds = tuple(sampler.feeds(found, point) for point in points)
    inputs = tuple(
        (
            x.name,
            x.dtype,
            tuple(
                n if isinstance(d, int) or facts.is_static else None
                for d, n in zip(x.dims, shape, strict=True)
            ),
        )
        for x, (shape, _) in zip(found.inputs, feeds[0], strict=True)
    )
    return _Trial(found.graph, facts.opset, inputs, found.blanks, feeds, found.computes)


def _whole(trial: _Trial, facts: Facts) -> onnx.ModelProto:
    graph = onnx.GraphProto.FromString(trial.graph)
    for name, dtype, shape in trial.inputs:
        dims = [f"{name}_{axis}" if size is None else size for axis, size in enumerate(shape)]
        element = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, element, dims))
    for blank in trial.blanks:
        graph.initializer.append(onnx.numpy_helper.from_array(samples.filled(blank), blank.name))
    graph.output.add(name="y")
    domains = {"": trial.opset} | {n.domain: CUSTOM_VERSION for n in graph.node if n.domain}
    return onnx.ModelProto(
        graph=graph,
        opset_import=[onnx.helper.make_opsetid(*entry) for entry in domains.items()],
        ir_version=max(facts.model.ir_version, 4),
        producer_name=facts.model.producer_name,  # OpenCV 4 computes by it
    )


def _feeds(trial: _Trial) -> Iterator[dict[str, Array]]:
    for feeds in trial.feeds:
        pairs = zip(trial.inputs, feeds, strict=True)
        yield {name: samples.values(dtype, feed) for (name, dtype, _), feed in pairs}


def _expected(model: onnx.ModelProto, feeds: dict[str, Array]) -> Array | None:
    try:
        return Evaluator(model)(feeds)
    except Exception:  # inputs that the nodes do not take fail in any way that NumPy can
        return None


def _declare_output(model: onnx.ModelProto, trial: _Trial, outputs: Sequence[Array]) -> None:
    if outputs:
        is_static = len(trial.feeds) == 1 and all(None not in shape for *_, shape in trial.inputs)
        shape = outputs[0].shape if is_static else [None] * outputs[0].ndim
        element = onnx.helper.np_dtype_to_tensor_dtype(
            np.dtype(object) if outputs[0].dtype.kind == "U" else outputs[0].dtype
        )
        model.graph.output[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(element, shape))


def _faults(
    bench: Bench,
    model: onnx.ModelProto,
    cases: Sequence[tuple[dict[str, Array], Array | None]],
    computes: bool,
) -> Iterator[_Fault]:
    content, library = model.SerializeToString(), library_for(model)
    for index, (feeds, wanted) in enumerate(cases):
        if wanted is None:
            continue
        answer = bench.machine.run(Job(content, feeds, library=library))
        if answer.failure:
            yield _Fault(
                index,
                Effect.CRASH if answer.crashed else Effect.REFUSED,
                brief(answer.failure, 160),
            )
        elif (got := np.asarray(answer.outputs[0])).shape != wanted.shape:
            yield _Fault(
                index, Effect.WRONG_VALUES, f"shape {list(got.shape)} for {list(wanted.shape)}"
            )
        elif not matches(got, wanted, bench.error, computes=computes):
            yield _Fault(index, Effect.WRONG_VALUES, "")
        elif answer.on_cpu:
            yield _Fault(index, Effect.LEAVES_ACCELERATOR, ", ".join(dict.fromkeys(answer.on_cpu)))
        else:
            continue
        if not index:
            return  # it fails at an ordinary size, and the others would tell no more


def _without_padding(site: Site, facts: Facts) -> Patch | None:
    """The same operator with none, or a plain Concat of the same tensor."""
    if not isinstance(site, WindowSite):
        b = Builder(facts.opset)
        fragment = Fragment(
            b.finish(b.op("Concat", b.x, b.x, axis=len(samples.source_dims(site)) - 1)).graph,
            {"x": site.source},
        )
        return Patch("kept", "", (), {site.last: fragment}) if site.sizes != () else None
    try:
        bare = site.window.with_pads(
            [0] * 2 * len(site.window.spans), output_padding=None, count_include_pad=None
        )
    except Undefined:
        return None
    found = write_window(AS_STATED, bare, site.last, site.source, site.around, facts)
    return found and Patch("kept", "", (), {site.last: found[0]})


_WORDS = {
    Effect.WRONG_VALUES: "gave wrong results",
    Effect.CRASH: "crashed",
    Effect.REFUSED: "refused it",
    Effect.LEAVES_ACCELERATOR: "left it to the CPU",
}


def _in_words(fault: _Fault) -> str:
    return f"{_WORDS[fault.effect]}{fault.detail and f' ({fault.detail})'}"


def _not_of_padding(bench: Bench, site: Site, fault: _Fault) -> Seen:
    """A runtime that lacks the operator or the type has not been shown to pad wrongly."""
    what = site.last.op_type if isinstance(site, WindowSite) else "tensor"
    detail = f"even with no padding, {bench} was given this {what} and {_in_words(fault)}"
    if fault.effect is Effect.REFUSED:
        return Seen(bench.target, "not compared", detail)
    code = "leaves-accelerator" if fault.effect is Effect.LEAVES_ACCELERATOR else "fails-on-target"
    limit = seen(code, fault.effect, f"E{detail[1:]}.")
    return Seen(bench.target, "failed", detail, Objection(bench.target, limit, site.ops[0], True))


def _objected(
    bench: Bench,
    site: Site,
    patch: Patch,
    faults: Sequence[_Fault],
    points: Sequence[Point],
    known: Sequence[Objection],
) -> Seen:
    worst = min(faults, key=lambda fault: list(Effect).index(fault.effect))
    if worst.effect is Effect.LEAVES_ACCELERATOR and known:
        return Seen(bench.target, "verified")
    failing = [points[fault.index] for fault in faults]
    longest = max(point.length or math.inf for point in failing)
    passes_longer = faults[0].index > 0 and any((point.length or 0) > longest for point in points)
    certain = not all(point.short for point in failing) and not passes_longer
    ops = "/".join(dict.fromkeys(op.type for op in patch.ops))
    cause = f"In a trial as {ops}, {bench} {_in_words(worst)}."
    code = "failed-trial"
    if worst.effect is Effect.LEAVES_ACCELERATOR:
        code = "leaves-accelerator"
    elif bench.target.runtime.limits:
        cause += " The table lacks this fault: please report it."
    limit = seen(code, worst.effect, cause)
    op = next((op for op in patch.ops if op.pad), (*patch.ops, *site.ops)[0])
    objection = Objection(
        bench.target, limit, op, certain, int(longest) + 1 if passes_longer else None
    )
    return Seen(bench.target, "failed", f"'{printable(site.label)}' {_in_words(worst)}", objection)
