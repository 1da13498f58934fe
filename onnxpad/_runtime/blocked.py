"""Pads between convolutions without leaving onnxruntime's channel-blocked layout.

On the CPU, onnxruntime holds such tensors as [N, C/b, H, W, b] and converts them back and forth
around each Pad. In the graph that it has optimised, ReorderOutput, Pad and ReorderInput become
Reshape, a rank-5 Pad and Reshape. The block b belongs to this CPU, so the result is never saved.
"""

from __future__ import annotations

import functools
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxpad._analysis.values import has_axes
from onnxpad._edit.editor import Editor, int64s
from onnxpad._files import protos
from onnxpad._files.convert import all_nodes, to_ir, to_proto
from onnxpad._files.load import Source, load
from onnxpad._forms.choice import CUSTOM_OP, Form, build
from onnxpad._passes.rewrite import is_single_pad
from onnxpad._read.pads import Site
from onnxpad._read.survey import survey
from onnxpad._report import OnnxPadError
from onnxpad._runtime import providers
from onnxpad._targets import DEFAULT

_DOMAIN = "com.microsoft.nchwc"
_MOST_WEIGHT_BYTES = 10**9  # the weights are copied several times on the way


def open_blocked(source: Source, options: Any) -> Any:
    """A session, or None if there is nothing to gain or the graph is not as expected."""
    used = {node.op_type for node in protos.nodes(source.skeleton)}
    if (
        not {"Pad", "Conv"} <= used
        or options.graph_optimization_level.name not in ("ORT_ENABLE_ALL", "ORT_ENABLE_LAYOUT")
        or options.optimized_model_filepath
        or source.weights.total_bytes > _MOST_WEIGHT_BYTES
    ):
        return None
    try:
        block = block_size()
        optimised = _optimise(source, options)
        found = survey(_with_ranks(to_ir(optimised.skeleton)), optimised.weights)
        editor = Editor(found.facts)
        _pad_in_place(found.sites, editor, block)
        if not editor.changed:
            return None
        model = optimised.weights.embed(to_proto(editor.model))
        return providers.open_session(model, DEFAULT, options)
    except (OnnxPadError, OSError):
        return None


@functools.cache
def block_size() -> int:
    """ReorderInput rounds the channels up to it. Raises if this CPU has no blocked layout."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17, "{_DOMAIN}" : 1]>'
        f"g (float[1,4,1,1] x) => (float[1,?,1,1] y) {{ y = {_DOMAIN}.ReorderInput (x) }}"
    )
    options = providers.onnxruntime(DEFAULT).SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = providers.open_session(model.SerializeToString(), DEFAULT, options)
    return int(session.run(None, {"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1])


def _optimise(source: Source, options: Any) -> Source:
    """The user's own options are used, since they cannot be copied and may shape the graph."""
    before = options.enable_profiling, options.log_severity_level
    with tempfile.TemporaryDirectory(prefix="onnxpad-") as folder:
        path = Path(folder, "optimised.onnx")
        options.optimized_model_filepath = str(path)
        # It would warn that the saved graph suits only this CPU.
        options.enable_profiling, options.log_severity_level = False, 3
        try:
            providers.open_session(source.weights.embed(source.skeleton), DEFAULT, options)
        finally:
            options.optimized_model_filepath = ""
            options.enable_profiling, options.log_severity_level = before
        return load(path)


def _with_ranks(model: ir.Model) -> ir.Model:
    """onnx does not know these ops, and amounts can be followed only through a known rank."""
    for node in all_nodes(model):
        if _is(node, "ReorderOutput") and (output := node.outputs[0]).shape is None:
            output.dtype, output.shape = ir.DataType.FLOAT, ir.Shape([None] * 4)
    return model


def _pad_in_place(sites: list[Site], editor: Editor, block: int) -> None:
    pads = {site.last: site for site in sites if is_single_pad(site)}
    reorders: dict[ir.Node, None] = {}
    for site in pads.values():
        reorder = site.source.producer()
        if reorder is None or not _is(reorder, "ReorderOutput"):
            continue
        # Spare channels are zeroed by ReorderInput; without it, a NaN in one would spread.
        blocks, spare = divmod(reorder.attributes.get_int("channels") or 1, block)
        chain = _chain(site, pads)
        forms = [_blocked_form(link, editor) for link in chain]
        if spare or not chain or not all(forms):
            continue
        value = _reshape(reorder.inputs[0], [0, blocks, 0, 0, block], site.last, editor)
        for link, form in zip(chain, filter(None, forms), strict=True):
            value = editor.splice(form.model.graph, _inputs(link, value, editor), before=link.last)
        value = _reshape(value, [0, blocks * block, 0, 0], chain[-1].last, editor)
        for reader, _ in list(chain[-1].output.uses()):
            editor.bypass(reader, value)
        reorders[reorder] = None
    editor.finish()
    for reorder in reorders:  # with no spare channels, both tensors have the same shape
        [plain], [blocked] = reorder.outputs, reorder.inputs
        if blocked and not plain.is_graph_output():
            if all(reader.op_type == "Shape" for reader, _ in plain.uses()):
                editor.bypass(reorder, blocked)


def _is(node: ir.Node, op_type: str) -> bool:
    is_channels_last = node.domain == _DOMAIN and node.attributes.get_int("channels_last")
    return (node.domain, node.op_type) == (_DOMAIN, op_type) and not is_channels_last


def _chain(site: Site, pads: dict[ir.Node, Site]) -> list[Site]:
    """The pads from `site` on, if nothing but ReorderInput reads what they make."""
    chain = [site]
    while not chain[-1].output.is_graph_output() and (uses := list(chain[-1].output.uses())):
        if all(_is(reader, "ReorderInput") for reader, _ in uses):
            return chain
        if len(uses) > 1 or uses[0].node not in pads or uses[0].idx:
            break
        chain.append(pads[uses[0].node])
    return []


def _blocked_form(site: Site, editor: Editor) -> Form | None:
    pad, is_custom = site.pad, bool(site.last.domain)
    if pad.shape is None or len(pad.shape) != 4 or not pad.axes or has_axes(site.last):
        return None
    # Releases of onnxruntime differ on crops, and the outputs must stay what they were.
    if any(axis.index < 2 or (axis.may_crop and not is_custom) for axis in pad.axes):
        return None
    shape = (pad.shape[0], None, *pad.shape[2:], None)
    blocked = replace(pad, dtype=np.dtype(np.float32), shape=shape)
    return build(CUSTOM_OP if is_custom else "Pad", blocked, editor.facts.opset)


def _inputs(site: Site, x: ir.Value, editor: Editor) -> dict[str, ir.Value]:
    inputs = {"x": x} | ({"fill": site.fill} if site.fill else {})
    if not site.pad.is_fixed:  # the block's amounts are the batch's, which are zero
        order = editor.constant(int64s([0, 1, 2, 3, 0, 4, 5, 6, 7, 0]), site.last)
        operands = [site.last.inputs[1], order]
        inputs["amounts"] = editor.add("Gather", operands, before=site.last)
    return inputs


def _reshape(x: ir.Value | None, shape: list[int], before: ir.Node, editor: Editor) -> ir.Value:
    """A size of 0 keeps the input's. onnxruntime moves no data for a Reshape."""
    return editor.add("Reshape", [x, editor.constant(int64s(shape), before)], before=before)
