"""Integers known only at run time, with the range that each must lie in.

Symbols are interned, so two computations of the same number give the same object.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from onnxpad._meaning.pad import LONGEST


@dataclass(frozen=True, eq=False)
class Symbol:
    """`op` is "length" for an axis, "unknown" for any other leaf, or a key of ARITHMETIC."""

    op: str
    low: int
    high: int
    from_data: bool
    operands: tuple[Integer, ...] = ()


Integer = int | Symbol


def _divide(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": operator.mod,
    "Max": max,
    "Min": min,
}


def bounds(value: Integer) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value.low, value.high)


def length() -> Symbol:
    return Symbol("length", 0, LONGEST, from_data=False)


def unknown(bits: int) -> Symbol:
    return Symbol("unknown", -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, from_data=True)


def from_data(value: Integer) -> bool:
    return isinstance(value, Symbol) and value.from_data


class Algebra:
    """Arithmetic on integers and symbols, as ONNX defines it for a signed type of `bits`."""

    def __init__(self) -> None:
        self._interned: dict[Hashable, Symbol] = {}

    def apply(self, op: str, a: Integer, b: Integer, bits: int) -> Integer:
        if (op in ("Add", "Sub") and b == 0) or (op in ("Mul", "Div") and b == 1):
            return a
        if (op, a) in (("Add", 0), ("Mul", 1)):
            return b
        if op == "Sub" and a is b:
            return 0
        span = _span(op, bounds(a), bounds(b))
        if span is None or span[0] < -(2 ** (bits - 1)) or span[1] >= 2 ** (bits - 1):
            # It may overflow or divide by zero, so nothing is known except what it equals.
            return self._interned.setdefault((op, a, b, bits), unknown(bits))
        if isinstance(a, int) and isinstance(b, int):
            return ARITHMETIC[op](a, b)
        if span[0] == span[1]:
            return span[0]
        return self._interned.setdefault(
            (op, a, b), Symbol(op, *span, from_data(a) or from_data(b), (a, b))
        )

    def narrow(self, value: Integer, bits: int) -> Integer:
        low, high = bounds(value)
        if -(2 ** (bits - 1)) <= low and high < 2 ** (bits - 1):
            return value
        return self._interned.setdefault(("Cast", value, bits), unknown(bits))


def _span(op: str, a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int] | None:
    if op in ("Div", "Mod") and b[0] <= 0 <= b[1]:
        return None
    if op == "Mod":
        return (0, b[1] - 1) if b[0] > 0 else (b[0] + 1, 0)
    corners = [ARITHMETIC[op](x, y) for x in a for y in b]
    return min(corners), max(corners)
