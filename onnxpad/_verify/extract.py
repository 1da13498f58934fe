"""Extracts a site from its model, with a patch in place, as a small model of its own.

    ... -> Transpose -> Pad -> Conv -> Relu -> ...        x -> Transpose -> Pad -> Conv -> y

The nodes are the model's own and the patch's own, at the model's opset. Whatever works out amounts
comes along. Weights are left as placeholders, and names follow from the structure, so that sites
which are alike give the same bytes.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxpad._analysis import folding, quantisation
from onnxpad._analysis.symbols import Integer
from onnxpad._analysis.values import Facts, is_pad
from onnxpad._edit.names import MARK, site_label
from onnxpad._edit.patch import Fragment, Operand, Patch
from onnxpad._files.convert import name_of
from onnxpad._meaning.pad import Mode
from onnxpad._meaning.window import Window
from onnxpad._read import pads
from onnxpad._read.constant_blocks import MOST_READ
from onnxpad._read.describe import TRANSPARENT, data_inputs, data_nodes
from onnxpad._read.site import PadSite, Site, WindowSite
from onnxpad._read.windows import is_window, window_of

Dims = tuple[Integer, ...]
PaddedAxis = tuple[Integer, Integer, Integer]

BORDER_NODES = re.compile(r"border\d+")
"""Finds the nodes of an excerpt that move the site's data. Runtimes add to a node's name."""

_MOST_NODES = 2048
_MOST_ENDS = 4
_ON_THE_WAY = (*TRANSPARENT, "Transpose", *quantisation.OPS)
# By operator and position, the inputs whose values say nothing about padding.
_PLACEHOLDERS = {
    **{op: {1: "weight", 2: "bias"} for op in ("Conv", "ConvTranspose")},
    "ConvInteger": {1: "weight"},
    "QLinearConv": {1: "scale", 3: "weight", 4: "scale", 6: "output scale", 8: "bias"},
}


class CannotExtract(Exception):
    """The site cannot be run apart, for the reason given."""


@dataclass(frozen=True)
class Input:
    """`content` is what an integer input holds in the model, as far as that is known."""

    name: str
    dtype: np.dtype[Any]
    dims: Dims
    content: tuple[Integer, ...] | None


@dataclass(frozen=True)
class PlaceholderWeight:
    name: str
    role: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fan_in: int


@dataclass(frozen=True)
class Excerpt:
    """`graph` has no inputs yet, and ends in `y`. `tensors` are the sizes of what it makes.

    `other_pads` has the size and the amounts of each axis that a neighbour pads from the data.
    """

    graph: bytes
    inputs: tuple[Input, ...]
    weights: tuple[PlaceholderWeight, ...]
    tensors: tuple[Dims, ...]
    windows: tuple[tuple[Window, Dims], ...]
    other_pads: tuple[PaddedAxis, ...]
    computes: bool


@dataclass(frozen=True)
class Region:
    """Which of the model's nodes are extracted, and the value that is looked at."""

    inside: frozenset[ir.Node]
    end: ir.Value


def alone(site: Site, patch: Patch) -> list[Region]:
    """The site with no neighbours but those that the patch replaces, and what quantises a pad."""
    maker = None if is_window(site.last) else site.source.producer()
    dequantise = [maker] if maker and maker.op_type == quantisation.DEQUANTISE else []
    inside = frozenset((*dequantise, *site.nodes, *patch.absorbs, *patch.replacements))
    ends = (value for node in patch.replacements or [site.last] for value in node.outputs)
    return [Region(inside, end) for end in ends if end.name][:_MOST_ENDS]


def with_neighbours(site: Site, patch: Patch) -> list[Region]:
    """The site with whatever an optimiser may fuse it with, and any other nodes of ours for it."""
    core = alone(site, patch)[0].inside
    before = set(_upstream(core, site))
    paths = [] if site.last not in (patch.replacements or [site.last]) else [*_downstream(site, [])]
    if not paths:
        return [Region(core | before, each.end) for each in alone(site, patch)]
    return [Region(core | before | {*path}, path[-1].outputs[0]) for path in paths[:_MOST_ENDS]]


def _is_same_site(node: ir.Node, site: Site) -> bool:
    is_ours = MARK in name_of(node) or MARK in name_of(site.last)
    return is_ours and node.graph is site.last.graph and site_label(node) == site.label


def _upstream(core: Collection[ir.Node], site: Site) -> Iterator[ir.Node]:
    seen, pending = set(core), list(core)
    while pending:
        for node in filter(None, (value.producer() for value in data_inputs(pending.pop()))):
            if node not in seen and _is_same_site(node, site):
                pending.append(node)
            elif node in seen or node.op_type != "Transpose" or is_window(site.last):
                continue
            seen.add(node)
            yield node


def _downstream(site: Site, path: list[ir.Node]) -> Iterator[list[ir.Node]]:
    """Each run of nodes from the site to a window, a Transpose or the last that we wrote for it."""
    value, is_past = (path or [site.last])[-1].outputs[0], any(map(is_window, (site.last, *path)))
    for reader in dict.fromkeys(reader for reader, _ in value.uses()):
        is_same_site = _is_same_site(reader, site)
        is_next = not is_past and (is_window(reader) or reader.op_type in _ON_THE_WAY)
        if reader.graph is not site.last.graph or reader.op_type == "Shape" or not reader.outputs:
            continue
        if is_same_site and len(path) < 64:  # its nodes have one end, however they branch
            yield next(_downstream(site, [*path, reader]), [*path, reader])
            return
        if is_next and len(path) < 8:
            farther = [*_downstream(site, [*path, reader])]
            is_end = is_window(reader) or reader.op_type == "Transpose"
            yield from farther or [[*path, reader]] * is_end


_Key = tuple[Fragment | None, ir.Value]


def extract(region: Region, site: Site, dims: Dims, patch: Patch | None, facts: Facts) -> Excerpt:
    """`dims` stand for those of the site's source if its rank is unknown. Raises CannotExtract."""
    return _Extractor(region, site, dims, patch.replacements if patch else {}, facts).extract()


def _border_nodes(site: Site, new: Mapping[ir.Node, Operand]) -> set[ir.Node]:
    """The nodes that must stay on an accelerator. Those that work out amounts need not."""
    nodes = data_nodes(site.nodes, site.output) if isinstance(site, PadSite) else [*site.nodes]
    for graph in (each.graph for each in new.values() if isinstance(each, Fragment)):
        nodes += data_nodes([*graph], graph.outputs[0])
    return {node for node in nodes if node.op_type not in quantisation.OPS}


class _Extractor:
    def __init__(
        self, region: Region, site: Site, dims: Dims, new: Mapping[ir.Node, Operand], facts: Facts
    ) -> None:
        self._region, self._site, self._dims = region, site, dims
        self._new, self._facts = new, facts
        self._graph = onnx.GraphProto(name="trial")
        self._names: dict[_Key, str] = {}
        self._inputs: list[Input] = []
        self._weights: list[PlaceholderWeight] = []
        self._constants: dict[bytes, str] = {}
        self._roles: dict[ir.Value, tuple[str, Window]] = {}
        self._windows = []
        self._border = _border_nodes(site, new)
        for node in sorted(filter(is_window, region.inside), key=lambda node: node.op_type):
            if (window := window_of(node, facts)) is None:
                raise CannotExtract("what its operator means is not known")
            self._windows.append((window, facts[node.inputs[0]].dims or dims))
            for index, role in _PLACEHOLDERS.get(node.op_type, {}).items():
                value = node.inputs[index] if index < len(node.inputs) else None
                if value and value.producer() not in region.inside:
                    self._roles[value] = role, window

    def extract(self) -> Excerpt:
        end = self._resolve(None, self._region.end)
        pending = [end]
        while pending:
            if len(self._names) + len(pending) > _MOST_NODES:
                raise CannotExtract("it takes too many nodes")
            fragment, value = key = pending[-1]
            node = None if key in self._names else self._maker(key)
            operands = [v and self._resolve(fragment, v) for v in self._operands(fragment, node)]
            if missing := [k for k in operands if k and k not in self._names]:
                pending += missing[::-1]
            elif node is not None:
                self._add(fragment, node, [self._names[k] if k else "" for k in operands], end)
            elif pending.pop() not in self._names:
                self._names[key] = self._leaf(fragment, value)
        if self._names[end] != "y":
            self._graph.node.add(op_type="Identity", input=[self._names[end]], output=["y"])
        made = (self._facts[value].dims for node in self._region.inside for value in node.outputs)
        computes = bool(self._windows) or any("Linear" in n.op_type for n in self._graph.node)
        others = (
            pads.read(n, self._facts)[0]
            for n in self._region.inside - {*self._site.nodes}
            if is_pad(n)
        )
        other_pads = (
            axis
            for other in others
            if isinstance(other, PadSite) and other.pad.mode is not Mode.CONSTANT
            for axis in padded_axes(other, self._facts[other.source].dims or self._dims)
        )
        return Excerpt(
            graph=self._graph.SerializeToString(),
            inputs=tuple(self._inputs),
            weights=tuple(self._weights),
            tensors=tuple(filter(None, made)),
            windows=tuple(self._windows),
            other_pads=tuple(other_pads),
            computes=computes,
        )

    def _resolve(self, fragment: Fragment | None, value: ir.Value) -> _Key:
        """What stands there once the patch is in place."""
        while True:
            operand: Operand
            if fragment is not None and value.is_graph_input():
                operand, index = fragment.inputs[str(value.name)], 0
            elif fragment is None and (node := value.producer()) in self._new:
                operand, index = self._new[node], value.index() or 0  # type: ignore[index]
            else:
                return fragment, value
            if isinstance(operand, Fragment):
                fragment, value = operand, operand.graph.outputs[index]
            else:
                fragment, value = None, operand

    def _operands(self, fragment: Fragment | None, node: ir.Node | None) -> list[ir.Value | None]:
        return [] if node is None else list(node.inputs) if fragment else self._facts.inputs(node)

    def _maker(self, key: _Key) -> ir.Node | None:
        """The node that makes the value in the excerpt, or None if it comes from outside."""
        fragment, value = key
        node, facts = value.producer(), self._facts
        if fragment is not None or node is None:
            return node
        if node in self._region.inside and node.op_type != "Constant":
            return node
        is_data = value is self._site.source or value in self._roles
        if facts[value].content is None or node.domain or is_data:
            return None
        if node.op_type == "Shape":
            return node if facts[value].constant is None else None
        # Amounts that are worked out from constants come as they are: not every runtime folds them.
        are_small = all(v is None or facts[v].content is not None for v in facts.inputs(node))
        return node if node.op_type in folding.FOLDABLE and are_small else None

    def _add(self, fragment: Fragment | None, node: ir.Node, inputs: list[str], end: _Key) -> None:
        for value in node.outputs:
            name = "y" if (fragment, value) == end else f"t{len(self._graph.node)}_{value.index()}"
            self._names[fragment, value] = name if value.name else ""
        given = (
            {k: a.value for k, a in node.attributes.items()}
            if fragment
            else self._facts.attributes(node)
        )
        if None in given.values():
            raise CannotExtract("its attributes are set by the callers of its function")
        attributes = ir.convenience.convert_attributes(
            {k: v for k, v in sorted(given.items()) if v != ()}
        )
        self._graph.node.add(
            name=f"{'border' if node in self._border else 'n'}{len(self._graph.node)}",
            op_type=node.op_type,
            domain=node.domain or None,
            input=inputs,
            output=[self._names[fragment, value] for value in node.outputs if value.name],
            attribute=map(ir.serde.serialize_attribute, attributes),
        )

    def _leaf(self, fragment: Fragment | None, value: ir.Value) -> str:
        if fragment is not None:
            assert value.const_value is not None
            array = value.const_value.numpy()
            return self._constant(
                array.astype(object) if value.dtype == ir.DataType.STRING else array
            )
        if value in self._roles:
            return self._placeholder(value, *self._roles[value])
        # A runtime would fold away a site that reads constants alone, and so not be tried.
        is_data = value is self._site.source and all(
            op.pad is None or op.pad.has_constant_amounts for op in self._site.ops
        )
        if not is_data and (stored := self._facts.stored(value, MOST_READ)) is not None:
            return self._constant(stored)
        fact, name = self._facts[value], f"x{len(self._inputs) or ''}"
        if value.is_initializer() and value.const_value and fact.content is not None:
            # A caller may override it, but only its default is known to suit the model.
            default = self._facts.weights.read(value.const_value)
            fact = fact if default is None else replace(fact, content=default.astype(object))
        is_index = fact.dtype in folding.INDEX_BITS and value is not self._site.source
        content = tuple(fact.content.flat) if is_index and fact.content is not None else None
        dims = fact.dims
        if dims is None:
            dims = () if value is getattr(self._site, "fill", None) else self._dims
        dtype = fact.dtype or self._facts[self._site.output].dtype or ir.DataType.FLOAT
        self._inputs.append(Input(name, dtype.numpy(), dims, content))
        return name

    def _constant(self, array: Any) -> str:
        tensor = onnx.numpy_helper.from_array(np.asarray(array))
        key = tensor.SerializeToString()
        if key not in self._constants:
            tensor.name = self._constants[key] = f"c{len(self._constants)}"
            self._graph.initializer.append(tensor)
        return self._constants[key]

    def _placeholder(self, value: ir.Value, role: str, window: Window) -> str:
        fact, groups = self._facts[value], window.get("group", 1)
        weight = window.weight or (None,) * len(window.shape)
        channels = window.shape[1] or groups
        guess = (channels, 1) if window.op == "ConvTranspose" else (groups, channels // groups)
        whole = (
            *(n or m for n, m in zip(weight, guess, strict=False)),
            *(s.kernel for s in window.spans),
        )
        outputs = whole[1] * groups if window.op == "ConvTranspose" else whole[0]
        shape = whole if role == "weight" else (outputs,) if role == "bias" else fact.shape or ()
        dtype = fact.dtype.numpy() if fact.dtype else window.dtype or np.dtype(np.float32)
        name, fan_in = f"w{len(self._weights)}", int(np.prod(whole[1:]))
        self._weights.append(
            PlaceholderWeight(name, role, dtype, tuple(n or 1 for n in shape), fan_in)
        )
        return name


def padded_axes(site: Site, dims: Dims) -> list[PaddedAxis]:
    """The size and the two amounts of each padded axis. A window's amounts are given as 0."""
    if not isinstance(site, PadSite):
        return [(size, 0, 0) for size in dims[2 if isinstance(site, WindowSite) else 0 :]]
    listed = site.pad.listed_axes
    return [
        (dims[a.index], *(a.constant or site.amounts[listed.index(a.index) :: len(listed)]))  # type: ignore[misc]
        for a in site.pad.axes
    ]
