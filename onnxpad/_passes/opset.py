"""Moves a skeleton to another opset, keeping all that does not have to change.

Pads are held back from onnx's converter, which refuses several kinds. They come out still spelled
for the old opset, and the rewrite pass then writes them for the new one.
"""

from __future__ import annotations

import onnx
import onnx.inliner
import onnx.version_converter

from onnxpad._analysis.inference import schema
from onnxpad._files import protos
from onnxpad._report import OnnxPadError, brief, printable

_HELD = "onnxpad.held"


class ConversionError(OnnxPadError):
    """The model cannot be moved to the opset."""


def convert(skeleton: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    model = protos.copy(skeleton)
    start = protos.opset(model)
    if start > onnx.defs.onnx_opset_version():
        raise ConversionError(
            f"The model's opset, {start}, is newer than the installed onnx knows."
        )
    try:
        if _changes(model, start, opset):
            if any(_changes(_alone(function), start, opset) for function in model.functions):
                model = onnx.inliner.inline_local_functions(model)
            _convert_main_graph(model, opset)
    except Exception as error:  # the converter's C++ asserts arrive as several types
        cause = brief(str(error).rpartition("failed: ")[2])
        raise ConversionError(f"onnx cannot convert the model to opset {opset}: {cause}") from None
    for owner in protos.importers(model):
        for entry in owner.opset_import:
            if not entry.domain:
                entry.version = opset
    for node in protos.nodes(model):
        if not node.domain and schema(node.op_type, opset) is None and schema(node.op_type, start):
            raise ConversionError(f"Opset {opset} has no {printable(node.op_type)}.")
    if model.ir_version >= 4:  # raising it from 3 would turn every weight into a default input
        needed = onnx.helper.OP_SET_ID_VERSION_MAP.get(("ai.onnx", opset), 0)
        model.ir_version = max(model.ir_version, needed)
    return model


def _alone(function: onnx.FunctionProto) -> onnx.ModelProto:
    return onnx.ModelProto(functions=[function])


def _changes(model: onnx.ModelProto, start: int, opset: int) -> bool:
    """Whether any op, Pad aside, differs between the opsets by more than the types it takes."""
    used = {node.op_type for node in protos.nodes(model) if not node.domain} - {"Pad"}
    return any(_meaning(op_type, start) != _meaning(op_type, opset) for op_type in used)


def _meaning(op_type: str, opset: int) -> object:
    found = schema(op_type, opset)
    if found is None:
        return None
    attributes = {name: a.default_value.SerializeToString() for name, a in found.attributes.items()}
    operands = [(p.name, p.option) for p in (*found.inputs, *found.outputs)]
    return found.doc, attributes, operands


def _convert_main_graph(model: onnx.ModelProto, opset: int) -> None:
    held = onnx.shape_inference.infer_shapes(model)
    for node in protos.nodes(held):
        if node.op_type == "Pad" and not node.domain:
            node.domain = _HELD
    held.opset_import.add(domain=_HELD, version=1)
    converted = onnx.version_converter.convert_version(held, opset)
    if protos.opset(converted) != opset:
        raise ValueError("the converter left the opset as it was")
    _graft(model.graph, converted.graph)


def _graft(graph: onnx.GraphProto, converted: onnx.GraphProto) -> None:
    """Take the converter's nodes into `graph`. It drops metadata, and adds shapes of its own."""
    before = {tuple(filter(None, node.output)): node for node in graph.node}
    nodes = []
    for new in converted.node:
        old = before.get(tuple(filter(None, new.output)))
        if old is not None and new.domain == _HELD:
            new = old  # noqa: PLW2901
        elif old is not None and old.op_type == new.op_type:
            inner = {a.name: a.g for a in old.attribute if a.HasField("g")}
            for attribute in new.attribute:
                if attribute.name in inner:
                    _graft(inner[attribute.name], attribute.g)
                    attribute.g.CopyFrom(inner[attribute.name])
            new.name, new.doc_string = old.name, old.doc_string
            if old.overload:
                new.overload = old.overload
            new.ClearField("metadata_props")
            new.metadata_props.extend(old.metadata_props)
        nodes.append(onnx.NodeProto.FromString(new.SerializeToString()))
    graph.ClearField("node")
    graph.node.extend(nodes)
    known = {tensor.name for tensor in graph.initializer}
    for tensor in converted.initializer:
        if tensor.name not in known:
            graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
