"""Puts the one border of a small model between pairs, as a quantiser would."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

SCALE = 0.0625


def between_pairs(model, dtype="uint8"):
    """Returns the model and the scale of its output. Inputs from -9 to 9 are in range."""
    model, zero = (
        onnx.ModelProto.FromString(model.SerializeToString()),
        130 - 128 * (dtype == "int8"),
    )
    graph = model.graph
    [node], numbers = graph.node, itertools.count()

    def constant(value, kind):
        name = f"quantised{next(numbers)}"
        graph.initializer.append(numpy_helper.from_array(np.array(value, kind), name))
        return name

    def pair(given, made, scale):
        operands = [constant(scale, "f4"), constant(zero, dtype)]
        return [
            helper.make_node("QuantizeLinear", [given, *operands], [f"{made}_q"], f"{made}_q"),
            helper.make_node("DequantizeLinear", [f"{made}_q", *operands], [made], f"{made}_d"),
        ]

    scale = 1.0 if "Conv" in node.op_type else 2 * SCALE
    nodes = pair("x", "a", 2 * SCALE)
    if "Conv" in node.op_type:
        weight = numpy_helper.to_array(graph.initializer.pop(0))
        operands = [constant(16 * weight, "i1"), constant(SCALE, "f4"), constant(0, "i1")]
        nodes.append(helper.make_node("DequantizeLinear", operands, ["w"], "weight"))
    node.input[0], node.output[0] = "a", "b"
    nodes += [onnx.NodeProto.FromString(node.SerializeToString()), *pair("b", "y", scale)]
    del graph.node[:]
    graph.node.extend(nodes)
    return model, scale
