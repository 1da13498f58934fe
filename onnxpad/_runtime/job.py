"""What is sent to a runtime, and what comes back."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, Protocol

from onnxpad._report import OnnxPadError, printable
from onnxpad._runtime.profile import Step

NO_USAGE_REPORTS = {"ORT_DISABLE_TELEMETRY": "1"}
"""Added to the environment of every process that we start."""


@dataclass(frozen=True)
class Job:
    """`model` is a path or a serialised model. `library` is a custom-op library to load.

    With `placement` the model is profiled, `repeats` times. It may then be opened by `opener`, a
    "module:function", and the graph that was run may be saved at the path `placed_graph`. With
    `optimised`, nothing is run: the model is saved at that path as onnxruntime would run it.
    """

    model: str | bytes
    feeds: dict[str, Any]
    outputs: tuple[str, ...] = ("y",)
    optimise: bool = True
    placement: bool = False
    cpu_fallback: bool = True
    library: str | None = None
    repeats: int = 1
    opener: str | None = None
    placed_graph: str | None = None
    optimised: str | None = None


@dataclass(frozen=True)
class Answer:
    """Either outputs, or the reason that there are none. `on_cpu` lists op types, if known."""

    outputs: list[Any] = field(default_factory=list)
    failure: str | None = None
    crashed: bool = False
    on_cpu: tuple[str, ...] = ()
    runs: list[list[Step]] = field(default_factory=list)
    notes: tuple[str, ...] = ()


class Machine(Protocol):
    """Something that runs models: a child process of ours, or the user's runner."""

    target: str

    @property
    def version(self) -> str: ...

    def run(self, job: Job) -> Answer: ...

    def close(self) -> None: ...


def most_seconds() -> int:
    """How long one run may take."""
    given = os.environ.get("ONNXPAD_TIMEOUT", "").strip() or "300"
    if not given.isdecimal() or not int(given):
        raise OnnxPadError(f"ONNXPAD_TIMEOUT takes whole seconds, not '{printable(given)}'.")
    return int(given)
