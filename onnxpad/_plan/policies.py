"""Filters over the patches for a site. A `Goal` lists those that the planner applies."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from onnxpad._edit.patch import Patch
from onnxpad._passes.context import Decision, Policy, leave
from onnxpad._read.site import PadSite
from onnxpad._targets import Objection


def repair_only(decision: Decision, patches: Iterable[Patch]) -> Iterator[Patch]:
    """Leave a site that no target objects to, and touch no neighbour of any other."""
    yield leave(decision.site)
    yield from (patch for patch in patches if patch.action not in ("fused", "merged"))


def assume_no_length(decision: Decision, patches: Iterable[Patch]) -> Iterable[Patch]:
    """Leave a site that equals a pad only on a long axis, unless it is at fault."""
    site = decision.site
    is_right = not any(objection.is_error for objection in decision.objections)
    return () if isinstance(site, PadSite) and site.min_length and is_right else patches


def change_only(numbers: Collection[int]) -> Policy:
    """Rewrite only the nodes with these numbers, and those that the opset does not have."""
    return lambda decision, patches: (
        patches if decision.number in numbers or decision.is_illegal else ()
    )


def veto(form: tuple[str, ...], number: int | None, objection: Objection) -> Policy:
    """Rule out a form that made the whole model fail: at one node, or with None at all."""

    def without(decision: Decision, patches: Iterable[Patch]) -> Iterator[Patch]:
        for patch in patches:
            if patch.form == form and number in (None, decision.number):
                decision.reasons.append(objection)
            else:
                yield patch

    return without
