"""Writes each pad in the form chosen for the targets.

A Pad node that is already in that form is not touched. Padding written as other ops is replaced
only if a target objects to it less, or if fewer nodes around a Pad do the same as well.
"""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxpad._analysis.values import Facts, has_axes, is_pad
from onnxpad._edit.editor import Editor, pad_label
from onnxpad._forms.choice import CUSTOM_OP, PAD_NODE_FORMS, Form, Goal, choose, cost
from onnxpad._passes.amounts import Amounts
from onnxpad._passes.log import Log, Outcome, Reading
from onnxpad._read.extract import extract
from onnxpad._read.pads import Site
from onnxpad._read.survey import around, ops_of
from onnxpad._report import Finding


def form_for(site: Site, facts: Facts, goal: Goal) -> Form | None:
    """The form that the site should take, or None if it is better as it is."""
    ops = ops_of(site, facts)
    if site.least_length is None and (site.last.op_type != "Pad" or site.last.domain):
        goal = replace(goal, any_size=True)  # it is right at every length, and must stay so
    form = choose(site.pad, facts.opset, around(site, facts), goal)
    if form is None:
        return None
    now = cost(ops, goal)._replace(wrong_when_short=site.least_length is not None)
    then = form.cost(goal)
    if is_single_pad(site):
        return form if then <= now or site.last.domain else None
    harm_now, harm_then = (c._replace(wrong_when_short=0) for c in (now, then))
    if harm_then != harm_now:
        return form if harm_then < harm_now else None
    if goal.any_size and then < now and [o.type for o in form.ops] != [o.type for o in ops]:
        return form
    is_pad_node = form.name in (*PAD_NODE_FORMS, CUSTOM_OP)
    smaller = len(form.model.graph) < len(site.nodes) + (len(form.model.graph) == 1)
    return form if is_pad_node and smaller else None


def is_single_pad(site: Site) -> bool:
    return len(site.nodes) == 1 and is_pad(site.last)


def rewrite(sites: list[Site], editor: Editor, goal: Goal, log: Log) -> None:
    facts = editor.facts
    amounts = functools.cache(lambda: Amounts(editor))
    chosen = [(site, form_for(site, facts, goal)) for site in sites]
    if any(not site.pad.is_fixed for site in sites):
        amounts()  # it must see the graph before any pad is rewritten
    for site, form in chosen:
        if form is not None and not is_single_pad(site):
            model = extract(editor.current(site.source), site.output, facts)
            log.readings.setdefault(
                Reading(site.pad, model, site.least_length), pad_label(site.last)
            )
    for site, form in chosen:
        if form is None:
            continue
        inputs = {"x": site.source}
        needs = {value.name for value in form.model.graph.inputs}
        if "amounts" in needs:
            inputs["amounts"] = amounts().vector(site)
        if _is_written_as(site, form, inputs.get("amounts"), facts):
            continue
        if site.fill is not None and "fill" in needs:
            inputs["fill"] = _as_scalar(site.fill, site.last, editor)
        _record(site, form, goal, log)
        editor.replace(site.last, editor.splice(form.model.graph, inputs, before=site.last))


def _is_written_as(site: Site, form: Form, amounts: ir.Value | None, facts: Facts) -> bool:
    node, wanted = site.last, form.model.graph[0]
    if not is_single_pad(site) or len(form.model.graph) > 1 or not is_pad(wanted):
        return False
    if (
        node.domain != wanted.domain
        or node.inputs[-1] is None
        or has_axes(node) != has_axes(wanted)
    ):
        return False
    if wanted.attributes.get_string("mode") != site.pad.mode:
        return False
    if len(node.inputs) == 1 or len(wanted.inputs) == 1:
        return len(node.inputs) == len(wanted.inputs)
    _, pads, fill, axes = (*node.inputs, None, None)[:4]
    assert pads is not None
    if axes is not None and (facts[axes].dtype != ir.DataType.INT64 or not _is_stored(axes)):
        return False
    if fill is not None and site.fill is None and site.pad.mode == "constant":
        if not _is_stored(fill) or facts[fill].dims != ():
            return False
    if amounts is not None:
        return amounts is pads
    return (
        _is_stored(pads)
        and facts[pads].dtype == ir.DataType.INT64
        and len(facts[pads].dims or ()) == 1
    )


def _is_stored(value: ir.Value) -> bool:
    producer = value.producer()
    return producer is None or producer.op_type == "Constant"


def _as_scalar(fill: ir.Value, node: ir.Node, editor: Editor) -> ir.Value:
    if editor.facts[fill].dims in ((), None):
        return fill
    shape = editor.constant(np.zeros(0, np.int64), node)
    return editor.add("Reshape", [fill, shape], before=node, mark="/amounts/")


def _record(site: Site, form: Form, goal: Goal, log: Log) -> None:
    label = pad_label(site.last)
    outcome: Outcome = "decomposed"
    if form.name == CUSTOM_OP:
        outcome = "custom_op"
    elif form.name in PAD_NODE_FORMS:
        outcome = "simplified" if all(map(is_pad, site.nodes)) else "recognised"
    log.record(site, outcome, f"Rewritten as {form.name}.")
    log.forms.setdefault(form, label)
    targets = tuple(map(str, goal.targets))
    if least := form.least_length:
        cause = "These targets offer no way to write this pad for every length of its dynamic axis."
        remedy = f"Keep the axis at least {least} long: below that the result is silently wrong."
        log.notes.append(Finding("short-input", "warning", label, targets, cause, remedy, least))
    elif least := site.least_length:
        cause = f"Its Slices were a pad only on an axis at least {least} long, as in torch."
        remedy = "On a shorter axis it is now a pad too, where it gave a smaller tensor."
        log.notes.append(Finding("assumed-length", "info", label, targets, cause, remedy, least))
