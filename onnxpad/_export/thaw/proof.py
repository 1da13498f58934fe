"""Finds the decisions that change with the size, and keeps those that thaw to the same outputs."""

from __future__ import annotations

import contextlib
import traceback
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from onnxpad._compare import tolerance
from onnxpad._compare.compare import difference
from onnxpad._export.axes import Axes
from onnxpad._export.samples import Sample
from onnxpad._export.subject import Subject
from onnxpad._export.thaw import gates
from onnxpad._export.thaw.arms import NotPadding
from onnxpad._export.thaw.decisions import Decision, Decisions
from onnxpad._export.thaw.syntax import rewritten
from onnxpad._export.watch import Line, Watch, owner_of
from onnxpad._progress import Progress
from onnxpad._report import brief

# A padded copy may have another layout, and so meet another kernel.
_ROUNDING = tolerance.for_operator(tolerance.SINGLE)
_TESTS = ("if", "and", "or", "not")


@dataclass(frozen=True)
class Thaw:
    """`left` holds the decisions that stay frozen, with the reason. `plain` is for `Watch`."""

    thawed: tuple[Decision, ...] = ()
    left: dict[Decision, str] = field(default_factory=dict)
    plain: Collection[Line] = ()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        files = {decision.line.file for decision in self.thawed}
        with rewritten(files, Decisions(self.thawed), self.thawed), gates.noted():
            yield


def prove(subject: Subject, axes: Axes, samples: Sequence[Sample], progress: Progress) -> Thaw:
    chosen = covering(samples)
    if len(chosen) < 2:
        return Thaw()
    files, decisions = {key.line.file for sample in chosen for key in sample.events}, Decisions()
    plain: set[Line] = set()

    def failure(thawed: Collection[Decision]) -> tuple[str | None, list[Decision]]:
        """Why the module is not the same with these thawed, and which changed with the size."""
        decisions.thawed, runs = thawed, []
        for sample in chosen:
            decisions.seen = defaultdict(list)
            try:
                outputs = subject(axes.inputs(sample.lengths), Watch(plain))
            except NotPadding as reason:
                return str(reason), []
            except Exception as error:  # the arm that would not have run may fail in any way
                *_, (frame, _) = traceback.walk_tb(error.__traceback__)
                if "Flag" in str(error) and owner_of(frame) not in plain:  # torch wants a bool
                    plain.add(owner_of(frame))
                    return failure(thawed)
                if "Unjoined" in str(error):
                    return "its arms do more than pad, crop or work out amounts", []
                return f"with both arms run, the module raises ({brief(error, 120)})", []
            if difference(outputs, sample.outputs, _ROUNDING):
                return "with both arms run, the module gives other outputs", []
            runs.append(decisions.seen)
        seen = sorted({decision for run in runs for decision in run})
        return None, [d for d in seen if _changes(d, [run[d] for run in runs])]

    progress("Thawing the module's padding")
    with rewritten(files, decisions):
        thawed: list[Decision] = []
        left: dict[Decision, str] = {}
        _, changing = failure(thawed)
        # A thawed flag shows that the branch on it follows from a size too.
        while new := [d for d in changing if d not in thawed and d not in left]:
            reason, found = failure([*thawed, *new])
            if reason is None:
                thawed, changing = [*thawed, *new], found
                continue
            for decision in sorted(
                new, key=lambda d: (d.what == "if", d.last_line - d.line.number)
            ):
                reason, found = failure([*thawed, decision])
                if reason is None:
                    thawed, changing = [*thawed, decision], [*changing, *found]
                else:
                    left[decision] = reason
    return Thaw(tuple(sorted(thawed)), left, plain)


def _changes(decision: Decision, runs: Sequence[Sequence[object]]) -> bool:
    """A test must have been seen on both sides. A layer's own settings are the same in each run."""
    met = [run for run in runs if run]
    if decision.what in _TESTS:
        return any(len(set(turn)) > 1 for turn in zip(*met, strict=False))
    is_nested = len(met) < len(runs) and any(map(any, met))
    return is_nested or any(run != met[0] for run in met)


def covering(samples: Sequence[Sample]) -> list[Sample]:
    """The example, and few more, that between them show all that each line was seen to do."""

    def shown(sample: Sample) -> set[object]:
        first = samples[0].events
        return {
            (key.kind, key.line, event == first.get(key))
            if key.kind in ("frozen", "pad")
            else (key.kind, key.line, key.turn, event.outcome)
            for key, event in sample.events.items()
        } | {sample is samples[0]}

    chosen, rest = (
        list(samples[:1]),
        {sample: shown(sample) for sample in samples[1:] if not sample.is_degenerate},
    )
    covered = shown(samples[0]) if samples else set()
    while rest:
        best = max(rest, key=lambda sample: (len(rest[sample] - covered), -sample.largest))
        if rest[best] <= covered:
            break
        chosen.append(best)
        covered |= rest.pop(best)
    return chosen
