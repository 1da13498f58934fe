"""Proposes each form of a convolution or a pool that pads, after leaving it as it is."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxpad._analysis.values import Facts
from onnxpad._edit.patch import Operand, Patch, Piece
from onnxpad._forms import windows
from onnxpad._forms.catalogue import Form
from onnxpad._meaning.op import OF_THE_PLACE, Around, Op
from onnxpad._meaning.window import Window
from onnxpad._passes.amounts import scalar
from onnxpad._passes.context import leave
from onnxpad._read.site import WindowSite
from onnxpad._read.windows import zero_point


def propose(site: WindowSite, facts: Facts) -> Iterator[Patch]:
    yield leave(site)
    for name in windows.repairs():
        found = written(name, site.window, site.last, site.source, site.around, facts)
        if found is None or found[1] == site.ops:
            continue
        if name == windows.EXPLICIT:
            yield Patch(
                "restated", "Rewritten with explicit pads.", found[1], {site.last: found[0]}
            )
        else:
            why = f"Its padding is moved out: {name}."
            yield Patch("moved_out", why, found[1], {site.last: found[0]})


def written(
    name: str, window: Window, node: ir.Node, x: Operand, around: Around, facts: Facts
) -> tuple[Piece, tuple[Op, ...]] | None:
    """The form `name` of `window`, to read `x` and the other inputs of `node` in its place."""
    operands = facts.inputs(node)[1:]
    place = Around(around.traits & OF_THE_PLACE)
    form = windows.build(name, window, tuple(map(bool, operands)), facts.opset, place)
    return (piece(form, window, node, x, facts), form.ops) if form else None


def piece(form: Form, window: Window, node: ir.Node, x: Operand, facts: Facts) -> Piece:
    inputs: dict[str, Operand] = {"x": x}
    inputs |= {f"operand{i}": v for i, v in enumerate(facts.inputs(node)) if i and v}
    if form.reads("fill") and (point := zero_point(node, facts)):
        inputs["fill"] = scalar(point, window.dtype, facts)
    return form.piece(inputs, node)
