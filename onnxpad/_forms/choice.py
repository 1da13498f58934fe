"""Chooses a form: the first that no target objects to, or else the least bad."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpad._analysis.inference import Fact
from onnxpad._analysis.symbols import Symbol
from onnxpad._analysis.values import Facts
from onnxpad._files.weights import Weights
from onnxpad._forms.gather import gather_borders, gather_whole
from onnxpad._forms.pad_node import custom_op, pad_and_slice, pad_node, pad_one_more
from onnxpad._forms.slice_concat import Flip, slice_concat
from onnxpad._forms.small_graph import Builder, Unavailable
from onnxpad._forms.widened import Write, widened
from onnxpad._meaning.op import Op, Trait
from onnxpad._meaning.pad import LONGEST, Pad, RunTime, high
from onnxpad._read.describe import data_nodes, describe
from onnxpad._targets import Objection, Target, objections, standard
from onnxpad._targets.limit import Effect

CUSTOM_OP = "custom op"

FORMS: dict[str, Write] = {
    "Pad": pad_node,
    "Pad and Slice": pad_and_slice,
    "longer Pad and Slice": pad_one_more,
    "Slice/Concat": slice_concat,
    "forward Slice/Concat": functools.partial(slice_concat, flip=Flip.BY_ELEMENT),
    "Cast and Pad": widened(pad_node),
    "Cast, Pad and Slice": widened(pad_and_slice),
    "Gather/Concat": gather_borders,
    "Gather": gather_whole,
    "Cast and Slice/Concat": widened(slice_concat),
    "Cast and forward Slice/Concat": widened(functools.partial(slice_concat, flip=Flip.BY_ELEMENT)),
    "strided Slice/Concat": functools.partial(slice_concat, flip=Flip.SHUFFLE),
    "Slice/Concat for long axes": functools.partial(
        slice_concat, flip=Flip.SHUFFLE, assume_long=True
    ),
    CUSTOM_OP: custom_op,
}
PAD_NODE_FORMS = ("Pad", "Pad and Slice")


@dataclass(frozen=True)
class Goal:
    """What the user asked for."""

    targets: tuple[Target, ...]
    any_size: bool = False
    custom_op: bool = False


class Cost(NamedTuple):
    """How many targets suffer each harm, the worst harm first. Less is better."""

    illegal: int = 0
    silent: int = 0
    refused: int = 0
    not_portable: int = 0
    wrong_when_short: int = 0
    refused_when_short: int = 0
    off_accelerator: int = 0


@dataclass(frozen=True, eq=False)
class Form:
    """One way to write one pad: a small model from `x` to the padded tensor."""

    name: str
    pad: Pad
    model: ir.Model
    ops: tuple[Op, ...]
    least_length: int | None

    def cost(self, goal: Goal) -> Cost:
        return cost(self.ops, goal)._replace(wrong_when_short=self.least_length is not None)


def objections_to(ops: Iterable[Op], targets: Sequence[Target]) -> list[Objection]:
    return [found for op in dict.fromkeys(ops) for t in targets for found in objections(op, t)]


def cost(ops: Iterable[Op], goal: Goal) -> Cost:
    harms = {(_harm(found, goal), found.target) for found in objections_to(ops, goal.targets)}
    return Cost(*(sum(harm == name for harm, _ in harms) for name in Cost._fields))


def _harm(objection: Objection, goal: Goal) -> str | None:
    if objection.limit in standard.LIMITS:
        return "illegal"
    if objection.only_refuses_some:
        # A Pad may raise on a short input as it always did, but a rewrite should not.
        return "refused_when_short" if goal.any_size or not objection.op.pad else None
    return {
        Effect.REFUSED: "refused",
        Effect.NOT_PORTABLE: "not_portable",
        Effect.LEAVES_ACCELERATOR: "off_accelerator",
    }.get(objection.limit.effect, "silent")


def choose(pad: Pad, opset: int, around: frozenset[Trait], goal: Goal) -> Form | None:
    """None if the opset has no legal form for the pad."""
    best = None
    for name in _preference(pad, around, goal):
        form = build(name, pad, opset, around)
        if form is None or form.cost(goal).illegal:
            continue
        if best is None or form.cost(goal) < best.cost(goal):
            best = form
        if not any(best.cost(goal)):
            break
    return best


def _preference(pad: Pad, around: frozenset[Trait], goal: Goal) -> Iterator[str]:
    fuses_away = pad.fill == b"" and pad.mode == "constant" and Trait.FEEDS_CONV in around
    if goal.custom_op and not fuses_away and Trait.CONSTANT_DATA not in around:
        yield CUSTOM_OP
    for name in FORMS:
        # To repeat a border by any amount at all, Slice/Concat needs two dozen nodes a side.
        if name == "Slice/Concat" and pad.mode != "constant":
            if any(high(amount) > LONGEST // 2 for amount in pad.amounts):
                yield "Gather"
        if name != CUSTOM_OP:
            yield name


@functools.lru_cache(maxsize=4096)
def build(name: str, pad: Pad, opset: int, around: frozenset[Trait] = frozenset()) -> Form | None:
    """The form `name` of `pad`, if it has one at this opset."""
    builder = Builder(pad, opset)
    try:
        model = builder.finish(FORMS[name](builder, builder.x, pad))
    except Unavailable:
        return None
    symbols = {
        a: Symbol("unknown", a.low, a.high, a.from_data)
        for a in pad.amounts
        if isinstance(a, RunTime)
    }
    content = np.array([a if isinstance(a, int) else symbols[a] for a in pad.amounts], object)
    amounts = Fact(ir.DataType.INT64, content.shape, content)
    facts = Facts(model, Weights(), {builder.amounts: amounts})
    nodes = data_nodes(list(model.graph), model.graph.outputs[0])
    ops = tuple(describe(node, facts, around) for node in nodes)
    return Form(name, pad, model, ops, builder.least_length)
