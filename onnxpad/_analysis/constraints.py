"""Finds the lengths of a dynamic input at which the sizes inside the graph fit together.

d = Conv(x), stride 4      (n + 3) // 4
u = Resize(d) by 4         (n + 3) // 4 * 4
y = Add(x, u)              needs that to equal n, so n must be a multiple of 4
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpad._analysis import folding, sizes, symbols
from onnxpad._analysis.symbols import Integer, Symbol
from onnxpad._analysis.values import Facts
from onnxpad._files.convert import all_nodes
from onnxpad._meaning.pad import Array

ROUND_LENGTH = 2**8 * 3 * 5 * 7
"""A length that every usual stride divides."""

_LONGEST_PERIOD = 1024
_LENGTHS = np.arange(3 * _LONGEST_PERIOD)  # the first third may differ, as an axis of 1 broadcasts
_KEEP_THE_COUNT = ("Reshape", "SpaceToDepth", "DepthToSpace")


@dataclass(frozen=True)
class Constraint:
    """The node runs only if the two products are equal, or, if it `broadcasts`, if one is 1."""

    node: ir.Node
    left: tuple[Integer, ...]
    right: tuple[Integer, ...]
    broadcasts: bool = False

    def holds(self, value_of: Any) -> Any:
        """`value_of` gives an integer, or an array of them, for each factor."""
        a, b = (math.prod(1.0 * value_of(n) for n in side) for side in (self.left, self.right))
        return (a == b) | (self.broadcasts & ((a == 1) | (b == 1)))


@dataclass(frozen=True)
class AllowedLengths:
    """The `lengths` at which a graph runs. If it has a `period`, they repeat after that.

    `node` is the first that refuses some other length.
    """

    lengths: tuple[int, ...]
    period: int | None
    node: ir.Node

    @property
    def multiple(self) -> int | None:
        """The smallest number all of whose multiples are allowed, if there is one."""
        period, allowed = self.period or 0, set(self.lengths)
        divisors = (m for m in range(1, period + 1) if period % m == 0)
        return next((m for m in divisors if allowed.issuperset(range(0, period, m))), None)

    def __contains__(self, length: int) -> bool:
        return (length % self.period if self.period else length) in self.lengths

    def near(self, length: int, low: int, high: int) -> int:
        """The next allowed length from `low` to `high`, or the one before, or else `length`."""
        reach = self.period or max(length, self.lengths[-1])
        longer = range(length, min(length + reach, high) + 1)
        shorter = range(length, max(length - reach, low, 1) - 1, -1)
        return next((n for n in itertools.chain(longer, shorter) if n in self), length)


def constraints(facts: Facts) -> Iterator[Constraint]:
    """Those that are not met at every length by the very way in which the sizes are computed."""
    for node in all_nodes(facts.model):
        for constraint in (
            _of_node(node, facts) if not node.domain and facts.is_well_formed(node) else ()
        ):
            left, right = Counter(constraint.left), Counter(constraint.right)
            if left != right:
                sides = (tuple(side.elements()) for side in (left - right, right - left))
                yield Constraint(node, next(sides), next(sides), constraint.broadcasts)


def first_misfit(facts: Facts, lengths: Mapping[Symbol, int]) -> ir.Node | None:
    """The first node whose operands do not fit together, when the inputs have these lengths."""
    for each in constraints(facts):
        factors = (*each.left, *each.right)
        values = symbols.at(factors, lengths)
        if values and all(values) and not each.holds(dict(zip(factors, values, strict=True)).get):
            return each.node
    return None


def allowed_lengths(facts: Facts) -> dict[str, AllowedLengths]:
    """For each dynamic axis of the inputs that does not take every length, by its name.

    A node in a branch does not count, since the branch may be there for just those lengths.
    """
    if facts.is_static:
        return {}
    facts = Facts(facts.model, facts.weights) if facts.ranges else facts
    needed = [each for each in constraints(facts) if each.node.graph is facts.model.graph]
    names: dict[Integer, frozenset[str | None]] = defaultdict(frozenset)
    for symbol in symbols.in_order(n for each in needed for n in (*each.left, *each.right)):
        own = frozenset([] if symbol.operands else [symbol.name])
        names[symbol] = own.union(*(names[operand] for operand in symbol.operands))
    by_name = defaultdict(list)
    for each in needed:
        involved = frozenset().union(*(names[n] for n in (*each.left, *each.right)))
        for name in involved if None not in involved else ():
            by_name[str(name)].append((each, len(involved) == 1))
    allowed = {name: _solve(name, own) for name, own in sorted(by_name.items())}
    return {name: lengths for name, lengths in allowed.items() if lengths}


def _solve(name: str, needed: Sequence[tuple[Constraint, bool]]) -> AllowedLengths | None:
    """Try every length of one axis. Each constraint says whether that axis alone decides it."""
    known: dict[Integer, Any] = {}

    def given(leaf: Symbol) -> Any:
        return _LENGTHS if leaf.name == name else ROUND_LENGTH

    factors = [n for each, _ in needed for n in (*each.left, *each.right)]
    values = dict(zip(factors, symbols.evaluate(factors, given, known), strict=True))
    fits, blamed = _LENGTHS > 0, None
    for constraint, is_alone in needed:
        holds = np.broadcast_to(constraint.holds(values.__getitem__), _LENGTHS.shape)
        late = holds[_LONGEST_PERIOD:]
        # One that involves another axis and never holds asks for the two to be equal.
        if late.any() or is_alone:
            fits = fits & holds
            blamed = blamed or (None if late.all() else constraint.node)
    if blamed is None or not fits.any():
        return None
    late = fits[_LONGEST_PERIOD:]
    if not late.any():
        lengths = np.flatnonzero(fits).tolist()
        if lengths[0] == 1 and len(lengths) > 1:  # it may fit only by broadcasting
            del lengths[0]
        return AllowedLengths(tuple(lengths), None, blamed)
    if (period := _period(late)) is None:
        return None
    remainders = np.unique(_LENGTHS[_LONGEST_PERIOD:][late] % period)
    return AllowedLengths(tuple(remainders.tolist()), period, blamed)


def _period(pattern: Array) -> int | None:
    periods = range(1, _LONGEST_PERIOD + 1)
    return next((p for p in periods if np.array_equal(pattern[p:], pattern[:-p])), None)


def _of_node(node: ir.Node, facts: Facts) -> Iterator[Constraint]:
    op, operands = node.op_type, [facts[value].dims for value in node.inputs]
    if op == "Concat" or op in sizes.BROADCASTING:
        reversed_shapes = (dims[::-1] for dims in operands if dims is not None)
        columns = list(itertools.zip_longest(*reversed_shapes, fillvalue=1))[::-1]
        if op == "Concat" and columns:
            axis = facts.attributes(node).get("axis")
            del columns[axis % len(columns) if isinstance(axis, int) else slice(None)]
        for column in columns:
            lengths = [n for n in column if op == "Concat" or n != 1]
            yield from (Constraint(node, (lengths[0],), (n,), op != "Concat") for n in lengths[1:])
    elif operands and (dims := operands[0]) is not None:
        if op in _KEEP_THE_COUNT and (new := facts[node.outputs[0]].dims) is not None:
            yield Constraint(node, dims, new)
        elif op == "Squeeze" and facts.is_well_formed(node):
            contents = [facts[value].content for value in node.inputs]
            try:
                axes = folding.integers(
                    folding.operand(contents, 1, facts.attributes(node), "axes")
                )
                yield from [Constraint(node, (dims[axis],), (1,)) for axis in axes]
            except folding.CANNOT_FOLD:
                return
