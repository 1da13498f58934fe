"""Arithmetic on sizes that no tracer freezes.

A size that is being followed is a SymInt under dynamo, a tensor with no axis under TorchScript,
and a `Size` in an eager run.
"""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake

from onnxpad._export.thaw.gates import as_number
from onnxpad._export.watch import Flag, Ratio, Size, followed, plain
from onnxpad.torch._closed_forms import remainder_like, simplest

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def is_followed(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dim() == 0 and not is_fake(value)
    return isinstance(value, (*SYMBOLS, Size, Ratio, Flag))


def is_number(value: object) -> bool:
    return is_followed(value) or isinstance(value, int | float | np.number)


def is_truth(value: object) -> bool:
    is_tensor = isinstance(value, torch.Tensor) and value.dtype == torch.bool
    return is_tensor or isinstance(value, bool | Flag | torch.SymBool)


def truth(value: Any) -> Any:
    if isinstance(value, Size | Ratio):
        return Flag(bool(plain(value)))
    return value if is_truth(value) else value != 0 if is_followed(value) else bool(value)


def negated(value: Any) -> Any:
    if isinstance(value := truth(value), torch.Tensor):
        return value.logical_not()
    return Flag(not value) if isinstance(value, Flag) else torch.sym_not(value)


def select(gate: Any, a: Any, b: Any, *likely: Any) -> Any:
    """`a` where the gate holds, and `b` elsewhere. It may come to just one of `likely`."""
    if isinstance(gate, bool):
        return a if gate else b
    if a is b or not (is_followed(a) or is_followed(b) or a != b):
        return a
    if isinstance(gate, Flag) and not any(isinstance(n, torch.Tensor) for n in (a, b)):
        return followed(a if gate else b)
    if is_truth(a) and is_truth(b):
        return _either(_both(gate, a), _both(negated(gate), b))
    if not isinstance(gate, torch.SymBool):
        return torch.where(*map(_tensor, (gate, a, b)))
    # The product would do for them all, but sympy can reason no further from it.
    extremes = (functools.partial(function, a, b) for function in (torch.sym_max, torch.sym_min))
    chosen = b + as_number(gate) * (a - b)
    return simplest(chosen, a, b, *likely, *extremes, lambda: remainder_like(chosen, a, b))


def _both(a: Any, b: Any) -> Any:
    return b and a if isinstance(b, bool) else a & b


def _either(a: Any, b: Any) -> Any:
    a, b = (b, a) if isinstance(a, bool) else (a, b)
    return b or a if isinstance(b, bool) else a | b


def _tensor(number: Any) -> torch.Tensor:
    if isinstance(number, torch.Tensor):
        return number
    kind = torch.bool if is_truth(number) else torch.int64
    return torch.full((), plain(number), dtype=torch.float64 if isinstance(number, float) else kind)


def _extreme(name: str, *numbers: Any) -> Any:
    def of_two(a: Any, b: Any) -> Any:
        if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
            return getattr(torch, f"{name}imum")(_tensor(a), _tensor(b))
        if isinstance(a, SYMBOLS) or isinstance(b, SYMBOLS):
            return simplest(getattr(torch, f"sym_{name}")(a, b), a, b)
        result = getattr(builtins, name)(plain(a), plain(b))
        return followed(result) if is_followed(a) or is_followed(b) else result

    return functools.reduce(of_two, numbers)


greatest, least = (functools.partial(_extreme, name) for name in ("max", "min"))


def floor_divide(a: Any, b: Any) -> Any:
    """Both exporters write `//` as a division that rounds towards zero."""
    return (a - a % b) // b


def precise(number: Any) -> Any:
    """TorchScript computes with a size in float32, where Python uses float64."""
    return number.double() if isinstance(number, torch.Tensor) else number


def _whole(rounding: Callable[[Any], int], x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        is_cut = rounding is math.trunc and isinstance(x, SYMBOLS)
        return torch.sym_int(x) if is_cut else followed(rounding(x))
    if x.is_floating_point() and rounding is not math.trunc:
        x = getattr(torch, rounding.__name__)(x)
    return x.long()


def _float(x: Any) -> Any:
    if isinstance(x, SYMBOLS):
        return torch.sym_float(x)
    return x.double() if isinstance(x, torch.Tensor) else Ratio(plain(x))


def stand_in(function: object) -> Callable[..., Any] | None:
    """For a function that would make a plain number of a size, or choose by comparing."""
    table: dict[Any, Callable[..., Any]] = {
        builtins.max: greatest,  # looked up now, since torch.export puts its own in their place
        builtins.min: least,
        int: functools.partial(_whole, math.trunc),
        float: _float,
        bool: truth,
        divmod: lambda a, b: (floor_divide(a, b), operator.mod(a, b)),
        np.ceil: lambda x: _float(_whole(math.ceil, x)),
        np.floor: lambda x: _float(_whole(math.floor, x)),
        any: lambda *tests: functools.reduce(_either, map(truth, tests)),
        all: lambda *tests: negated(functools.reduce(_either, map(negated, tests))),
    }
    table |= {f: functools.partial(_whole, f) for f in (math.ceil, math.floor, math.trunc, round)}
    return next((ours for theirs, ours in table.items() if theirs is function), None)
