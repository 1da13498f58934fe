"""Names the line of the user's code at which an export is frozen."""

from __future__ import annotations

import contextlib
import linecache
import re
from dataclasses import dataclass

from onnxpad._export.axes import Axes
from onnxpad._export.samples import Sample
from onnxpad._export.subject import Subject
from onnxpad._export.thaw.proof import Thaw
from onnxpad._export.watch import Event, Key, Line, Watch


@dataclass(frozen=True)
class Blame:
    """`why` it was not thawed is known only for a `line`, and not always then."""

    is_padding: bool
    line: Line | None = None
    why: str = ""

    @property
    def words(self) -> str:
        if self.line is None:
            return ""
        text = linecache.getline(*self.line).strip()
        why = self.why if text else "its source is not there"
        said = f" {self.line}{text and f' (`{text}`)'} was frozen at the example"
        return f"{said}, and could not be thawed: {why}." if why else f"{said}."


class Blamer:
    """Runs the module as it was exported, and sees where it leaves the example's path."""

    def __init__(self, subject: Subject, axes: Axes, thaw: Thaw, samples: list[Sample]) -> None:
        self._subject, self._axes, self._thaw, self._example = subject, axes, thaw, samples[0]
        self._runs: dict[Sample, dict[Key, Event]] = {}

    def __call__(self, sample: Sample) -> Blame:
        if missing := [s for s in (self._example, sample) if s not in self._runs]:
            with self._thaw.applied():
                self._runs |= {each: self._events(each) for each in missing}
        old, new = self._runs[self._example], self._runs[sample]
        differing = [key for key in old | new if _outcome(old, key) != _outcome(new, key)]
        pads = [key for key in differing if key.kind == "pad" and not sample.is_degenerate]
        frozen = [key for key in differing if key.kind == "frozen" and key in old and key in new]
        owners = {key.owner for key in pads or old | new if key.kind == "pad"}
        for key in frozen if not sample.is_degenerate else ():
            left = [d for d in self._thaw.left if d.line.file == key.line.file]
            around = [d for d in left if d.line.number <= key.line.number <= d.last_line]
            last = max((d.last_line for d in around), default=key.line.number)
            text = "".join(linecache.getlines(key.line.file)[key.line.number - 1 : last])
            is_beside = key.owner in owners and (bool(pads) or not around)
            if is_beside or re.search(r"^[^#]*(pad|crop)", text, re.IGNORECASE | re.MULTILINE):
                return Blame(True, key.line, self._thaw.left[around[-1]] if around else "")
        return Blame(bool(pads), next((key.line for key in (*frozen, *pads)), None))

    def _events(self, sample: Sample) -> dict[Key, Event]:
        watch = Watch(self._thaw.plain)
        with contextlib.suppress(Exception):  # what came before a failure still tells
            self._subject(self._axes.inputs(sample.lengths), watch)
        return watch.events


def _outcome(events: dict[Key, Event], key: Key) -> object:
    return events[key].outcome if key in events else None
