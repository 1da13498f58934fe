"""Words what the objections to a site come to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from onnxpad._meaning.op import CUSTOM_PAD
from onnxpad._passes.context import Goal
from onnxpad._plan import lengths
from onnxpad._plan.planner import Choice, Planner, Trials
from onnxpad._read.site import Site
from onnxpad._read.survey import Survey
from onnxpad._report import Finding, TargetSummary
from onnxpad._targets import RUNTIMES, Objection, Target
from onnxpad._targets.limit import Measured, Read

_NO_REMEDY = "No form of this padding avoids this on the chosen targets."


def other_targets(requested: Sequence[Target]) -> tuple[Target, ...]:
    names = {target.name for target in requested}
    return tuple(Target(runtime) for name, runtime in RUNTIMES.items() if name not in names)


def advised(
    survey: Survey, goal: Goal, trials: Trials | None = None
) -> tuple[list[Finding], list[Choice]]:
    """What is wrong with each site as it is, and whether the plan for that target would mend it."""
    planner, found = Planner(survey, goal, trials), list[Finding]()
    if trials:
        trials.expect(len(survey.sites))
    choices = [planner.as_it_is(site) for site in survey.sites]
    for choice in choices:
        found += _obstacle(choice.site, goal.targets)
        for finding, objections in grouped(choice.site, choice.objections):
            first = objections[0]
            aim = replace(goal, targets=(first.target,), any_size=first.only_refuses_some)
            was_seen = any(seen.objection is first for seen in choice.seen or ())
            left = planner.aimed(aim, tried=was_seen).choose(choice.site).objections
            helps = all(other.limit.code != first.limit.code for other in left)
            found.append(_with_remedy(finding, choice.site, first, fix_helps=helps))
    return found, choices


def remaining(
    site: Site, objections: Iterable[Objection], targets: Sequence[Target]
) -> list[Finding]:
    """For a site that `fix` has done its best with."""
    found = grouped(site, objections)
    worded = (_with_remedy(finding, site, alike[0], fix_helps=False) for finding, alike in found)
    return [*_obstacle(site, targets), *worded]


def grouped(site: Site, found: Iterable[Objection]) -> Iterator[tuple[Finding, list[Objection]]]:
    """One finding for each cause, with all the targets that it affects, and no remedy yet."""
    by_cause = defaultdict(list)
    for objection in found:
        by_cause[objection.limit.cause, objection.only_refuses_some].append(objection)
    for (cause, only_some), objections in by_cause.items():
        first = objections[0]
        evidence = {Measured: "measured", Read: "source"}.get(type(first.limit.evidence))
        finding = Finding(
            code="short-input" if only_some else first.limit.code,
            severity="error" if first.is_error else "warning",
            node=site.label,
            targets=tuple(dict.fromkeys(str(objection.target) for objection in objections)),
            cause=cause,
            remedy="",
            evidence=evidence,  # type: ignore[arg-type]
        )
        yield finding, objections


def summaries(
    found: Sequence[Finding],
    targets: Sequence[Target],
    requested: Sequence[Target],
    last: Sequence[Choice],
) -> tuple[TargetSummary, ...]:
    def count(target: Target, severity: str) -> int:
        return sum(f.severity == severity and str(target) in f.targets for f in found)

    each = [{seen.target for seen in c.seen or () if seen.status != "not compared"} for c in last]
    ran = set.intersection(*each) if each else set()
    return tuple(
        TargetSummary(
            str(t),
            t in requested,
            t.runtime.evidence,
            count(t, "error"),
            count(t, "warning"),
            t in ran,
        )
        for t in targets
    )


def _obstacle(site: Site, targets: Sequence[Target]) -> Iterator[Finding]:
    if site.obstacle:
        cause = f"This {site.last.op_type} cannot be rewritten: {site.obstacle}."
        remedy = "Give the model's inputs a rank and type, and make the Pad's axes constant."
        remedy = remedy if site.is_one_pad else "Its padding is not checked. Test it on the target."
        yield Finding("left-alone", "warning", site.label, tuple(map(str, targets)), cause, remedy)


def _with_remedy(finding: Finding, site: Site, objection: Objection, *, fix_helps: bool) -> Finding:
    flags = " ".join('--runner "COMMAND"' if t == "runner" else f"-t {t}" for t in finding.targets)
    remedy, minimum = _NO_REMEDY, lengths.to_avoid(site, objection)
    if objection.only_refuses_some:
        remedy = f"Keep {minimum or 'the amounts within the axis'}, or run fix with --any-size."
    elif objection.op.type == CUSTOM_PAD:
        remedy = f"Run fix without --custom-op: onnxpad fix MODEL {flags}"
    elif fix_helps:
        remedy = f"Run: onnxpad fix MODEL {flags}"
    if minimum and minimum.dims:
        ranges = " ".join(f"--dim {name}={minimum.length}.." for name in minimum.dims)
        remedy += f"\nIf you keep {minimum}, it cannot happen: say so with {ranges}"
    length, dims = minimum or (None, ())
    return replace(finding, remedy=remedy.replace("\n", " "), least_length=length, dims=dims)
