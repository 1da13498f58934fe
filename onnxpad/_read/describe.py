"""Turns nodes into the `Op` values that limits are written against."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from onnxpad._analysis import folding, symbols
from onnxpad._analysis.values import Facts, has_axes, is_pad
from onnxpad._meaning.op import CUSTOM_PAD, Op, Trait
from onnxpad._meaning.pad import LONGEST, Array, Pad, RunTime, decode_fill
from onnxpad._read import pads as sites

# An optimiser removes these, or looks through them, before it fuses.
_TRANSPARENT = ("Identity", "Dropout", "Cast", "CastLike")
_FARTHEST = 64


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs whose elements the node moves, as opposed to those that say how."""
    positions = {"Concat": slice(None), "ScatterND": slice(0, 3, 2)}.get(node.op_type, slice(1))
    return [value for value in node.inputs[positions] if value is not None]


def data_nodes(nodes: Collection[ir.Node], output: ir.Value) -> list[ir.Node]:
    """Those of `nodes` that the data passes through on its way to `output`."""
    inside, found, pending = set(nodes), set(), [output]
    while pending:
        node = pending.pop().producer()
        if node in inside and node not in found and node.op_type != "Constant":
            found.add(node)
            pending += data_inputs(node)
    return [node for node in nodes if node in found]


def describe(node: ir.Node, facts: Facts, around: frozenset[Trait] = frozenset()) -> Op:
    """`around` is what lies beyond the graph, for a node of a form that is not in place yet."""
    first = facts[node.inputs[0]]
    dtype = first.dtype
    if node.op_type == "Cast":  # limits are about the type that the cast gets away from
        types = [t for t in (dtype, facts[node.outputs[0]].dtype) if t is not None]
        dtype = min(types, key=lambda t: t.bitwidth if t != ir.DataType.STRING else 0, default=None)
    name = None if dtype is None else dtype.numpy().name
    if not is_pad(node):
        traits = frozenset(_movement_traits(node, facts)) | (around & {Trait.CONSTANT_DATA})
        count = len(node.inputs) if node.op_type == "Concat" else 1
        return Op(node.op_type, facts.opset, name, first.shape, traits, count)
    site = sites.read(node, facts)
    pad = site.pad if isinstance(site, sites.Site) else site.guess
    output = node.outputs[0]
    if not any(v.is_graph_output() for v in _aliases(output, facts)):
        around &= {Trait.CONSTANT_DATA}
    if pad and any(isinstance(a, RunTime) and a.from_data for a in pad.amounts):
        around |= {Trait.FROM_DATA}
    if pad and pad.fill and pad.dtype and _is_negative_zero(decode_fill(pad.fill, pad.dtype)):
        around |= {Trait.NEGATIVE_ZERO}
    traits = around | {*_spelling(node, facts)} | surroundings(node.inputs[0], output, pad, facts)
    op_type = CUSTOM_PAD if node.domain else "Pad"
    return Op(op_type, facts.opset, name, pad.shape if pad else first.shape, traits, pad=pad)


def surroundings(
    source: ir.Value | None, output: ir.Value, pad: Pad | None, facts: Facts
) -> frozenset[Trait]:
    """What a runtime's optimiser will find on either side of a pad."""
    traits = set()
    if source is not None and facts.is_constant(source):
        traits.add(Trait.CONSTANT_DATA)
    if source is not None and (producer := source.producer()) and producer.op_type == "Transpose":
        traits.add(Trait.BESIDE_TRANSPOSE)
    for alias in _aliases(output, facts):
        for reader, index in alias.uses():
            if not reader.domain:
                traits.update(_reader_traits(reader, index, pad, facts))
    return frozenset(traits)


def _aliases(value: ir.Value, facts: Facts) -> list[ir.Value]:
    """The value, and those that it becomes once functions are inlined and no-ops removed."""
    found = [value]
    for alias in found:
        if len(found) > _FARTHEST:
            break
        for reader, index in alias.uses():
            if (function := facts.callee(reader)) is not None:
                found += function.inputs[index : index + 1]
            elif reader.op_type in _TRANSPARENT and index == 0:
                found += reader.outputs[:1]
        if alias.is_graph_output():
            for function, calls in facts.callers.items():
                for index in (i for i, output in enumerate(function.outputs) if output is alias):
                    found += (call.outputs[index] for call in calls if index < len(call.outputs))
    return found


def _reader_traits(reader: ir.Node, index: int, pad: Pad | None, facts: Facts) -> Iterator[Trait]:
    given = facts.attributes(reader)
    if reader.op_type == "Transpose":
        yield Trait.BESIDE_TRANSPOSE
    if given.get("auto_pad", "NOTSET") != "NOTSET":
        return
    if reader.op_type == "Conv":
        yield Trait.FEEDS_CONV_WEIGHT if index else Trait.FEEDS_CONV
    if reader.op_type not in ("MaxPool", "AveragePool"):
        return
    if reader.op_type == "MaxPool":
        yield Trait.FEEDS_MAX_POOL
    kernel, own = int_list(given.get("kernel_shape")), int_list(given.get("pads"))
    if reader.op_type == "AveragePool" and (given.get("ceil_mode") or any(own)):
        yield Trait.FEEDS_UNEVEN_AVERAGE
    for axis in pad.axes if pad else ():
        i = axis.index - 2
        if axis.fixed and 0 <= i < len(kernel):
            totals = zip(axis.fixed, own[i :: len(kernel)] or (0, 0), strict=False)
            if max(map(sum, totals)) >= kernel[i]:
                yield Trait.COVERS_POOL_KERNEL


def int_list(attribute: object) -> list[int]:
    """An attribute that should be a list of integers; empty if it is anything else."""
    if isinstance(attribute, list | tuple) and all(isinstance(n, int) for n in attribute):
        return list(attribute)
    return []


def _spelling(node: ir.Node, facts: Facts) -> Iterator[Trait]:
    if len(node.inputs) == 1:
        yield Trait.AMOUNTS_ATTRIBUTE
    if has_axes(node):
        yield Trait.AXES
        axes = facts[node.inputs[3]]
        if axes.dtype == ir.DataType.INT32:
            yield Trait.INT32_AXES
        if axes.constant is None or (axes.constant < 0).any():
            yield Trait.NEGATIVE_AXES


def _movement_traits(node: ir.Node, facts: Facts) -> Iterator[Trait]:
    given, shape = facts.attributes(node), facts[node.inputs[0]].shape
    if node.op_type != "Concat" and not all(map(facts.is_constant, filter(None, node.inputs[1:]))):
        yield Trait.COMPUTED
        for content in (facts[value].content for value in filter(None, node.inputs[1:])):
            if content is None or any(map(symbols.from_data, content.flat)):
                yield Trait.FROM_DATA
    axis = given.get("axis", 0)
    if node.op_type in ("Concat", "Gather") and isinstance(axis, int):
        if axis != -1 and (shape is None or axis != len(shape) - 1):
            yield Trait.INNER_AXIS
    if node.op_type == "Concat" and any(map(facts.is_constant, data_inputs(node))):
        yield Trait.JOINS_A_CONSTANT
    if node.op_type == "Expand" and _is_negative_zero(facts[node.inputs[0]].constant):
        yield Trait.NEGATIVE_ZERO
    if node.op_type == "Slice":
        yield from _slice_traits(node, facts)


def _is_negative_zero(fill: Array | None) -> bool:
    return fill is not None and fill.dtype.kind == "f" and bool(np.signbit(fill[fill == 0]).any())


def _slice_traits(node: ir.Node, facts: Facts) -> Iterator[Trait]:
    shape, contents = facts[node.inputs[0]].shape, [facts[v].content for v in node.inputs]
    try:
        cuts = folding.slice_arguments(contents, facts.attributes(node))
        sizes = [shape[axis] if shape else None for axis, *_ in cuts]
    except (folding.Unfoldable, IndexError):
        return
    feeds_more = any(reader.op_type in ("Slice", "Concat") for reader, _ in node.outputs[0].uses())
    for size, (_, start, stop, step) in zip(sizes, cuts, strict=True):
        if step < 0:
            from_end = isinstance(start, int) and (start == -1 or start >= (size or LONGEST) - 1)
            yield Trait.WHOLE_FLIP if from_end else Trait.PARTIAL_FLIP
        elif size is None and (start, stop) == (1, -1) and feeds_more:
            yield Trait.MAY_CUT_NOTHING
