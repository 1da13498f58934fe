"""Runs the passes until the graph stops changing."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx

from onnxpad._edit.editor import Editor
from onnxpad._files import protos
from onnxpad._files.convert import to_ir, to_proto
from onnxpad._files.load import Source
from onnxpad._forms.choice import Goal, choose
from onnxpad._meaning.op import CUSTOM_DOMAIN
from onnxpad._meaning.pad import Mode
from onnxpad._passes import opset as conversion
from onnxpad._passes.fuse import fuse
from onnxpad._passes.log import Log
from onnxpad._passes.merge import merge
from onnxpad._passes.remove_empty import remove_empty
from onnxpad._passes.rewrite import rewrite
from onnxpad._passes.shapes import has_stale_shapes, restore_shapes
from onnxpad._passes.specialise import specialise
from onnxpad._read.survey import Survey, around, survey
from onnxpad._report import Finding, OnnxPadError, brief

WRAP_OPSET = 19
_MOST_ROUNDS = 8


@dataclass(frozen=True)
class Transformed:
    """`skeleton` is the source's own object if nothing changed. `survey` describes it."""

    skeleton: onnx.ModelProto
    survey: Survey
    log: Log


def transform(source: Source, first: Survey, goal: Goal, opset: str | int) -> Transformed:
    """`first` is a survey of the source, and is used up."""
    start = protos.opset(source.skeleton)
    if isinstance(opset, int) and opset != start:
        return _at_opset(source, goal, opset)
    note = None
    if opset == "auto" and _gains_from_wrap(first, goal):
        try:
            result = _at_opset(source, goal, WRAP_OPSET)
        except conversion.ConversionError as error:
            remedy = f"The model keeps opset {start}, and wraps without Pad."
            note = Finding("opset-kept", "info", "", (), str(error), remedy)
        else:
            cause = f"The model wraps, and Pad has wrap only from opset {WRAP_OPSET}."
            remedy = f"Raised from opset {start}. --opset keep would write Slice/Concat instead."
            result.log.notes.append(Finding("opset-raised", "info", "", (), cause, remedy))
            return result
    result = _run_passes(source.skeleton, first, source, goal)
    if complaint := _new_complaint(result, source):
        raise OnnxPadError(f"The result fails onnx's check, so nothing was written: {complaint}")
    result.log.notes.extend(filter(None, [note]))
    return result


def _gains_from_wrap(found: Survey, goal: Goal) -> bool:
    if found.facts.opset >= WRAP_OPSET:
        return False
    standard = replace(goal, custom_op=False)
    wraps = [
        s for s in found.sites if s.pad.mode is Mode.WRAP and any(a.may_grow for a in s.pad.axes)
    ]
    for site in wraps if not goal.custom_op else ():
        form = choose(site.pad, WRAP_OPSET, around(site, found.facts), standard)
        if form and any(op.pad and op.pad.mode is Mode.WRAP for op in form.ops):
            return True
    return any(u.guess and u.guess.mode is Mode.WRAP for u in found.unreadable.values())


def _at_opset(source: Source, goal: Goal, opset: int) -> Transformed:
    skeleton = conversion.convert(source.skeleton, opset)
    try:
        found = survey(to_ir(skeleton), source.weights)
    except OnnxPadError as error:
        raise conversion.ConversionError(
            f"onnx's conversion to opset {opset} went wrong. {error}"
        ) from None
    result = _run_passes(skeleton, found, source, goal)
    if complaint := _new_complaint(result, source):
        raise conversion.ConversionError(f"The model is not valid at opset {opset}: {complaint}")
    if opset < WRAP_OPSET and any(_is_wrap(node) for node in protos.nodes(result.skeleton)):
        raise conversion.ConversionError(f"A wrap Pad of this model has no form at opset {opset}.")
    return result


def _is_wrap(node: onnx.NodeProto) -> bool:
    return node.op_type == "Pad" and not node.domain and any(a.s == b"wrap" for a in node.attribute)


def _run_passes(
    skeleton: onnx.ModelProto, found: Survey, source: Source, goal: Goal
) -> Transformed:
    model, log = found.facts.model, Log()
    found = _specialised(found, source)
    changed = False
    for site in found.sites:
        log.found(site)
    log.outcomes.update(dict.fromkeys(found.unreadable, "left"))
    for _ in range(_MOST_ROUNDS):
        editor = Editor(found.facts)
        sites = remove_empty(found.sites, editor, log)
        sites = merge(fuse(sites, editor, log), editor, goal, log)
        rewrite(sites, editor, goal, log)
        editor.finish()
        if not editor.changed:
            break
        changed, found = True, survey(model, source.weights)
    if changed or (has_stale_shapes(found.facts) and protos.why_invalid(skeleton)):
        restore_shapes(found.facts)
        skeleton = to_proto(model)
        _drop_unused_import(skeleton)
    return Transformed(skeleton, found, log)


def _specialised(found: Survey, source: Source) -> Survey:
    while found.facts.model.functions:
        editor = Editor(found.facts)
        specialise(editor)
        if not editor.changed:
            break
        found = survey(editor.model, source.weights)
    return found


def _drop_unused_import(model: onnx.ModelProto) -> None:
    if not any(node.domain == CUSTOM_DOMAIN for node in protos.nodes(model)):
        for owner in protos.importers(model):
            for entry in [entry for entry in owner.opset_import if entry.domain == CUSTOM_DOMAIN]:
                owner.opset_import.remove(entry)


def _new_complaint(result: Transformed, source: Source) -> str | None:
    """What onnx's full check says of the result, unless the original failed it too."""
    complaint = protos.why_invalid(result.skeleton)
    if complaint is None:
        return None
    original = (
        complaint if result.skeleton is source.skeleton else protos.why_invalid(source.skeleton)
    )
    converted = protos.opset(result.skeleton) != protos.opset(source.skeleton)
    if original is None or (converted and _kind(original) != _kind(complaint)):
        return brief(complaint)
    cause = f"The model failed onnx's full check before, and still does: {brief(complaint)}"
    remedy = "Nothing, if your runtime loads it: this is not caused by its padding."
    result.log.notes.append(Finding("fails-onnx-check", "warning", "", (), cause, remedy))
    return None


def _kind(complaint: str) -> str:
    return "".join(character for character in complaint[:120] if not character.isdigit())
