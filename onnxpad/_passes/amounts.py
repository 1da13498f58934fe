"""Turns the chain that computes a Pad's amounts into one Concat of constants and run-time scalars.

No arithmetic is invented: each scalar is taken from a node that already computes it. A node that
the rest of the model needs anyway is preferred, and is moved up if it comes after the Pad.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnxpad._analysis import folding
from onnxpad._analysis.symbols import Symbol
from onnxpad._analysis.values import has_axes, is_pad
from onnxpad._edit.editor import Editor, int64s
from onnxpad._files.convert import all_nodes, subgraphs
from onnxpad._read.pads import Site

_MARK = "/amounts/"
_MOST_TRIED = 16
_MOST_MOVED = 32


class _Holder(NamedTuple):
    """Element `position` of `value`. The first three fields rank it: less is better."""

    only_for_amounts: bool
    nodes_to_add: int
    order: float
    value: ir.Value
    position: int


class Amounts:
    """Ask for sites in graph order: what is made for one is shared with those after it."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._facts = editor.facts
        self._nodes = list(all_nodes(editor.model))
        self._order: dict[ir.Node, float] = {node: i for i, node in enumerate(self._nodes)}
        self._outer = {inner: node.graph for node in self._nodes for inner in subgraphs(node)}
        self._made: dict[tuple[object, ...], ir.Value] = {}

    def vector(self, site: Site) -> ir.Value:
        """An int64 vector of `site.amounts`, in place before the site."""
        key = (site.last.graph, *site.amounts)
        if key not in self._made:
            self._made[key] = self._vector(site)
        return self._editor.current(self._made[key])

    def _vector(self, site: Site) -> ir.Value:
        node = site.last
        pads = node.inputs[1]
        assert pads is not None
        content = self._facts[pads].content
        usable = self._is_vector(pads) and content is not None and (*content,) == site.amounts
        if usable and self._is_plain(pads):
            return pads
        symbols = [amount for amount in site.amounts if isinstance(amount, Symbol)]
        holders = {symbol: self._holder(symbol, node) for symbol in symbols}
        for value in dict.fromkeys(holder.value for holder in holders.values()):
            whole = self._facts[value].content
            if self._is_vector(value) and whole is not None and (*whole,) == site.amounts:
                return value
        if usable and not has_axes(node) and any(h.value is pads for h in holders.values()):
            return pads
        parts: list[ir.Value] = []
        for _, group in itertools.groupby(site.amounts, lambda a: isinstance(a, Symbol)):
            run = list(group)
            if constants := [amount for amount in run if isinstance(amount, int)]:
                parts.append(self._editor.constant(int64s(constants), node))
            parts += (self._element(a, holders[a], node) for a in run if isinstance(a, Symbol))
        return self._add("Concat", parts, node, axis=0)

    def _is_vector(self, value: ir.Value) -> bool:
        fact = self._facts[value]
        return fact.dtype == ir.DataType.INT64 and len(fact.dims or ()) == 1

    def _is_plain(self, value: ir.Value | None) -> bool:
        """Whether `value` is a Concat of stored constants and of vectors that hold none."""
        node = value.producer() if value else None
        if node is None or node.op_type != "Concat":
            return node is None
        for part in filter(None, node.inputs):
            content, producer = self._facts[part].content, part.producer()
            stored = producer is None or producer.op_type == "Constant"
            opaque = content is None or all(isinstance(e, Symbol) for e in content.flat)
            if not (stored or opaque or self._is_plain(part)):
                return False
        return True

    def _holder(self, symbol: Symbol, pad: ir.Node) -> _Holder:
        graph = pad.graph
        while graph is not None:
            ranked = self._holders.get((graph, symbol), [])
            earliest = [min(ranked, key=lambda h: h.order)] if len(ranked) > _MOST_TRIED else []
            for holder in (*ranked[:_MOST_TRIED], *earliest):
                if self._bring_before(holder.value, pad):
                    return holder
            graph = self._outer.get(graph)
        pads = pad.inputs[1]
        assert pads is not None
        content = self._facts[pads].content
        assert content is not None
        return _Holder(True, 1, 0, pads, content.ravel().tolist().index(symbol))

    @functools.cached_property
    def _holders(self) -> dict[tuple[ir.Graph | None, Symbol], list[_Holder]]:
        holders = defaultdict(list)
        needed = self._needed()
        inputs = [
            value for graph in {n.graph for n in self._nodes} if graph for value in graph.inputs
        ]
        for value in (*inputs, *(value for node in self._nodes for value in node.outputs)):
            fact, node = self._facts[value], value.producer()
            if fact.content is None or fact.dtype not in folding.INDEX_BITS:
                continue
            adds = (fact.dtype != ir.DataType.INT64) + (fact.content.ndim != 1)
            adds += 2 * (fact.content.size > 1)
            spare = node is not None and node not in needed
            for position, element in enumerate(fact.content.flat):
                if isinstance(element, Symbol):
                    order = -1 if node is None else self._order[node]
                    holders[value.graph, element].append(
                        _Holder(spare, adds, order, value, position)
                    )
        for ranked in holders.values():
            ranked.sort(key=lambda holder: holder[:3])
        return holders

    def _needed(self) -> set[ir.Node]:
        """The nodes that feed something other than the amounts of a Pad."""
        needed: set[ir.Node] = set()
        for node in reversed(self._nodes):
            for value in node.outputs:
                readers = (r for r, index in value.uses() if not (is_pad(r) and index))
                if value.is_graph_output() or not needed.isdisjoint(readers):
                    needed.add(node)
        return needed

    def _bring_before(self, value: ir.Value, pad: ir.Node) -> bool:
        late = list(itertools.islice(self._later_than(value, pad), _MOST_MOVED + 1))
        movable = {*folding.FOLDABLE, "Shape", "Constant"}
        if len(late) > _MOST_MOVED or not all(
            node in self._order
            and node.graph is pad.graph
            and not node.domain
            and node.op_type in movable
            and self._facts[node.outputs[0]].content is not None
            for node in late
        ):
            return False
        for node in sorted(set(late), key=self._order.__getitem__):
            self._editor.move(node, before=pad)
            self._order[node] = self._order[pad] - 0.5
        return True

    def _later_than(self, value: ir.Value | None, pad: ir.Node) -> Iterator[ir.Node]:
        node = self._editor.current(value).producer() if value else None
        if node is not None and self._order.get(node, self._order[pad]) >= self._order[pad]:
            yield node
            for operand in node.inputs:
                yield from self._later_than(operand, pad)

    def _element(self, symbol: Symbol, holder: _Holder, pad: ir.Node) -> ir.Value:
        """The symbol as an int64 vector of length 1."""
        key = (pad.graph, symbol)
        if key not in self._made:
            value, fact = holder.value, self._facts[holder.value]
            assert fact.content is not None
            if fact.content.ndim != 1:
                value = self._add("Reshape", [value, self._editor.constant(int64s([-1]), pad)], pad)
            if fact.content.size > 1:
                index = self._editor.constant(int64s([holder.position]), pad)
                value = self._add("Gather", [value, index], pad)
            if fact.dtype != ir.DataType.INT64:
                value = self._add("Cast", [value], pad, to=int(ir.DataType.INT64))
            self._made[key] = value
        return self._made[key]

    def _add(self, op_type: str, inputs: list[ir.Value], pad: ir.Node, **given: int) -> ir.Value:
        attributes = [ir.AttrInt64(name, value) for name, value in given.items()]
        return self._editor.add(op_type, inputs, attributes, before=pad, mark=_MARK)
