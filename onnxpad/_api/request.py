"""Reads and checks what the caller asked for."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import onnx
import onnx_ir as ir

from onnxpad import _targets
from onnxpad._analysis.values import Facts, axis_name
from onnxpad._edit.editor import edit
from onnxpad._edit.patch import Declaration
from onnxpad._files.convert import to_ir, to_proto
from onnxpad._files.load import Source
from onnxpad._meaning.pad import LONGEST
from onnxpad._passes.context import Goal
from onnxpad._report import Finding, OnnxPadError, printable
from onnxpad._runtime.runner import RunnerLike
from onnxpad._targets import DEFAULT, RUNNER, RUNTIMES, Target
from onnxpad._trials.inputs import Inputs, dynamic_axes

Targets = str | Iterable[str]
DimRanges = Mapping[str, tuple[int | None, int | None]]


@dataclass(frozen=True)
class Request:
    goal: Goal
    opset: str | int = "keep"
    verify: bool = True
    inputs: Mapping[str, Any] | None = None
    runner: RunnerLike | None = None
    blocked: bool = False


def request(
    target: Targets | None,
    *,
    opset: str | int = "keep",
    any_size: bool = False,
    custom_op: bool = False,
    verify: bool = True,
    inputs: Mapping[str, Any] | None = None,
    dims: DimRanges | None = None,
    runner: RunnerLike | None = None,
    blocked: bool = False,
) -> Request:
    is_named = target is not None and target is not DEFAULT
    targets = _targets.parse(target or () if is_named else DEFAULT)
    if runner is not None:
        targets = targets if is_named else (Target(RUNNER),)
        if len(targets) > 1:
            raise OnnxPadError("A runner runs one target. Name at most one.")
        if not verify:
            raise OnnxPadError("A runner serves only to verify, so verification cannot be off.")
    if custom_op and (cannot := [t for t in targets if not t.runtime.loads_custom_op]):
        able = " and ".join(name for name, r in RUNTIMES.items() if r.loads_custom_op)
        raise OnnxPadError(f"{cannot[0]} cannot load the custom op. It is for {able} only.")
    if blocked and (cannot := [t for t in targets if t.name != DEFAULT]):
        raise OnnxPadError(f"{cannot[0]} cannot run a blocked file. It is for {DEFAULT} only.")
    goal = Goal(targets, any_size, custom_op, _ranges(dims))
    return Request(goal, parse_opset(opset), verify, inputs, runner, blocked)


def parse_opset(opset: str | int) -> str | int:
    text, newest = str(opset).strip().lower(), onnx.defs.onnx_opset_version()
    if text in ("auto", "keep"):
        return text
    if text.isdecimal() and 7 <= int(text) <= newest:
        return int(text)
    raise OnnxPadError(
        f"The opset must be auto, keep or a number from 7 to {newest}, not '{printable(opset)}'."
    )


def _ranges(dims: DimRanges | None) -> dict[str, tuple[int, int]]:
    if dims is not None and not isinstance(dims, Mapping):
        raise OnnxPadError("dims must map the names of axes to pairs (least, greatest).")
    found = {}
    for name, pair in (dims or {}).items():
        try:
            low, high = (
                d if n is None else operator.index(n)
                for n, d in zip(pair, (0, LONGEST), strict=True)
            )
        except (TypeError, ValueError):
            raise OnnxPadError(
                f"The range of '{printable(name)}' must be a pair of whole numbers or None."
            ) from None
        if not 0 <= low <= min(high, LONGEST):
            raise OnnxPadError(f"The range of '{printable(name)}', {low}..{high}, holds no length.")
        found[name] = low, min(high, LONGEST)
    return found


def inputs_for(source: Source, asked: Request) -> Inputs:
    """Raises if a range or an input does not fit the model."""
    names = dynamic_axes(source.skeleton)
    if unknown := [name for name in asked.goal.ranges if name not in names]:
        known = (
            f"Its dynamic axes: {printable(', '.join(names))}" if names else "Its sizes are fixed"
        )
        raise OnnxPadError(f"The model's inputs have no axis '{printable(unknown[0])}'. {known}.")
    return Inputs(source.skeleton, asked.inputs, asked.goal.ranges)


def for_static_targets(source: Source, goal: Goal, inputs: Inputs) -> tuple[Source, list[Finding]]:
    """Fixes the sizes that the given inputs have, if a target takes no others."""
    static = tuple(str(target) for target in goal.targets if target.runtime.static)
    if not static or not dynamic_axes(source.skeleton):
        return source, []
    notes, sizes = [], inputs.given_sizes()
    if sizes:
        model = to_ir(source.skeleton)
        pinned = (
            Declaration(
                v,
                None,
                ir.Shape(
                    [
                        sizes.get(axis_name(v, i), n) if _is_open(n) else n
                        for i, n in enumerate(v.shape)
                    ]
                ),
            )
            for v in model.graph.inputs
            if v.shape is not None
        )
        edit(model, pinned)
        facts = Facts(model, source.weights)
        shapes = ((v, facts[v].shape) for v in model.graph.outputs)
        edit(model, (Declaration(v, None, ir.Shape(s)) for v, s in shapes if s and None not in s))
        source = replace(source, skeleton=to_proto(model))
        cause = f"The result takes only {', '.join(f'{k} = {n}' for k, n in sizes.items())}."
        remedy = "These targets need fixed sizes, so those of the given inputs were written in."
        notes.append(Finding("shape-fixed", "info", "", static, cause, remedy))
    if left := dynamic_axes(source.skeleton):
        cause = f"These targets need fixed sizes, and the model has none for {', '.join(left)}."
        remedy = "Run fix with --shape, as in --shape x=1x3x224x224, for each such input."
        notes.append(Finding("needs-static-shape", "warning", "", static, cause, remedy))
    return source, notes


def _is_open(size: Any) -> bool:
    return not isinstance(size, int) or size < 0
