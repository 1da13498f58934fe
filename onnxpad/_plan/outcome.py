"""Derives the report of a `fix` from its plan."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxpad._edit.names import origin
from onnxpad._edit.patch import Action
from onnxpad._meaning.op import Op
from onnxpad._meaning.pad import Mode
from onnxpad._meaning.window import OPERATORS
from onnxpad._passes import fuse
from onnxpad._passes.context import Goal
from onnxpad._passes.rewrite import takes_empty
from onnxpad._plan import lengths
from onnxpad._plan.findings import grouped, other_targets, remaining
from onnxpad._plan.planner import Choice
from onnxpad._plan.rounds import WRAP_OPSET, Plan, would_wrap
from onnxpad._read.site import PadSite, Site
from onnxpad._report import Finding, Severity
from onnxpad._targets import Objection, Target, objections_to
from onnxpad._targets.conditions import OVERSIZE_REFLECT, min_safe_length
from onnxpad._targets.limit import Applies


def findings(plan: Plan, goal: Goal) -> list[Finding]:
    left = [f for c in plan.last for f in remaining(c.site, c.objections, goal.targets)]
    ops: dict[ir.Node, list[Op]] = defaultdict(list)
    for choice in plan.last:
        ops[choice.origin] += choice.site.ops
    notes = [
        note for choice in plan.made for note in _on_a_rewrite(choice, ops[choice.origin], goal)
    ]
    notes += (note for choice in plan.last for note in _on_what_stays(choice.site, plan, goal))
    found = (*left, *_harm_elsewhere(plan, goal), *notes, *plan.notes, *_repaired(plan, goal))
    return list(dict.fromkeys(found))


def elsewhere(plan: Plan, goal: Goal) -> list[Finding]:
    """What the table holds against the result on the targets that were not asked for."""
    others = other_targets(goal.targets)
    sites = (choice.site for choice in plan.last)
    return [f for site in sites for f, _ in grouped(site, objections_to(site.ops, others))]


def tally(sites: Sequence[Site], made: Sequence[Choice] | None, *, windows: bool) -> dict[str, int]:
    """How many pads, or windows, were found and, if there was a fix, what came of them."""
    actions: dict[ir.Node, Action] = {
        site.last: "left" if site.obstacle else "kept"
        for site in sites
        if (site.last.op_type in OPERATORS) is windows and (site.obstacle or type(site) is not Site)
    }
    for choice in made or ():
        if (choice.site.last.op_type in OPERATORS) is windows and choice.origin in actions:
            actions[choice.origin] = choice.patch.action
        absorbed = (origin(node) for node in choice.patch.absorbs)
        actions |= {node: "merged" for node in absorbed if node in actions and not windows}
    counts = {} if made is None else dict(sorted(Counter(actions.values()).items()))
    return {"found": len(actions), **counts}  # type: ignore[dict-item]


def _repaired(plan: Plan, goal: Goal) -> Iterator[Finding]:
    """The objections to the sites as they were, and the failed trials, that no longer stand."""
    how: dict[ir.Node, str] = {}
    for choice in plan.made:
        how |= {origin(node): "Merged into the Pad after it." for node in choice.patch.absorbs}
        is_first = choice.origin not in how or choice.origin.op_type not in OPERATORS
        how[choice.origin] = choice.patch.why if is_first else how[choice.origin]
    still = {(c.origin, objection.limit.cause) for c in plan.last for objection in c.objections}
    raised: list[tuple[Site, Sequence[Objection]]] = [
        *((site, objections_to(site.ops, goal.targets)) for site in plan.first),
        *((choice.site, choice.failed_trials) for choice in (*plan.made, *plan.last)),
    ]
    for site, objections in raised:
        for finding, _ in grouped(site, objections):
            if (origin(site.last), finding.cause) not in still:
                remedy = how.get(origin(site.last), "The result avoids it.")
                yield replace(finding, severity="info", remedy=remedy)


def _harm_elsewhere(plan: Plan, goal: Goal) -> Iterator[Finding]:
    """For each runtime that was not asked for, and on which only the input is right."""

    def errors(site: Site, target: Target) -> list[Objection]:
        return [objection for objection in objections_to(site.ops, [target]) if objection.is_error]

    harmed: dict[Site, list[Objection]] = defaultdict(list)
    for target in other_targets(goal.targets) if plan.made else ():
        now = {choice.site: errors(choice.site, target) for choice in plan.last}
        is_real = target.runtime.evidence != "definition"
        if is_real and any(now.values()) and not any(errors(s, target) for s in plan.first):
            for site, objections in now.items():
                harmed[site] += objections
    for site, objections in harmed.items():
        for finding, _ in grouped(site, objections):
            flags = " ".join(f"-t {target}" for target in finding.targets)
            remedy = f"The original was right there. If you ship to it, add {flags}"
            yield replace(finding, code="breaks-other-target", severity="warning", remedy=remedy)


def _on_a_rewrite(choice: Choice, ops: Sequence[Op], goal: Goal) -> Iterator[Finding]:
    """Where the patch and the site part ways. `ops` are those that stand for it in the end."""
    site, patch = choice.site, choice.patch

    def note(code: str, severity: Severity, length: int, cause: str, remedy: str) -> Finding:
        minimum = lengths.for_axis(site, length)
        cause, remedy = (text.format(minimum=minimum) for text in (cause, remedy))
        targets = tuple(map(str, goal.targets))
        return Finding(
            code, severity, site.label, targets, cause, remedy, minimum.length, None, minimum.dims
        )

    if patch.min_length:
        cause = "These targets offer no way to write this pad for every length of its dynamic axis."
        remedy = "Keep {least}: below that the result is silently wrong."
        yield note("short-input", "warning", patch.min_length, cause, remedy)
    elif not isinstance(site, PadSite):
        return
    elif site.min_length or _assumes_an_element(site):
        cause = "Its nodes were a pad only with {least}, as in torch."
        remedy = "Below that it is now a pad too, or raises, where it gave a smaller tensor."
        yield note("assumed-length", "info", site.min_length or 1, cause, remedy)
    elif site.is_one_pad and _may_raise(site.ops) and not _may_raise(ops):
        if length := min_safe_length(site.ops[0]):
            cause = (
                "The original raised unless you kept {least}. The result reflects again and again."
            )
            remedy = (
                "Check that this is what the model's source does on short inputs: some code pads "
                f"with zeros there. It takes {len(ops)} nodes for one, and is slower: --dim states "
                "a range in which the Pad can stay."
            )
            yield note("answers-where-it-raised", "warning", length, cause, remedy)


def _assumes_an_element(site: PadSite) -> bool:
    may_be_empty = any(axis.size is None and not axis.min_length for axis in site.pad.axes)
    return may_be_empty and site.pad.mode is not Mode.CONSTANT and not site.is_one_pad


def _may_raise(ops: Sequence[Op]) -> bool:
    return any(OVERSIZE_REFLECT(op) is Applies.MAYBE for op in ops)


def _on_what_stays(site: Site, plan: Plan, goal: Goal) -> Iterator[Finding]:
    if not isinstance(site, PadSite) or origin(site.last).op_type in OPERATORS:
        return
    if cause := fuse.refusal(site, plan.survey.facts):
        yield Finding("not-fused", "info", site.label, (), cause, "Nothing is wrong.")
    if site.pad.mode is Mode.WRAP and takes_empty(site) and not site.is_one_pad:
        if would_wrap(replace(site, sizes=None), goal, WRAP_OPSET):
            cause = "It is not made a Pad, which would refuse an empty batch that these nodes take."
            remedy = "If no input is ever empty, say so with --dim NAME=1.."
            yield Finding("kept-for-empty-input", "info", site.label, (), cause, remedy)
