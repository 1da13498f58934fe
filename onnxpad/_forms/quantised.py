"""Keeps a form quantised, as a runtime's integer kernels need: a pair around every node."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnxpad._analysis.quantisation import DEQUANTISE, QUANTISE, Quantisation
from onnxpad._forms.catalogue import Form
from onnxpad._forms.small_graph import Builder
from onnxpad._read.describe import data_inputs, data_nodes


def with_pairs(form: Form, params: Quantisation) -> Form:
    """The pad's own input and output are between pairs already."""
    graph = form.model.graph
    moving = data_nodes([*graph], graph.outputs[0])
    if len(moving) == 1 or any(node.op_type == "Cast" for node in moving):
        return form
    b = Builder(graph.opset_imports[""])
    copies: dict[ir.Value | None, ir.Value] = {v: b.input(str(v.name)) for v in graph.inputs}
    copies |= {
        v: b.value(v.const_value.numpy()) for v in graph.initializers.values() if v.const_value
    }
    for node in graph:
        data = data_inputs(node) if node in moving else []
        operands = [
            b.op(DEQUANTISE, b.op(QUANTISE, copies[v], *params.operands), *params.operands)
            if v in data and v.name != "x"
            else copies.get(v)
            for v in node.inputs
        ]
        given = {name: attribute.value for name, attribute in node.attributes.items()}
        copies[node.outputs[0]] = b.op(node.op_type, *operands, domain=node.domain, **given)
    return replace(form, model=b.finish(copies[graph.outputs[0]]))
