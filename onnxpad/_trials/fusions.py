"""Runs a pad and the op after it, and the fused op, on whole numbers so that both are exact."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx

from onnxpad._meaning import pad as _padding
from onnxpad._meaning.pad import Array, decode_fill
from onnxpad._passes.log import Fusion
from onnxpad._trials.reference import Evaluator

_MOST_WORK = 1 << 22
_OPSET = 19


def fusion_matches(fusion: Fusion) -> bool | None:
    """None if even one window is too large to try."""
    pad, rng = fusion.pad, np.random.default_rng(0)
    assert pad.shape is not None and pad.dtype is not None and pad.fill is not None
    ones = (1,) * (len(pad.shape) - 2)
    kernel = [size or 3 for size in fusion.kernel or (None,) * len(ones)]
    steps = zip(
        kernel, *(fusion.before.get(n, ones) for n in ("dilations", "strides")), strict=True
    )
    sizes = [(size - 1) * dilation + stride + 2 for size, dilation, stride in steps]
    margins = np.reshape(fusion.after["pads"], (2, -1)).sum(0).tolist()
    if math.prod(map(sum, zip(sizes, margins, strict=True))) * math.prod(kernel) > _MOST_WORK:
        return None
    fill = decode_fill(pad.fill, pad.dtype).astype(np.float64)
    x = rng.integers(-9, 9, (1, 1, *sizes)).astype(np.float64)
    operands = []
    if fusion.op_type == "MaxPool":
        x += max(fill.item(), -99) + 9  # no element of the type is below the fill
    elif fusion.op_type != "AveragePool":
        operands = [rng.integers(1, 9, (1, 1, *kernel)).astype(np.float64)]
    amounts = [(axis.index, *axis.fixed) for axis in pad.axes if axis.fixed]
    padded = _padding.apply(x, pad.mode, amounts, fill)
    # An integer convolution is a Conv of its input less the zero point.
    op_type = "Conv" if operands else fusion.op_type
    apart = _run(op_type, fusion.before, padded - fusion.zero_point, *operands)
    return np.array_equal(apart, _run(op_type, fusion.after, x - fusion.zero_point, *operands))


def _run(op_type: str, attributes: dict[str, Any], *inputs: Array) -> Array:
    feeds = {f"input{index}": value for index, value in enumerate(inputs)}
    given = {name: value for name, value in attributes.items() if name != "group"}
    if given.get("auto_pad") == "VALID":  # the same, and onnx 1.20's Conv gets VALID wrong
        given["auto_pad"] = "NOTSET"
    graph = onnx.GraphProto(
        node=[onnx.helper.make_node(op_type, list(feeds), ["y"], **given)],
        input=[onnx.ValueInfoProto(name=name) for name in feeds],
        output=[onnx.ValueInfoProto(name="y")],
    )
    imports = [onnx.helper.make_opsetid("", _OPSET)]
    return Evaluator(onnx.ModelProto(graph=graph, opset_import=imports))(feeds)
