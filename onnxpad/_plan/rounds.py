"""Plans and edits in turn, until a plan leaves every site as it is.

So the last plan has seen each site just as it will be saved, with its final neighbours.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

from onnxpad._analysis.values import is_pad
from onnxpad._edit.editor import distinct_names, edit
from onnxpad._edit.patch import Change, Declaration
from onnxpad._files import protos
from onnxpad._files.convert import to_ir, to_proto
from onnxpad._files.load import Source
from onnxpad._forms.catalogue import build
from onnxpad._meaning.op import CUSTOM_DOMAIN
from onnxpad._meaning.pad import Mode
from onnxpad._passes import opset as conversion
from onnxpad._passes import rewrite, shapes, specialise
from onnxpad._passes.context import Goal
from onnxpad._plan.planner import Choice, Planner, Trials
from onnxpad._read.site import PadSite, Site
from onnxpad._read.survey import Survey, survey
from onnxpad._read.windows import is_window
from onnxpad._report import Finding, OnnxPadError, brief
from onnxpad._targets import objections_to

WRAP_OPSET = 19
_MOST_ROUNDS = 8


@dataclass(frozen=True)
class Plan:
    """All that `fix` decided. `skeleton` is the source's own object if nothing changed.

    `first` are the sites as they were found, `made` the choices that changed one, in order, and
    `last` a choice to leave it for each site of `survey`, which describes the result.
    """

    skeleton: onnx.ModelProto
    survey: Survey
    first: Sequence[Site]
    made: Sequence[Choice]
    last: Sequence[Choice]
    notes: tuple[Finding, ...] = ()

    @property
    def tried(self) -> Sequence[Choice]:
        """Those whose trials speak for the result. A repair may leave no border at all."""
        return self.last or self.made

    @property
    def cost(self) -> tuple[int, ...]:
        return tuple(map(sum, zip(*(choice.cost for choice in self.last), strict=True)))


def read(source: Source, goal: Goal, opset: int | None = None) -> Survey:
    """A survey of a copy in which each function has only one kind of caller."""
    model = to_ir(source.skeleton)
    start = protos.opset(source.skeleton)

    def matters(node: ir.Node) -> bool:
        is_border = is_pad(node) or is_window(node) or node.op_type == "CenterCropPad"
        return is_border or bool(opset and conversion.steps_of(node, start, opset))

    while True:
        found = survey(model, source.weights, goal.ranges)
        if not edit(model, specialise.propose(found.facts, matters)):
            return found


def make(source: Source, goal: Goal, opset: str | int, trials: Trials | None = None) -> Plan:
    start = protos.opset(source.skeleton)
    if isinstance(opset, int) and opset != start:
        return _at_opset(source, goal, opset, trials)
    found = read(source, goal)
    if opset != "auto" or start >= WRAP_OPSET or not _may_gain_from_wrap(found, goal):
        return _checked(_rounds(source, found, goal, trials), source)
    try:
        raised = _at_opset(source, goal, WRAP_OPSET, trials)
    except conversion.ConversionError as error:
        remedy = f"The model keeps opset {start}, and wraps without Pad."
        note = Finding("opset-kept", "info", "", (), str(error), remedy)
        return _noted(_checked(_rounds(source, found, goal, trials), source), note)
    if any(raised.cost) or not _wraps(raised.skeleton):
        kept = _checked(_rounds(source, found, goal, trials), source)
        if kept.cost <= raised.cost or not _wraps(raised.skeleton):
            return kept
    cause = f"The model wraps, and Pad has wrap only from opset {WRAP_OPSET}."
    remedy = f"Raised from opset {start}. --opset keep would write Slice/Concat instead."
    return _noted(raised, Finding("opset-raised", "info", "", (), cause, remedy))


def _may_gain_from_wrap(found: Survey, goal: Goal) -> bool:
    """Whether the table would have some site be a wrap Pad, were the opset high enough."""
    for site in found.sites:
        if site.obstacle and any(op.pad and op.pad.mode is Mode.WRAP for op in site.ops):
            return True
        if isinstance(site, PadSite) and site.pad.mode is Mode.WRAP and not goal.custom_op:
            if would_wrap(site, goal, WRAP_OPSET):
                return True
    return False


def would_wrap(site: PadSite, goal: Goal, opset: int) -> bool:
    """Whether the table has no objection to a wrap Pad for this site."""
    form = build("Pad and Slice", site.pad, opset, rewrite.around(site))
    wraps = form is not None and any(op.pad and op.pad.mode is Mode.WRAP for op in form.ops)
    return form is not None and wraps and not objections_to(form.ops, goal.targets)


def _at_opset(source: Source, goal: Goal, opset: int, trials: Trials | None) -> Plan:
    found = read(source, goal, opset)
    changes = list(conversion.propose(found.facts, opset, trials.agree if trials else None))
    plan = _rounds(source, found, goal, trials, changes)
    if opset < WRAP_OPSET and _wraps(plan.skeleton):
        raise conversion.ConversionError(f"A wrap Pad of this model has no form at opset {opset}.")
    return _checked(plan, source)


def _wraps(model: onnx.ModelProto) -> bool:
    pads = (node for node in protos.nodes(model) if node.op_type == "Pad" and not node.domain)
    return any(attribute.s == b"wrap" for node in pads for attribute in node.attribute)


def _rounds(
    source: Source, found: Survey, goal: Goal, trials: Trials | None, opening: Sequence[Change] = ()
) -> Plan:
    model, first, made = found.facts.model, found.sites, list[Choice]()
    if changed := edit(model, [*distinct_names(model), *opening]):
        found = survey(model, source.weights, goal.ranges)
    for _ in range(_MOST_ROUNDS):
        last = Planner(found, goal, trials).plan()
        if not edit(model, (choice.patch for choice in last)):
            break
        made += (choice for choice in last if choice.patch.replacements)
        changed, found = True, survey(model, source.weights, goal.ranges)
    else:
        last = list(map(Planner(found, goal, trials).as_it_is, found.sites))
    skeleton = source.skeleton
    if changed or (shapes.has_stale_shapes(found.facts) and protos.why_invalid(skeleton)):
        skeleton = _with_shapes(found)
    return Plan(skeleton, found, first, made, last)


def _with_shapes(found: Survey) -> onnx.ModelProto:
    """With the sizes that we know, unless onnx's inference, which can be wrong, disputes them."""
    model, known = found.facts.model, list(shapes.propose(found.facts))
    as_before = [Declaration(each.value, each.dtype, each.value.shape) for each in known]
    attempts: list[Callable[[], Sequence[Change]]] = [
        lambda: known,
        lambda: as_before,
        lambda: list(shapes.propose(found.facts, forget=True)),
    ]
    made = []
    for attempt in attempts:
        edit(model, attempt())
        made.append(_without_unused_import(to_proto(model)))
        if "nference" not in (protos.why_invalid(made[-1]) or ""):
            return made[-1]
    return made[0]


def _without_unused_import(model: onnx.ModelProto) -> onnx.ModelProto:
    if not any(node.domain == CUSTOM_DOMAIN for node in protos.nodes(model)):
        for owner in protos.importers(model):
            for entry in [entry for entry in owner.opset_import if entry.domain == CUSTOM_DOMAIN]:
                owner.opset_import.remove(entry)
    return model


def _checked(plan: Plan, source: Source) -> Plan:
    """Raises if the result fails onnx's full check, unless the original failed it too."""
    complaint = protos.why_invalid(plan.skeleton)
    if complaint is None:
        return plan
    original = (
        complaint if plan.skeleton is source.skeleton else protos.why_invalid(source.skeleton)
    )
    opset = protos.opset(plan.skeleton)
    if opset != protos.opset(source.skeleton) and _kind(original or "") != _kind(complaint):
        raise conversion.ConversionError(
            f"The model is not valid at opset {opset}: {brief(complaint)}"
        )
    if original is None:
        raise OnnxPadError(
            f"The result fails onnx's check, so nothing was written: {brief(complaint)}"
        )
    cause = f"The model failed onnx's full check before, and still does: {brief(complaint)}"
    remedy = "Nothing, if your runtime loads it: this is not caused by its padding."
    return _noted(plan, Finding("fails-onnx-check", "warning", "", (), cause, remedy))


def _noted(plan: Plan, note: Finding) -> Plan:
    return replace(plan, notes=(*plan.notes, note))


def _kind(complaint: str) -> str:
    return "".join(character for character in complaint[:120] if not character.isdigit())
