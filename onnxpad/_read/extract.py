"""Copies the nodes between two tensors into a model of their own, to be run apart."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from onnxpad._analysis.folding import FOLDABLE
from onnxpad._analysis.values import Facts
from onnxpad._read.constant_blocks import MOST_READ
from onnxpad._read.tracing import MOVES

_MOST_NODES = 2048


def extract(source: ir.Value, output: ir.Value, facts: Facts) -> bytes | None:
    """A serialised model from `x`, or None if the nodes need more than `source` and constants.

    Names follow from the structure, so that equal stretches give equal bytes.
    """
    graph = onnx.GraphProto(input=[onnx.ValueInfoProto(name="x")])
    names: dict[ir.Value | None, str] = {None: "", source: "x"}
    pending = [output]
    while pending and len(names) + len(pending) <= _MOST_NODES:
        value = pending[-1]
        node, name = value.producer(), f"v{len(names)}"
        if value in names:
            pending.pop()
        elif (array := facts.stored(value, MOST_READ)) is not None:
            names[value] = name
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        elif node is None or len(node.outputs) != 1 or not _is_plain(node):
            return None
        elif missing := [v for v in node.inputs if v is not None and v not in names]:
            pending += missing
        else:
            names[value] = name
            graph.node.add(
                op_type=node.op_type,
                domain=node.domain,
                input=[names[operand] for operand in node.inputs],
                output=[name],
                attribute=map(ir.serde.serialize_attribute, node.attributes.values()),
            )
    if pending:
        return None
    graph.output.add(name=names[output])
    imports = [onnx.helper.make_opsetid(*entry) for entry in facts.model.opset_imports.items()]
    return onnx.ModelProto(graph=graph, opset_import=imports).SerializeToString()


def _is_plain(node: ir.Node) -> bool:
    known = node.op_type in ("Pad", "Shape", *FOLDABLE, *MOVES)
    return known and not any(attribute.is_ref() for attribute in node.attributes.values())
