"""Gives what reads a whole axis only each item's own part: statistics and recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxpad._analysis.operators import stands_for
from onnxpad._analysis.symbols import Symbol
from onnxpad._flow.edges import Edge, Last, Length, Recurrence, Statistic, Step
from onnxpad._flow.layout import Part, is_folded
from onnxpad._flow.rules import POINTWISE, RESHAPES
from onnxpad._forms.counting import FLOAT
from onnxpad._mask.items import places_of
from onnxpad._mask.masker import Masker
from onnxpad._meaning.pad import decode_fill
from onnxpad._meaning.quantisation import DEQUANTISE, QUANTISE
from onnxpad._passes.moved_border import CannotRewrite, Fill, dtype_of, lowest, scaled, select

_SEQUENCE_LENS = 4


def statistic(m: Masker, step: Step, edges: Sequence[Statistic]) -> list[ir.Value]:
    g, items, first, y = m.g, m.items, edges[0], step.outputs[0]
    if first.kind == "norm":
        return [_normalised(m, step, edges)]
    replaced = {}
    operands = {index: x for index, x in enumerate(step.inputs) if x}
    for index, x in operands.items():
        positions = [e.position for e in edges if operands[e.operand] is x]
        is_shared = not items.has_batch(m.flow.layout(x)) and len({e.operand for e in edges}) > 1
        if positions and not (is_shared and index and x in m.finite):
            if not _is_weights(m, x, positions) or index:
                replaced[x] = m.masked(x, positions, _neutral(m, step, x, first))
    x = operands[0]
    if (meaning := stands_for(step.node)) and step.node.domain and meaning.output_scale:
        return [_in_floats(m, step, replaced.get(x, g[x]), edges, meaning.output_scale)]
    outputs = g.copy(step.node, replaced)
    if first.kind == "mean":
        outputs[0] = _recounted(m, step, outputs[0], edges, dtype_of(m.facts, y))
    return outputs


def _is_weights(m: Masker, x: ir.Value, positions: Sequence[int]) -> bool:
    """Whether it is a Softmax along the same axis, which is zero beyond it already."""
    step = m.flow.step_of.get(x.producer())  # type: ignore[arg-type]
    return bool(step and step.op == "Softmax" and {e.position for e in step.edges} >= {*positions})


def _neutral(m: Masker, step: Step, x: ir.Value, edge: Statistic) -> Fill:
    dtype = dtype_of(m.facts, x)
    if edge.neutral == "lowest":
        # A row may hold nothing but the lowest float already, from the model's own mask.
        is_summed = edge.kind == "other" and dtype.kind == "f"
        return np.array(-np.inf, dtype) if is_summed else lowest(dtype)
    if edge.neutral == "highest":
        return np.array(True if dtype.kind == "b" else ir.DataType.from_numpy(dtype).max, dtype)
    if edge.neutral == "one":
        return np.ones((), dtype)
    zero = m.facts.zero_of(x)
    if step.op == "MatMulInteger" and (given := [*step.inputs, None, None][2 + edge.operand]):
        constant = m.facts[given].constant
        zero = None if constant is None or constant.size != 1 else constant.tobytes()
    if zero is None:
        raise CannotRewrite("has a zero point that is not one constant")
    return decode_fill(zero, dtype)


def _recounted(
    m: Masker, step: Step, mean: ir.Value, edges: Sequence[Edge], dtype: np.dtype[np.generic]
) -> ir.Value:
    """Turn a mean over the padded tensor into one over each item's own elements."""
    items, layout = m.items, m.flow.layout(step.outputs[0])
    parts = items.varying(m.flow.layout(step.inputs[0]), [edge.position for edge in edges])
    share = items.spread(items.share(parts), layout)
    return items.unfolded(mean, layout, lambda y: scaled(m.g, y, share, dtype))


def _in_floats(
    m: Masker, step: Step, x: ir.Value, edges: Sequence[Statistic], output_scale: int
) -> ir.Value:
    """One of onnxruntime's QLinear operators, as its standard one between a pair."""
    g, node = m.g, step.node
    operands = [value and g[value] for value in node.inputs]
    x = g.op(DEQUANTISE, x, *operands[1:3])
    if edges[0].kind == "mean":
        y = _recounted(m, step, g.op(step.op, x), edges, FLOAT)
    elif len(edges) == 1 and step.inputs[0]:
        layout = m.flow.layout(step.inputs[0])
        inside = m.items.inside(layout, places_of(layout, m.items.lengths, [edges[0].position]))
        fill = np.array(-np.inf, FLOAT)
        x = m.items.unfolded(x, layout, lambda x: select(g, inside, x, fill, FLOAT, finite=False))
        if m.facts.attributes(node).get("opset", 13) < 13 and edges[0].position < len(layout) - 1:
            raise CannotRewrite("works on several axes at once. Quantise it as QDQ")
        y = g.op(step.op, x, axis=edges[0].position)
    else:
        raise CannotRewrite("works on several axes at once. Quantise it as QDQ")
    return g.op(QUANTISE, y, *operands[output_scale : output_scale + 2])


def _normalised(m: Masker, step: Step, edges: Sequence[Statistic]) -> ir.Value:
    g, items, given = m.g, m.items, m.facts.attributes(step.node)
    x, scale, bias = (*step.inputs, None)[:3]
    assert x and scale
    layout, dtype = m.flow.layout(x), dtype_of(m.facts, x)
    rank, positions = len(layout), [edge.position for edge in edges]
    per_channel = step.op in ("InstanceNormalization", "GroupNormalization")
    axes = list(range(2 if per_channel else given.get("axis", -1) % rank, rank))
    if is_folded(layout[: axes[0]]):
        raise CannotRewrite("normalises while the batch is joined with another axis")
    outer = (*layout[: axes[0]], *[(Part(1),)] * len(axes))
    share = items.spread(items.share(items.varying(layout, positions)), outer)
    column = [-1, *[1] * (rank - 2)]
    groups = given.get("num_groups")

    def mean(x: ir.Value) -> ir.Value:
        y = g.op("Mul", g.mean(x, axes), share)
        if not groups:
            return y
        grouped = g.reshape(y, [0, groups, -1])
        spread = g.op("Expand", g.mean(grouped, [2]), g.op("Shape", grouped))
        return g.op("Reshape", spread, g.op("Shape", y))

    def factor(value: ir.Value) -> ir.Value:
        new = g[value] if dtype == wide else g.cast(g[value], wide)
        return g.reshape(new, column) if per_channel else new

    if groups and m.facts[scale].shape != (m.facts[x].dims or ())[1:2]:
        raise CannotRewrite("has a scale for each group. Export it at opset 21 or later")
    wide = FLOAT if dtype.itemsize < FLOAT.itemsize else dtype  # squares overflow in float16
    share = share if wide == FLOAT else g.cast(share, wide)
    centred = m.masked(x) if dtype == wide else g.cast(m.masked(x), wide)
    if step.op != "RMSNormalization":
        inside = items.inside(layout, places_of(layout, items.lengths, positions))
        centred = g.op("Sub", centred, mean(centred))
        centred = items.unfolded(centred, layout, lambda x: scaled(g, x, inside, wide))
    variance = mean(g.op("Mul", centred, centred))
    deviation = g.op("Sqrt", g.op("Add", variance, np.array(given.get("epsilon", 1e-5), wide)))
    y = g.op("Mul", centred, g.op("Div", factor(scale), deviation))
    y = g.op("Add", y, factor(bias)) if bias else y
    return y if dtype == wide else g.cast(y, dtype)


def recurrence(m: Masker, step: Step, edge: Recurrence) -> list[ir.Value] | None:
    """Several runtimes refuse `sequence_lens`, so it serves only where the last state is read."""
    g, items, node, x = m.g, m.items, step.node, step.inputs[0]
    assert x
    layout, given = m.flow.layout(x), m.facts.attributes(node)
    last_is_read = any(y.uses() or y.is_graph_output() for y in node.outputs[1:])
    if not (edge.runs_backwards or last_is_read):
        return None
    own = items.length(layout[0][0])
    stated = (*step.inputs, *[None] * _SEQUENCE_LENS)[_SEQUENCE_LENS]
    if last_is_read or stated or any(name.startswith("activation") for name in given):
        shape = [items.size(part.size) for part in layout[1]]
        each = g.op("Expand", items.spread(g.value(own), layout[1:2]), g.vector(shape))
        lengths = g.reshape(each, [-1])
        lengths = g.op("Min", lengths, g[stated]) if stated else lengths
        return g.copy(node, operands={_SEQUENCE_LENS: lengths})
    mirror = g.count("Sub", g.count("Sub", own, 1), items.positions(g.length(g[x], 0)))

    def one_way(index: int, x: ir.Value) -> ir.Value:
        weights = {i: w for i, w in enumerate(node.inputs) if i and w}
        operands = {i: g.slice(g[w], [(0, index, index + 1)]) for i, w in weights.items()}
        return g.copy(node, operands={0: x, **operands}, direction="forward")[0]

    is_both = given.get("direction") == "bidirectional"
    y = one_way(int(is_both), items.gathered(g[x], layout, 0, mirror))
    y = items.gathered(y, m.flow.layout(step.outputs[0]), 0, mirror)
    return [g.concat([one_way(0, g[x]), y], 1) if is_both else y]


def last(m: Masker, step: Step, edge: Last) -> list[ir.Value]:
    x, g = step.inputs[0], m.g
    assert x
    layout = m.flow.layout(x)
    index = g.count("Sub", m.items.length(layout[edge.position][0]), 1)
    return g.copy(step.node, {x: m.items.gathered(g[x], layout, edge.position, index)})


def by_length(m: Masker, step: Step, edges: Sequence[Length]) -> list[ir.Value]:
    """An elementwise step with an operand such as `1 / n`, which each item has for itself."""
    layout, dims = m.flow.layout(step.outputs[0]), m.facts[step.outputs[0]].dims
    operands = [x for x in step.inputs if x]
    if is_folded(layout) or all(m.facts[x].dims != dims for x in operands):
        raise CannotRewrite("uses the length while the batch is joined with another axis")
    numbers = filter(None, (step.inputs[edge.operand] for edge in edges))
    return m.g.copy(step.node, {x: m.items.spread(_for_each(m, x), layout) for x in numbers})


def _for_each(m: Masker, value: ir.Value) -> ir.Value:
    """Work out again, for each item, one number that hangs on the lengths."""
    g, fact, node = m.g, m.facts[value], value.producer()
    if not m.flow.lengths_in(value) or not node:
        return g.reshape(g[value], [1, 1])
    if fact.content is not None and isinstance(number := fact.content.item(), Symbol):
        return g.cast(g.value(m.items.size(number, each=True)), dtype_of(m.facts, value))
    operands = [x for x in node.inputs if x]
    is_one = all(size == 1 for size in m.facts[operands[0]].dims or ())
    if node.op_type in RESHAPES and is_one and not node.domain:
        return _for_each(m, operands[0])
    if node.op_type not in POINTWISE or node.domain:
        raise CannotRewrite(
            "has an operand that varies with the length in a way that is not followed"
        )
    return g.copy(node, {x: _for_each(m, x) for x in operands})[0]
