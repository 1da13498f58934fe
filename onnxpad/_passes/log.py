"""What the passes did, kept for the report and for verification."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import onnx

from onnxpad._forms.choice import Form
from onnxpad._graph.edit import pad_label
from onnxpad._graph.sites import Site
from onnxpad._graph.symbols import Integer
from onnxpad._padding import Array, Pad
from onnxpad._report import Finding

Outcome = Literal[
    "kept", "simplified", "recognised", "decomposed", "custom_op", "merged", "fused", "removed", "left"
]


@dataclass(frozen=True)
class Reading:
    """The claim that `nodes`, given `constants`, compute `pad` of the input named `source`.

    A constant may hold symbols of `dims`, which are the source's.
    """

    label: str
    pad: Pad
    nodes: tuple[onnx.NodeProto, ...]
    opset: int
    source: str
    dims: tuple[Integer, ...]
    constants: dict[str, Array | None]
    least_length: int | None


@dataclass(frozen=True)
class Merge:
    """The claim that `merged` is `parts`, one after another."""

    label: str
    parts: tuple[Pad, ...]
    merged: Pad


@dataclass(frozen=True)
class Fusion:
    """The claim that `pad`, then the op with attributes `before`, is the op with `after`."""

    label: str
    pad: Pad
    op_type: str
    before: dict[str, Any]
    after: dict[str, Any]


@dataclass
class Log:
    """`outcomes` and `remedies` are by pad: its graph and the name of its output."""

    outcomes: dict[object, Outcome] = field(default_factory=dict)
    remedies: dict[str, str] = field(default_factory=dict)
    notes: list[Finding] = field(default_factory=list)
    forms: dict[Form, str] = field(default_factory=dict)
    readings: list[Reading] = field(default_factory=list)
    merges: list[Merge] = field(default_factory=list)
    fusions: list[Fusion] = field(default_factory=list)

    def found(self, site: Site) -> None:
        self.outcomes[site.last.graph, site.output.name] = "kept"

    def record(self, site: Site, outcome: Outcome, remedy: str) -> None:
        """Call before the edit. A pad that an earlier round made is not counted again."""
        key = (site.last.graph, site.output.name)
        if key in self.outcomes:
            self.outcomes[key] = outcome
        self.remedies[pad_label(site.last)] = remedy
