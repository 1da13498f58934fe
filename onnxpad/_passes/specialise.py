"""Gives a function a copy for each different pad that its callers make of it.

A function is generic: its Pad may move int16 on one call and floats on the next, or take its mode
from an attribute. No one form is then right for every call. Calls that differ only in sizes, or in
amounts passed as inputs, still share a body, where those count as known at run time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import onnx_ir as ir

from onnxpad._analysis.calls import attribute_key
from onnxpad._analysis.values import Facts, is_pad
from onnxpad._edit.editor import Editor
from onnxpad._files.convert import walk

MOST_FUNCTIONS = 10_000


def specialise(editor: Editor) -> None:
    facts = editor.facts
    known: dict[ir.Function, bool] = {}
    for function, calls in list(facts.callers.items()):
        if not _holds_a_pad(function, facts, known):
            continue
        kinds = defaultdict(list)
        for call in calls:
            kinds[_kind(call, facts)].append(call)
        if len(kinds) > 1 and len(facts.model.functions) + len(kinds) <= MOST_FUNCTIONS:
            for others in list(kinds.values())[1:]:
                editor.call_a_copy(function, others)
            return  # the copies make calls of their own, which the facts do not list


def _kind(call: ir.Node, facts: Facts) -> Hashable:
    arguments, attributes = facts.call(call)
    types = [(fact.dtype, None if fact.dims is None else len(fact.dims)) for fact in arguments]
    return tuple(types), frozenset(map(attribute_key, attributes.values()))


def _holds_a_pad(function: ir.Function, facts: Facts, known: dict[ir.Function, bool]) -> bool:
    if function not in known:
        known[function] = any(
            is_pad(node)
            or ((inner := facts.callee(node)) is not None and _holds_a_pad(inner, facts, known))
            for node in walk(function.graph)
        )
    return known[function]
