"""Runs the module as it was exported, to see where it leaves the path that was traced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxpad._export.axes import Lengths
from onnxpad._export.frozen import Frozen
from onnxpad._export.lines import Line
from onnxpad._export.samples import Sample, Samples
from onnxpad._export.subject import Subject
from onnxpad._export.thaw.proof import Thaw, covering
from onnxpad._export.watch import Event, Key, Watch

_FROZEN = ("branch", "number", "key")


@dataclass(frozen=True)
class Blame:
    """It `is_padding` if the module then pads, crops or joins otherwise than at the example.

    `why` it was not thawed is known only for a `line`, and not always then.
    """

    is_padding: bool
    line: Line | None = None
    why: str = ""

    @property
    def words(self) -> str:
        if self.line is None:
            return ""
        text = self.line.text
        why = self.why if text else "its source is not there"
        said = f" {self.line}{text and f' (`{text}`)'} was frozen at the example"
        return f"{said}, and could not be thawed: {why}." if why else f"{said}."


class Blamer:
    """`traced` is the size at which the export was made."""

    def __init__(self, subject: Subject, samples: Samples, thaw: Thaw, traced: Lengths) -> None:
        self._subject, self._samples, self._thaw, self._traced = subject, samples, thaw, traced
        self._runs: dict[Lengths, dict[Key, Event]] = {}

    def __call__(self, sample: Sample) -> Blame:
        old, new = self._events([self._traced, sample.lengths])
        differing = [key for key in old | new if _outcome(old, key) != _outcome(new, key)]
        borders = [key for key in differing if key.kind == "border" and not sample.is_degenerate]
        frozen = [key for key in differing if key.kind in _FROZEN and key in old and key in new]
        owners = {key.owner for key in borders}
        key = next(
            (k for k in (*(k for k in frozen if k.owner in owners), *frozen, *borders)), None
        )
        return self._blame(key.line, is_padding=bool(borders)) if key else Blame(False)

    def unproved(self, frozen: Frozen) -> Iterator[Blame]:
        """The frozen lines that no comparison of the file with the module can vouch for.

        A branch is vouched for if both its sides were run. A number never is, since what the code
        goes on to do with it cannot be seen.
        """
        sizes = [self._traced, *(sample.lengths for sample in covering(self._samples.taken))]
        runs = self._events([*sizes, *self._samples.refused])
        outcomes: dict[Key, set[object]] = {}
        for key, event in (pair for run in runs for pair in run.items()):
            if key.kind in _FROZEN:
                outcomes.setdefault(key, set()).add(event.outcome)
        accepted = runs[: len(sizes)]
        are_open = [k for k in outcomes if any(k in run and run[k].is_open for run in accepted)]
        unsettled = [key for key in are_open if key.kind != "branch" or len(outcomes[key]) < 2]
        settled = {key.line for key in are_open} - {key.line for key in unsettled}
        lines = [*frozen.numbers, *(line for line in frozen.branches if line not in settled)]
        # The tracer saw neither a hash, nor what lies off its path.
        lines += (key.line for key in unsettled if key.kind == "key" or key not in runs[0])
        return (self._blame(line) for line in dict.fromkeys(lines) if not line.only_raises)

    def _blame(self, line: Line, *, is_padding: bool = False) -> Blame:
        left = [d for d in self._thaw.left if d.line.file == line.file]
        around = [d for d in left if d.line.number <= line.number <= d.last_line]
        return Blame(is_padding, line, self._thaw.left[around[-1]] if around else "")

    def _events(self, sizes: Sequence[Lengths]) -> list[dict[Key, Event]]:
        if missing := [lengths for lengths in sizes if lengths not in self._runs]:
            with self._thaw.applied():
                for lengths in missing:
                    watch = Watch(self._samples.size_bounds, self._thaw.plain)
                    with contextlib.suppress(Exception):  # what came before a failure still tells
                        self._subject(self._samples.axes.inputs(lengths), watch)
                    self._runs[lengths] = watch.events
        return [self._runs[lengths] for lengths in sizes]


def _outcome(events: dict[Key, Event], key: Key) -> object:
    return events[key].outcome if key in events else None
