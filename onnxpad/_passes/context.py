"""What the passes are given: the user's goal, and a survey of the model."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnxpad._analysis.symbols import Ranges
from onnxpad._edit.patch import Patch
from onnxpad._meaning.pad import Mode
from onnxpad._passes.amounts import Amounts
from onnxpad._read.site import Site
from onnxpad._read.survey import Survey
from onnxpad._targets import Objection, Target


class Veto(NamedTuple):
    """Rules out a patch that made the whole model fail, as `objection` says.

    It holds for the node with this `number`, or with None, for every node.
    """

    number: int | None
    form: tuple[str, ...]
    objection: Objection


@dataclass(frozen=True)
class Goal:
    """What the user wants, and what has been learnt from running the whole model.

    Attributes:
        is_cautious: No target was named, so no change may do harm on any runtime.
        new_mode: The mode of the Pads that `edit` or `export` has just made. They must not be slow,
            and a cautious plan must give them a form that is right elsewhere too.
        assumes_no_length: A site that equals a pad only on a long axis stays, if it can.
        repair_only: A site that no target objects to stays just as it is.
        may_change: If given, the numbers of the only nodes that may be rewritten.
    """

    targets: tuple[Target, ...]
    any_size: bool = False
    custom_op: bool = False
    ranges: Ranges = field(default_factory=dict)
    is_cautious: bool = False
    new_mode: Mode | None = None
    assumes_no_length: bool = False
    repair_only: bool = False
    may_change: frozenset[int] | None = None
    vetoes: tuple[Veto, ...] = ()


class Context:
    def __init__(self, survey: Survey) -> None:
        self.facts, self.sites = survey.facts, survey.sites
        self.ending_in: dict[ir.Value, Site] = {site.output: site for site in survey.sites}

    @functools.cached_property
    def amounts(self) -> Amounts:
        return Amounts(self.facts)


def leave(site: Site) -> Patch:
    return Patch("left" if site.obstacle else "kept", "", site.ops)
