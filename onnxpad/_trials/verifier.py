"""The stages of verification, in order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxpad._files.load import Source
from onnxpad._passes.context import Goal
from onnxpad._plan.planner import Choice, Seen
from onnxpad._plan.rounds import Plan
from onnxpad._progress import Progress
from onnxpad._report import Broken, Finding, Verification, printable
from onnxpad._targets import Target
from onnxpad._trials import whole_model
from onnxpad._trials.inputs import Inputs
from onnxpad._trials.machines import Bench, Machines
from onnxpad._trials.sites import SiteTrials


class Verifier:
    def __init__(self, machines: Machines, targets: Sequence[Target], progress: Progress) -> None:
        self.machines, self.trials = machines, SiteTrials(machines, progress)
        self._targets, self._progress = targets, progress

    def of_plan(
        self,
        source: Source,
        plan: Plan,
        result: Source,
        goal: Goal,
        inputs: Inputs,
        told: Sequence[Finding | Verification],
    ) -> Iterator[Verification | Finding]:
        """`result` is what will be saved, and `told` the report so far. Raises Broken."""
        lengths = [f for f in told if isinstance(f, Finding) and f.least_length]
        if plan.made:
            step = _summed("the definition", _seen(plan.made, None), "rewrites match")
            if step.status == "failed":
                raise Broken(step)
            yield step
        yield from self.of_sites(plan.tried)
        if plan.last or result.skeleton is not source.skeleton:
            least = max((f.least_length or 1 for f in lengths), default=1)
            is_of_inputs = all(f.dims or f.least_length == 1 for f in lengths)
            comparison = whole_model.Comparison(
                source, plan, result, goal, inputs, least, is_of_inputs
            )
            yield from whole_model.compare(comparison, self.machines, self._progress)

    def of_sites(self, last: Sequence[Choice]) -> Iterator[Verification | Finding]:
        """Sums up the trials of the sites as they stay."""
        for target in self._targets if last else ():
            if not isinstance(bench := self.machines.of(target), Bench):
                if target.runtime.evidence == "measured":
                    yield Verification("rewrites", target.name, "not compared", bench)
                continue
            if bench.is_older:
                installed = bench.installed
                cause = (
                    f"The installed release, {installed.release}, is older than {target.release}."
                )
                remedy = f"If you ship with it, run fix with -t {installed}."
                yield Finding("older-runtime", "warning", "", (str(target),), cause, remedy)
            yield _summed(str(bench), _seen(last, target), "borders are right in trials")


def _seen(choices: Sequence[Choice], target: Target | None) -> list[tuple[str, Seen]]:
    return [(c.site.label, seen) for c in choices for seen in c.seen or () if seen.target == target]


def _summed(runtime: str, results: Sequence[tuple[str, Seen]], words: str) -> Verification:
    """A border that is off the accelerator, or refuses a short input, still counts as right."""
    failed = [
        s for _, s in results if s.status == "failed" and (not s.objection or s.objection.is_error)
    ]
    skipped = [(label, seen) for label, seen in results if seen.status == "not compared"]
    tally = f"{len(results) - len(failed) - len(skipped)} of {len(results)} {words}"
    if failed:
        return Verification("rewrites", runtime, "failed", f"{tally}; {failed[0].detail}")
    if skipped:
        label, seen = skipped[0]
        return Verification(
            "rewrites",
            runtime,
            "not compared",
            f"{tally}; as for '{printable(label)}', {seen.detail}",
        )
    return Verification("rewrites", runtime, "verified", tally)
