"""Holds the padding that a survey found against the table, and words what comes of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnxpad._edit.editor import pad_label
from onnxpad._forms.choice import Goal, objections_to
from onnxpad._meaning.op import CUSTOM_PAD, Op
from onnxpad._passes.rewrite import form_for
from onnxpad._read.describe import describe
from onnxpad._read.pads import Site
from onnxpad._read.survey import Survey, ops_of
from onnxpad._report import Finding, TargetSummary
from onnxpad._targets import RUNTIMES, Objection, Target
from onnxpad._targets.conditions import least_length
from onnxpad._targets.limit import Measured, Read

NO_REMEDY = "No form of this pad avoids this on the chosen targets."


def every_target(requested: Sequence[Target]) -> tuple[Target, ...]:
    names = {target.name for target in requested}
    return (*requested, *(Target(name) for name in RUNTIMES if name not in names))


def findings(survey: Survey, targets: Sequence[Target], *, advise: bool) -> list[Finding]:
    """With `advise`, each remedy says whether `fix` would help; without, `fix` has been tried."""
    facts, found = survey.facts, []
    for site in survey.sites:
        for finding, objections in _group(pad_label(site.last), ops_of(site, facts), targets):
            helps = advise and _fix_helps(site, survey, objections)
            found.append(_with_remedy(finding, objections, fix_helps=helps))
    for node, unreadable in survey.unreadable.items():
        label, why = pad_label(node), f"This Pad cannot be rewritten: {unreadable.reason}."
        remedy = "Give the model's inputs a rank and type, and make the Pad's axes constant."
        found.append(Finding("left-alone", "warning", label, tuple(map(str, targets)), why, remedy))
        groups = _group(label, [describe(node, facts)], targets)
        found += (replace(finding, remedy=why) for finding, _ in groups)
    for nodes in survey.others:
        ops = [describe(node, facts) for node in nodes]
        remedy = "Fix the original model for this target." if advise else NO_REMEDY
        found += (replace(f, remedy=remedy) for f, _ in _group(pad_label(nodes[0]), ops, targets))
    return found


def summaries(
    found: Sequence[Finding], targets: Sequence[Target], requested: Sequence[Target]
) -> tuple[TargetSummary, ...]:
    def count(target: Target, severity: str) -> int:
        return sum(f.severity == severity and str(target) in f.targets for f in found)

    return tuple(
        TargetSummary(
            str(t), t in requested, t.runtime.evidence, count(t, "error"), count(t, "warning")
        )
        for t in targets
    )


def _group(
    label: str, ops: Sequence[Op], targets: Sequence[Target]
) -> Iterator[tuple[Finding, list[Objection]]]:
    """One finding for each cause, with all the targets that it affects."""
    by_cause = defaultdict(list)
    for objection in objections_to(ops, targets):
        by_cause[objection.limit.cause, objection.only_refuses_some].append(objection)
    for (cause, only_some), objections in by_cause.items():
        first = objections[0]
        evidence = {Measured: "measured", Read: "source"}.get(type(first.limit.evidence))
        finding = Finding(
            code="short-input" if only_some else first.limit.code,
            severity="error" if first.is_error else "warning",
            node=label,
            targets=tuple(dict.fromkeys(str(objection.target) for objection in objections)),
            cause=cause,
            remedy="",
            least_length=least_length(first.op) if only_some else None,
            evidence=evidence,  # type: ignore[arg-type]
        )
        yield finding, objections


def _fix_helps(site: Site, survey: Survey, objections: Sequence[Objection]) -> bool:
    if not site.pad.axes:
        return True
    first = objections[0]
    form = form_for(site, survey.facts, Goal((first.target,), any_size=first.only_refuses_some))
    left = objections_to(form.ops, [first.target]) if form else [first]
    return all(other.limit.code != first.limit.code for other in left)


def _with_remedy(finding: Finding, objections: Sequence[Objection], *, fix_helps: bool) -> Finding:
    flags = " ".join(f"-t {target}" for target in finding.targets)
    remedy = f"Run: onnxpad fix MODEL {flags}" if fix_helps else NO_REMEDY
    if objections[0].only_refuses_some:
        least = finding.least_length
        keep = (
            f"Keep the axis at least {least} long" if least else "Keep the amounts within the axis"
        )
        remedy = f"{keep}, or run fix with --any-size."
    elif objections[0].op.type == CUSTOM_PAD:
        remedy = f"Run fix without --custom-op: onnxpad fix MODEL {flags}"
    return replace(finding, remedy=remedy)
