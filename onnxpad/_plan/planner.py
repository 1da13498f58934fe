"""Chooses a patch for each site: the first with no objection, or else the least harmful.

It is pure, given the answers of the trials. A trial is asked for only when its patch would win.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import onnx
import onnx_ir as ir

from onnxpad._analysis.values import Facts
from onnxpad._edit.names import origin
from onnxpad._edit.patch import Patch
from onnxpad._passes import fuse, merge, remove_empty, rewrite, windows
from onnxpad._passes.context import Context, Goal, leave
from onnxpad._plan.cost import Cost, cost
from onnxpad._read.describe import readers_of
from onnxpad._read.site import PadSite, Site, WindowSite
from onnxpad._read.survey import Survey
from onnxpad._report import Status
from onnxpad._targets import Objection, Target, objections_to


@dataclass(frozen=True)
class Seen:
    """How one trial ended: on a target, or with none, against the definition."""

    target: Target | None
    status: Status
    detail: str = ""
    objection: Objection | None = None


class Trials(Protocol):
    def run(self, site: Site, patch: Patch, facts: Facts) -> Sequence[Seen]:
        """Run the site, as the patch would leave it, on each target that is installed."""

    def prove(self, site: Site, patch: Patch, facts: Facts) -> Seen:
        """Hold the patched site against the unpatched one, both by the definition."""

    def agree(self, before: onnx.ModelProto, after: onnx.ModelProto) -> bool:
        """Whether two small models were seen to compute the same."""

    def expect(self, sites: int) -> None:
        """So many are about to be planned."""


@dataclass(frozen=True, eq=False)
class Choice:
    """The patch chosen for a site. `failed_trials` are those of the patches passed over."""

    site: Site
    patch: Patch
    objections: tuple[Objection, ...]
    cost: Cost
    seen: tuple[Seen, ...] | None = None
    failed_trials: tuple[Objection, ...] = ()

    @property
    def origin(self) -> ir.Node:
        return origin(self.site.last)


class Planner:
    def __init__(self, survey: Survey, goal: Goal, trials: Trials | None) -> None:
        self._context, self._goal, self._trials = Context(survey), goal, trials

    def aimed(self, goal: Goal, *, tried: bool) -> Planner:
        """For another goal, and by the table alone unless `tried`."""
        other = copy.copy(self)
        other._goal, other._trials = goal, self._trials if tried else None
        return other

    def plan(self) -> list[Choice]:
        """In graph order. A pad waits for the next plan if the operator behind it is to change."""
        choices: list[Choice] = []
        taken: set[ir.Node] = set()
        if self._trials:
            self._trials.expect(len(self._context.sites))
        for site in reversed(self._context.sites):
            is_pad = isinstance(site, PadSite)
            behind = readers_of(site.output, self._context.facts) if is_pad and taken else ()
            if site.last in taken or not taken.isdisjoint(behind):
                continue
            if taken.isdisjoint((choice := self.choose(site)).patch.replacements):
                choices.append(self._proved(choice))
                taken.update(choice.patch.absorbs)
                taken.update(
                    n for n in choice.patch.replacements if n is not site.last or not is_pad
                )
        return choices[::-1]

    def as_it_is(self, site: Site) -> Choice:
        return self._tried(self._looked_up(site, leave(site)))

    def choose(self, site: Site) -> Choice:
        found: list[Choice] = []
        for patch in self._proposals(site):
            choice = self._looked_up(site, patch)
            if not choice.cost.illegal or not patch.replacements:
                found.append(choice if any(choice.cost) else self._tried(choice))
                if not any(found[-1].cost):
                    break
        # The custom op stays only if the user asks for it, or if nothing else can be written.
        if not found or (
            not site.last.domain and all(c.patch.replacements and any(c.cost) for c in found)
        ):
            found.append(self._looked_up(site, leave(site)))
        while (best := min(found, key=lambda choice: choice.cost)).seen is None:
            found[found.index(best)] = self._tried(best)
        failed = (s.objection for c in found if c is not best for s in c.seen or () if s.objection)
        return replace(best, failed_trials=tuple(failed))

    def _proposals(self, site: Site) -> Iterator[Patch]:
        context, goal = self._context, self._goal
        if goal.repair_only or not isinstance(site, PadSite | WindowSite):
            yield leave(site)
        if isinstance(site, WindowSite):
            yield from windows.propose(site, context.facts)
        elif isinstance(site, PadSite):
            yield from remove_empty.propose(site)
            if not goal.repair_only:
                yield from fuse.propose(site, context.facts)
                yield from merge.propose(site, context, goal)
            yield from rewrite.propose(site, context, goal)

    def _looked_up(self, site: Site, patch: Patch) -> Choice:
        found = tuple(objections_to(patch.ops, self._goal.targets))
        return Choice(site, patch, found, cost(site, patch, found, self._goal))

    def _tried(self, choice: Choice) -> Choice:
        site, patch = choice.site, choice.patch
        seen = self._trials.run(site, patch, self._context.facts) if self._trials else ()
        failed = (each.objection for each in seen if each.target in self._goal.targets)
        found = (*choice.objections, *filter(None, failed))
        return Choice(site, patch, found, cost(site, patch, found, self._goal), tuple(seen))

    def _proved(self, choice: Choice) -> Choice:
        if self._trials is None or not choice.patch.replacements:
            return choice
        proof = self._trials.prove(choice.site, choice.patch, self._context.facts)
        return replace(choice, seen=(*(choice.seen or ()), proof))
