"""The one place that changes a graph."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxpad._analysis.folding import MOST_ELEMENTS, as_content
from onnxpad._analysis.inference import Fact, dims_of
from onnxpad._analysis.values import Facts
from onnxpad._files.convert import all_nodes, label, name_of, roots, subgraphs
from onnxpad._meaning.pad import Array

MARK = "/onnxpad/"
"""Every node that we add is named after its pad, then this, so that it can be traced back."""


def standing_for(name: str) -> str | None:
    """The name of the pad that a node of ours stands for."""
    return name.rpartition(MARK)[0] or None


def pad_label(node: ir.Node) -> str:
    return standing_for(label(node)) or label(node)


def tensor_of(array: Array, name: str) -> ir.TensorProtocol:
    if array.dtype == object:
        return ir.StringTensor(list(array.flat), shape=ir.Shape(array.shape), name=name)
    return ir.Tensor(array, name=name)


class Editor:
    """Edits keep every name that a user could rely on. Call `finish` after the last one."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.model = facts.model
        self.changed = False
        self._replaced: dict[ir.Value, ir.Value] = {}
        self._orphans: list[ir.Value] = []
        self._constants: dict[tuple[object, ...], ir.Value] = {}
        self._counts: dict[str, int] = {}
        self._names: set[str | None] = set()
        self._in_functions: set[ir.Graph] = set()
        for root in roots(self.model):
            for graph in (root, *root.subgraphs()):
                self._names.update(graph.initializers, (value.name for value in graph.inputs))
                for node in graph:
                    self._names.update((node.name, *(value.name for value in node.outputs)))
                if root is not self.model.graph:
                    self._in_functions.add(graph)

    def current(self, value: ir.Value) -> ir.Value:
        """What stands where `value` stood before the edits."""
        while value in self._replaced:
            value = self._replaced[value]
        return value

    def fresh_name(self, base: str) -> str:
        name = base
        while name in self._names:
            self._counts[base] = self._counts.get(base, 0) + 1
            name = f"{base}_{self._counts[base]}"
        self._names.add(name)
        return name

    def constant(self, array: Array, beside: ir.Node) -> ir.Value:
        """A constant that `beside` can read, shared within its graph."""
        graph = _graph_of(beside)
        data = (*array.flat,) if array.dtype == object else array.tobytes()
        key = (graph, array.dtype, array.shape, data)
        if key in self._constants:
            return self._constants[key]
        name = self.fresh_name("onnxpad_constant")
        tensor = tensor_of(array, name)
        # Below IR version 4 an initializer must be an input, but an early Constant is float only.
        old = self.model.ir_version < 4
        if graph in self._in_functions or (old and self.facts.opset >= 9):
            node = ir.node("Constant", [], {"value": tensor}, name=self.fresh_name(f"{name}_node"))
            value = node.outputs[0]
            value.name = name
            graph.insert_before(graph[0], node)
        else:
            value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
            if old:
                graph = self.model.graph
                graph.inputs.append(value)
            graph.register_initializer(value)
        content = as_content(array, tensor.dtype) if array.size <= MOST_ELEMENTS else None
        self.facts.learn(value, Fact(tensor.dtype, dims_of(array.shape), content))
        self._constants[key] = value
        return value

    def add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Iterable[ir.Attr] = (),
        *,
        before: ir.Node,
        domain: str = "",
        mark: str = MARK,
    ) -> ir.Value:
        name = self.fresh_name(f"{pad_label(before)}{mark}{op_type}")
        operands = [value and self.current(value) for value in inputs]
        node = ir.Node(domain, op_type, operands, attributes, name=name)
        node.outputs[0].name = self.fresh_name(f"{name}_output")
        _graph_of(before).insert_before(before, node)
        self.changed = True
        return node.outputs[0]

    def splice(self, form: ir.Graph, inputs: Mapping[str, ir.Value], before: ir.Node) -> ir.Value:
        """Copy the graph `form` in, with its inputs bound by name, and return its output."""
        copies = {value: inputs[str(value.name)] for value in form.inputs}
        for value in form.initializers.values():
            assert value.const_value is not None
            array = value.const_value.numpy()
            is_text = value.dtype == ir.DataType.STRING
            copies[value] = self.constant(array.astype(object) if is_text else array, before)
        for node in form:
            operands = [value and copies[value] for value in node.inputs]
            copies[node.outputs[0]] = self.add(
                node.op_type, operands, node.attributes.values(), before=before, domain=node.domain
            )
            if node.domain:
                self._import(node.domain, form.opset_imports[node.domain], before)
        return copies[form.outputs[0]]

    def replace(self, node: ir.Node, value: ir.Value) -> None:
        """Remove `node`, and let the newly added `value` take over its output and its name."""
        old = node.outputs[0]
        value.name, value.type, value.shape = old.name, old.type, old.shape
        value.doc_string = old.doc_string
        value.metadata_props.update(old.metadata_props)
        value.meta.update(old.meta)
        self.facts.learn(value, self.facts[old])
        producer = value.producer()
        assert producer is not None
        if producer.op_type == "Pad" and node.op_type == "Pad" and name_of(node):
            producer.name = node.name
        producer.doc_string = node.doc_string
        producer.metadata_props.update(node.metadata_props)
        self._redirect(node, value)

    def bypass(self, node: ir.Node, value: ir.Value) -> None:
        """Remove `node`, whose output is the same as the existing `value`."""
        value, old = self.current(value), node.outputs[0]
        if not old.is_graph_output():
            self._redirect(node, value)
            return
        producer = value.producer()
        if producer is None or producer.graph is not node.graph or value.is_graph_output():
            self.replace(node, self.add("Identity", [value], before=node))
            return
        value.name, value.type, value.shape = old.name, old.type, old.shape
        value.doc_string = old.doc_string
        self._redirect(node, value)

    def set_attributes(self, node: ir.Node, attributes: Iterable[ir.Attr]) -> None:
        for attribute in attributes:
            node.attributes[attribute.name] = attribute
        self.changed = True

    def rename(self, node: ir.Node, name: str) -> None:
        node.name = self.fresh_name(name)

    def move(self, node: ir.Node, before: ir.Node) -> None:
        _graph_of(before).insert_before(before, node)

    def call_a_copy(self, function: ir.Function, calls: Iterable[ir.Node]) -> None:
        """Give `calls` a copy of `function` to themselves."""
        copy = function.clone()
        taken = {other.name for other in self.model.functions.values()}
        stem = re.sub(r"_\d+$", "", function.name)
        copy.name = next(
            f"{stem}_{i}" for i in range(1, len(taken) + 2) if f"{stem}_{i}" not in taken
        )
        self.model.functions[copy.identifier()] = copy
        for call in calls:
            call.op_type = copy.name
        self.changed = True

    def finish(self) -> None:
        """Remove what the edits left unused, and nothing that was unused before."""
        # Asking who reads a value takes as long as it has readers, and a constant may have
        # thousands. So each value is asked once a round, and the constants only at the end.
        constants: dict[ir.Value, None] = {}
        while self._orphans:
            orphans, self._orphans = dict.fromkeys(self._orphans), []
            for value in orphans:
                if (node := value.producer()) is None or not node.inputs:
                    constants[value] = None
                else:
                    self._remove_if_unused(value)
        for value in constants:
            self._remove_if_unused(value)
        self._rename_duplicates()

    def _remove_if_unused(self, value: ir.Value) -> None:
        node = value.producer()
        if node is None:
            if value.is_initializer() and not value.is_graph_input() and _is_unused(value):
                assert value.graph is not None
                del value.graph.initializers[str(value.name)]
        elif node.graph is not None and all(map(_is_unused, node.outputs)):
            is_ours = not node.domain or node.op_type == "Pad"
            if is_ours and not any(True for _ in subgraphs(node)):
                self._remove(node)

    def _redirect(self, node: ir.Node, value: ir.Value) -> None:
        node.outputs[0].replace_all_uses_with(value, replace_graph_outputs=True)
        self._replaced[node.outputs[0]] = value
        self._remove(node)

    def _remove(self, node: ir.Node) -> None:
        self._orphans += filter(None, node.inputs)
        _graph_of(node).remove(node, safe=True)
        self.changed = True

    def _import(self, domain: str, version: int, user: ir.Node) -> None:
        self.model.opset_imports[domain] = version
        for function in self.model.functions.values() if user.graph in self._in_functions else ():
            if user.graph in (function.graph, *function.subgraphs()):
                function.opset_imports[domain] = version

    def _rename_duplicates(self) -> None:
        """onnxruntime refuses a graph in which two nodes have one name."""
        seen = set()
        for node in all_nodes(self.model):
            if name_of(node) and (node.graph, node.name) in seen:
                node.name, self.changed = self.fresh_name(name_of(node)), True
            seen.add((node.graph, node.name))


def _graph_of(node: ir.Node) -> ir.Graph:
    assert node.graph is not None
    return node.graph


def _is_unused(value: ir.Value) -> bool:
    return not value.uses() and not value.is_graph_output()


def int64s(values: Iterable[int]) -> Array:
    return np.array(list(values), np.int64)
