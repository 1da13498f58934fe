"""Lays a model out as one graph, in which each call and each settled branch has its own nodes."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnxpad._files.weights import Weights
from onnxpad._read.survey import Survey, survey
from onnxpad._report import OnnxPadError, brief


def flat_survey(model: ir.Model, weights: Weights) -> Survey:
    """This changes the model, which is then fit only to be read.

    An If is settled where its condition follows from fixed sizes, as that of torch's squeeze does.
    """
    try:
        if model.functions:
            InlinePass()(model)
    except ValueError as error:
        raise OnnxPadError(f"The model's functions cannot be inlined: {brief(error)}") from None
    while True:
        current, is_flat = survey(model, weights), True
        for node in [node for node in model.graph if (node.domain, node.op_type) == ("", "If")]:
            if (condition := current.facts[next(iter(node.inputs), None)].constant) is None:
                continue
            name = "then_branch" if condition.all() else "else_branch"
            branch = current.facts.attributes(node).get(name)
            if not isinstance(branch, ir.Graph) or branch.initializers:
                continue
            if len(branch.outputs) == len(node.outputs):
                _replace_by(branch, node, model.graph)
                is_flat = False
        if is_flat:
            return current


def _replace_by(branch: ir.Graph, node: ir.Node, graph: ir.Graph) -> None:
    nodes, ends = list(branch), [ir.node("Identity", [y], name=node.name) for y in branch.outputs]
    branch.outputs.clear()
    branch.remove(nodes)
    outputs = [end.outputs[0] for end in ends]
    ir.convenience.replace_nodes_and_values(
        graph, node, [node], nodes + ends, node.outputs, outputs
    )
