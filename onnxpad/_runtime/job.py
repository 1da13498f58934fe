"""What is sent to a runtime's process, and what comes back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

from onnxpad._meaning.pad import Array
from onnxpad._runtime.profile import Step


@dataclass(frozen=True)
class Job:
    """`model` is a path or a serialised model. `library` is a custom-op library to load.

    With `placement` the model is profiled, `repeats` times. It may then be opened `as_users_do`,
    by `onnxpad.session`, and the graph that was run may be saved at the path `placed_graph`.
    """

    model: str | bytes
    feeds: dict[str, Array]
    optimise: bool = True
    placement: bool = False
    cpu_fallback: bool = True
    library: str | None = None
    repeats: int = 1
    as_users_do: bool = False
    placed_graph: str | None = None


@dataclass(frozen=True)
class Answer:
    """Either outputs, or the reason that there are none. `on_cpu` lists op types, if asked for."""

    outputs: list[Any] = field(default_factory=list)
    failure: str | None = None
    crashed: bool = False
    on_cpu: tuple[str, ...] = ()
    runs: list[list[Step]] = field(default_factory=list)


class Backend(Protocol):
    version: str

    def run(self, job: Job) -> Answer: ...
