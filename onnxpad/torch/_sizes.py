"""The dynamic axes of an export, the conditions that torch recorded on them, and sizes to try."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
import sympy
import torch
from torch.export.graph_signature import InputKind
from torch.utils import _pytree

from onnxpad.torch._subject import Subject

Sizes = dict[Any, int]

_FARTHEST = 256


@dataclass
class Axes:
    """`shapes` holds, by the index of an input, an expression for each of its sizes."""

    shapes: dict[int, list[Any]] = field(default_factory=dict)
    example: Sizes = field(default_factory=dict)
    names: dict[Any, str] = field(default_factory=dict)
    declared: dict[Any, tuple[float, float]] = field(default_factory=dict)
    conditions: list[Any] = field(default_factory=list)

    def add(self, index: int, name: str, example: torch.Tensor, shape: Sequence[Any]) -> None:
        self.shapes[index] = [sympy.Integer(n) if isinstance(n, int) else n for n in shape]
        for axis, size in enumerate(self.shapes[index]):
            if size.is_Symbol:
                self.example.setdefault(size, example.shape[axis])
                self.names.setdefault(size, f"{name}.shape[{axis}]")

    def shapes_at(self, sizes: Sizes) -> dict[int, list[int]]:
        return {i: [int(n.xreplace(sizes)) for n in shape] for i, shape in self.shapes.items()}

    def broken_by(self, sizes: Sizes) -> list[str]:
        """The recorded conditions that do not hold at these sizes, in words."""
        words = {symbol: sympy.Symbol(name) for symbol, name in self.names.items()}
        return [str(c.xreplace(words)) for c in self.conditions if _fails(c, sizes)]

    def trials(self) -> Iterator[Sizes]:
        """Sizes that break a condition; then a larger odd and even one, a multiple, a smaller."""
        found = [sizes for c in self.conditions for sizes in self._nearest_breaking(c)]
        found.sort(key=lambda sizes: sum(abs(n - self.example[s]) for s, n in sizes.items()))
        for symbol, n in self.example.items():
            found += (
                {**self.example, symbol: m} for m in (n + 1, n + 2, n + 8 - n % 8, n // 2 | 1)
            )
        found.append({symbol: n + 1 for symbol, n in self.example.items()})
        seen, most = [self.example], max(8 * self._elements(self.example), 1 << 20)
        for sizes in found:
            if sizes not in seen and self._is_allowed(sizes) and self._elements(sizes) <= most:
                seen.append(sizes)
                yield sizes

    def _nearest_breaking(self, condition: Any) -> Iterator[Sizes]:
        limits = [int(n) + step for n in condition.atoms(sympy.Integer) for step in (-1, 0, 1)]
        for symbol in sorted(condition.free_symbols, key=str):
            n = self.example[symbol]
            nearby = sorted({*limits, *range(n + 1, n + _FARTHEST)}, key=lambda m: abs(m - n))
            tried = ({**self.example, symbol: m} for m in nearby)
            breaking = (s for s in tried if self._is_allowed(s) and _fails(condition, s))
            yield from filter(None, [next(breaking, None)])

    def _is_allowed(self, sizes: Sizes) -> bool:
        """torch makes no promise for a size of 0 or 1 that the example does not have."""
        spans = ((self.declared.get(s, (2, math.inf)), s, n) for s, n in sizes.items())
        return all(max(low, 2) <= n <= high or n == self.example[s] for (low, high), s, n in spans)

    def _elements(self, sizes: Sizes) -> int:
        return sum(map(math.prod, self.shapes_at(sizes).values()))


def _fails(condition: Any, sizes: Sizes) -> bool:
    try:
        return not condition.xreplace({symbol: sympy.Integer(n) for symbol, n in sizes.items()})
    except (ZeroDivisionError, TypeError, AssertionError):
        return False


def of_onnx(subject: Subject, inputs: dict[int, onnx.ValueInfoProto]) -> Axes:
    """The TorchScript exporter names the dynamic axes, and records no conditions."""
    axes = Axes()
    for index, value in inputs.items():
        if isinstance(leaf := subject.leaves[index], torch.Tensor):
            dims = zip(value.type.tensor_type.shape.dim, leaf.shape, strict=False)
            shape = [sympy.Symbol(dim.dim_param) if dim.dim_param else n for dim, n in dims]
            axes.add(index, value.name, leaf, shape)
    return axes


def of_program(subject: Subject, program: Any, inputs: dict[int, onnx.ValueInfoProto]) -> Axes:
    axes, environment = Axes(), None
    nodes = zip(program.graph.nodes, program.graph_signature.input_specs, strict=False)
    given = [node.meta.get("val") for node, spec in nodes if spec.kind is InputKind.USER_INPUT]
    for index, value in inputs.items():
        if isinstance(leaf := subject.leaves[index], torch.Tensor):
            shape = [n if isinstance(n, int) else n.node.expr for n in given[index].shape]
            axes.add(index, value.name, leaf, shape)
            environment = given[index].fake_mode.shape_env
    for index, shape in axes.shapes.items():  # a size such as 4 * k, where no axis is k itself
        for size, n in zip(shape, subject.leaves[index].shape, strict=True):
            for symbol in size.free_symbols - axes.example.keys():
                axes.example[symbol] = int(sympy.solve(size - n, symbol)[0])
    # torch keeps the user's bounds and those that a branch implies in one range.
    dims = _pytree.tree_leaves(subject.options.get("dynamic_shapes"))
    dims += [dim.root for dim in dims if hasattr(dim, "root")]
    theirs = {getattr(dim, end, None) for dim in dims for end in ("min", "max")}
    for symbol, span in program.range_constraints.items():
        if symbol in axes.example:
            low, high = float(span.lower), float(span.upper)
            if not subject.is_program and low > 2 and low not in theirs:
                axes.conditions.append(symbol >= span.lower)
                low = 2
            if not subject.is_program and math.isfinite(high) and high not in theirs:
                axes.conditions.append(symbol <= span.upper)
                high = math.inf
            axes.declared[symbol] = low, high
    if environment is not None:
        deferred = (a for some in environment.deferred_runtime_asserts.values() for a in some)
        recorded = (guard.expr for guard in (*environment.guards, *deferred))
        axes.conditions += (c for c in recorded if set() < c.free_symbols <= axes.example.keys())
    return axes
