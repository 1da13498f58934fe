"""What the passes did, kept for the report and for verification."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from onnxpad._edit.editor import pad_label
from onnxpad._forms.choice import Form
from onnxpad._meaning.pad import Pad
from onnxpad._read.pads import Site
from onnxpad._report import Finding

Outcome = Literal[
    "kept",
    "simplified",
    "recognised",
    "decomposed",
    "custom_op",
    "merged",
    "fused",
    "removed",
    "left",
]


@dataclass(frozen=True)
class Reading:
    """The claim that some nodes compute `pad`. `model` holds them, if they can run apart."""

    pad: Pad
    model: bytes | None
    least_length: int | None


@dataclass(frozen=True)
class Fusion:
    """The claim that `pad`, then the op with attributes `before`, is the op with `after`."""

    label: str
    pad: Pad
    op_type: str
    kernel: tuple[int | None, ...]
    zero_point: float
    before: dict[str, Any]
    after: dict[str, Any]


@dataclass
class Log:
    """`outcomes` is by a pad's graph and the name of its output. The other strings are labels."""

    outcomes: dict[object, Outcome] = field(default_factory=dict)
    remedies: dict[str, str] = field(default_factory=dict)
    notes: list[Finding] = field(default_factory=list)
    forms: dict[Form, str] = field(default_factory=dict)
    unfused: dict[str, Finding] = field(default_factory=dict)
    readings: dict[Reading, str] = field(default_factory=dict)
    fusions: list[Fusion] = field(default_factory=list)

    def found(self, site: Site) -> None:
        self.outcomes[site.last.graph, site.output.name] = "kept"

    def record(self, site: Site, outcome: Outcome, remedy: str) -> None:
        """Call before the edit. A pad that an earlier round made is not counted again."""
        key = (site.last.graph, site.output.name)
        if key in self.outcomes:
            self.outcomes[key] = outcome
        self.remedies[pad_label(site.last)] = remedy
