"""Folds a constant Pad into the `pads` of the convolutions or pooling that read it.

That is exact only if the op's own padding acts as the fill does: zero for Conv and AveragePool,
the zero point for an integer convolution, and the lowest value for MaxPool. See `refusal`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpad._analysis.values import Facts
from onnxpad._edit.editor import Editor, pad_label
from onnxpad._meaning.pad import Array, Mode, Pad, encode_fill
from onnxpad._passes.log import Fusion, Log
from onnxpad._passes.rewrite import is_single_pad
from onnxpad._read.describe import int_list
from onnxpad._read.pads import Site
from onnxpad._report import Finding

_POOLS = ("AveragePool", "MaxPool")
_INTEGER = ("ConvInteger", "QLinearConv")
_TAKERS = ("Conv", *_INTEGER, *_POOLS)


def fuse(sites: list[Site], editor: Editor, log: Log) -> list[Site]:
    """Returns the sites that remain."""
    return [site for site in sites if not _fuse(site, editor, log)]


def _fuse(site: Site, editor: Editor, log: Log) -> bool:
    facts, uses = editor.facts, site.output.uses()
    takers = [
        node for node, index in uses if node.op_type in _TAKERS and not (index or node.domain)
    ]
    if not takers or not is_single_pad(site) or site.pad.mode is not Mode.CONSTANT:
        return False
    label = pad_label(site.last)
    why = next(filter(None, (refusal(site.pad, node, facts) for node in takers)), None)
    if len(takers) < len(uses) or site.output.is_graph_output():
        why = why or "something else reads the padded tensor too"
    if why:
        cause = f"It is not folded into the {takers[0].op_type} after it, since {why}."
        log.unfused[label] = Finding("not-fused", "info", label, (), cause, "Nothing is wrong.")
        return False
    log.unfused.pop(label, None)
    log.record(site, "fused", f"Folded into the {takers[0].op_type} after it.")
    for node in takers:
        before = facts.attributes(node)
        changes = _changes(site.pad, node.op_type, before)
        kernel = int_list(before.get("kernel_shape")) or (facts[_weight(node)].shape or ())[2:]
        zero_point = _zero_point(node, facts)
        zero = 0 if zero_point is None else zero_point.item()
        fusion = Fusion(
            label, site.pad, node.op_type, tuple(kernel), zero, before, before | changes
        )
        log.fusions.append(fusion)
        editor.set_attributes(node, ir.convenience.convert_attributes(changes))
    editor.bypass(site.last, site.source)
    return True


def refusal(pad: Pad, node: ir.Node, facts: Facts) -> str | None:
    """Why the op's own padding would not be the same as `pad`, if it would not."""
    given = facts.attributes(node)
    if not pad.is_fixed or pad.fill is None:
        return "its amounts or its fill are not constant"
    if pad.shape is None or pad.dtype is None or 0 in pad.shape:
        return "its input is empty, or of unknown rank or type"
    if any(axis.index < 2 or axis.may_crop for axis in pad.axes):
        return "it crops, or pads the batch or the channels"
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        return "the op's attributes are set by the callers of its function"
    own = int_list(given.get("pads"))
    explicit = given.get("auto_pad", "NOTSET") == "NOTSET"
    if not explicit and (given["auto_pad"] != "VALID" or any(own)):
        return "the op works out its own padding from the size of its input"
    if "pads" in given and (len(own) != 2 * (len(pad.shape) - 2) or min(own) < 0):
        return "the op's own padding is malformed"
    if pad.fill != _neutral_fill(node, pad.dtype, facts):
        return "the op's own padding does not act as this fill does"
    return _pool_refusal(pad, node, given, facts.opset) if node.op_type in _POOLS else None


def _pool_refusal(pad: Pad, node: ir.Node, given: dict[str, Any], opset: int) -> str | None:
    kernel, total = int_list(given.get("kernel_shape")), _total(pad, given)
    if given.get("ceil_mode") or any(step != 1 for step in int_list(given.get("dilations"))):
        return "with ceil_mode or dilations, windows at the border would change"
    if 2 * len(kernel) != len(total) or any(p >= k for p, k in zip(total, kernel * 2, strict=True)):
        return "runtimes refuse pooling padding as large as the kernel"
    if total[: len(kernel)] != total[len(kernel) :]:
        return "runtimes disagree about uneven pooling padding"
    if any(value.name for value in node.outputs[1:]):
        return "the indices that it returns would change"
    if node.op_type == "AveragePool" and not given.get("count_include_pad"):
        if any(int_list(given.get("pads"))) or opset < 7:
            return "the op leaves its own padding out of the average"
    return None


def _neutral_fill(node: ir.Node, dtype: np.dtype[Any], facts: Facts) -> bytes | None:
    if node.op_type == "MaxPool":
        return encode_fill(np.array(np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf, dtype))
    zero_point = _zero_point(node, facts)
    return None if zero_point is None or zero_point.size != 1 else encode_fill(zero_point)


def _zero_point(node: ir.Node, facts: Facts) -> Array | None:
    """None if it is not constant."""
    if node.op_type in _INTEGER and len(node.inputs) > 2 and node.inputs[2] is not None:
        return facts[node.inputs[2]].constant
    return np.zeros(())


def _weight(node: ir.Node) -> ir.Value | None:
    return (*node.inputs, None, None, None)[3 if node.op_type == "QLinearConv" else 1]


def _total(pad: Pad, given: dict[str, Any]) -> list[int]:
    rank = len(pad.listed_axes)
    spatial = int_list([*pad.amounts[2:rank], *pad.amounts[rank + 2 :]])
    own = int_list(given.get("pads")) or [0] * len(spatial)
    return [a + b for a, b in zip(spatial, own, strict=True)]


def _changes(pad: Pad, op_type: str, given: dict[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {"pads": _total(pad, given)}
    if "auto_pad" in given:
        changes["auto_pad"] = "NOTSET"
    if op_type == "AveragePool":
        changes["count_include_pad"] = 1
    return changes
