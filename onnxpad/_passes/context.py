"""What the passes are given: the user's goal, and a survey of the model."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxpad._analysis.symbols import Ranges
from onnxpad._edit.patch import Patch
from onnxpad._passes.amounts import Amounts
from onnxpad._read.site import Site
from onnxpad._read.survey import Survey
from onnxpad._targets import Target


@dataclass(frozen=True)
class Goal:
    """With `repair_only`, a site that no target objects to stays just as it is."""

    targets: tuple[Target, ...]
    any_size: bool = False
    custom_op: bool = False
    ranges: Ranges = field(default_factory=dict)
    repair_only: bool = False


class Context:
    def __init__(self, survey: Survey) -> None:
        self.facts, self.sites = survey.facts, survey.sites
        self.ending_in: dict[ir.Value, Site] = {site.output: site for site in survey.sites}

    @functools.cached_property
    def amounts(self) -> Amounts:
        return Amounts(self.facts)


def leave(site: Site) -> Patch:
    return Patch("left" if site.obstacle else "kept", "", site.ops)
