"""Writes fixed sizes into a model, for the targets that take no others."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnxpad._analysis.values import Facts, axis_name
from onnxpad._edit.patch import Declaration


def inputs(model: ir.Model, lengths: Mapping[str, int]) -> Iterator[Declaration]:
    """`lengths` are by the names of the inputs' dynamic axes."""
    for value in model.graph.inputs:
        if value.shape is not None:
            shape = [
                n if isinstance(n, int) and n >= 0 else lengths.get(axis_name(value, axis), n)
                for axis, n in enumerate(value.shape)
            ]
            yield Declaration(value, None, ir.Shape(shape))


def outputs(facts: Facts) -> Iterator[Declaration]:
    """Declare the shape of each output that is now known."""
    for value in facts.model.graph.outputs:
        if (shape := facts[value].shape) and None not in shape:
            yield Declaration(value, None, ir.Shape(shape))
