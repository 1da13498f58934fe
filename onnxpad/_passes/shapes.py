"""Writes down the sizes that are now known, and drops declared ones that are stale.

A runtime folds Shape nodes by what `value_info` says, so a stale size can make a right graph wrong.
"""

from __future__ import annotations

import onnx_ir as ir

from onnxpad._analysis.symbols import Integer, Symbol
from onnxpad._analysis.values import Facts, is_pad
from onnxpad._files.convert import walk


def restore_shapes(facts: Facts) -> None:
    """Functions are left alone: what holds for today's callers is not part of their meaning."""
    graph = facts.model.graph
    values = [value for node in walk(graph) for value in node.outputs]
    if _any_stale(values, facts):
        for value in values:
            _forget_sizes(value, facts)
    for value in values:
        producer, fact = value.producer(), facts[value]
        assert producer is not None
        if fact.dtype is None or not (value.type or is_pad(producer)):
            continue
        if value.type is None and not any(isinstance(size, int) for size in fact.dims or ()):
            if not producer.domain:
                continue
        value.type = ir.TensorType(fact.dtype) if value.dtype != fact.dtype else value.type
        if fact.dims is not None:
            declared = [None] * len(fact.dims) if value.shape is None else list(value.shape)
            sizes = [
                n if isinstance(n, int) else d for n, d in zip(fact.dims, declared, strict=True)
            ]
            if value.shape is None or sizes != declared:
                value.shape = ir.Shape(sizes)


def has_stale_shapes(facts: Facts) -> bool:
    return _any_stale([value for node in walk(facts.model.graph) for value in node.outputs], facts)


def _any_stale(values: list[ir.Value], facts: Facts) -> bool:
    free = {
        size
        for value in facts.model.graph.inputs
        for size in facts[value].dims or ()
        if not isinstance(size, int)
    }
    inner = [v.shape for v in values if v.shape is not None and not v.is_graph_output()]
    # The mark of inputs that were made dynamic by hand, after the shapes were inferred.
    if free and len(inner) > 1 and all(shape.is_static() for shape in inner):
        if any(None in (facts[v].shape or ()) and v.shape and v.shape.is_static() for v in values):
            return True
    return any(_contradicts(value, facts[value].dims, free) for value in values)


def _contradicts(value: ir.Value, dims: tuple[Integer, ...] | None, free: set[Symbol]) -> bool:
    if value.shape is None or dims is None:
        return False
    return len(value.shape) != len(dims) or any(
        isinstance(declared, int) and declared >= 0 and declared != size
        for declared, size in zip(value.shape, dims, strict=True)
        if isinstance(size, int) or size in free
    )


def _forget_sizes(value: ir.Value, facts: Facts) -> None:
    dims = facts[value].dims
    if value.shape is not None and dims is not None:
        declared = list(value.shape) if len(value.shape) == len(dims) else [None] * len(dims)
        value.shape = ir.Shape([None if isinstance(size, int) else size for size in declared])
