"""Runs a module eagerly, and notes each thing that its Python code decides from a size.

Sizes are handed out as `Size`, an int that stays one through arithmetic, and that notes every
comparison and remainder with the line that asked for it:

    if x.shape[1] < 512:    ->    Event(value=16 - 512, goal=0, outcome=True)

It needs no source, and sees the same under either exporter.
"""

from __future__ import annotations

import functools
import math
import operator
import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

import onnxpad
from onnxpad.torch._pad import PADS

_OURS = tuple(os.path.dirname(str(package.__file__)) + os.sep for package in (torch, onnxpad))
_WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)

Kind = Literal["test", "remainder", "frozen", "pad"]


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class Key(NamedTuple):
    """The `turn`-th event of its kind on a line of the function that starts at `owner`."""

    kind: Kind
    line: Line
    owner: Line
    turn: int


@dataclass(frozen=True)
class Event:
    """The outcome may change where `value` reaches `goal`.

    At a "frozen" one, Python took a plain value that a tracer would keep. The outcome of a "pad" is
    those of its amounts that are plain.
    """

    outcome: object
    value: float = 0
    goal: float = 0


class Flag(int):
    """A truth that follows from sizes."""

    def __bool__(self) -> bool:
        _note("frozen", Event(bool(plain(self))))
        return bool(plain(self))

    def __or__(self, other: int) -> Flag:
        return Flag(plain(self) | plain(other))

    def __and__(self, other: int) -> Flag:
        return Flag(plain(self) & plain(other))


class Size(int):
    """Its arithmetic is added below."""

    __hash__ = int.__hash__

    def __bool__(self) -> bool:
        _note("test", Event(bool(plain(self)), plain(self)))
        _note("frozen", Event(bool(plain(self))))
        return bool(plain(self))

    def __int__(self) -> int:
        _note("frozen", Event(plain(self)))
        return int(plain(self))


class Ratio(float):
    """A float that follows from sizes."""

    __hash__ = float.__hash__

    def __int__(self) -> int:
        _note("frozen", Event(int(plain(self))))
        return int(plain(self))


def plain(number: Any) -> Any:
    if isinstance(number, Size | Flag):
        return int.__add__(number, 0)
    return float.__add__(number, 0.0) if isinstance(number, Ratio) else number


def followed(number: Any) -> Any:
    kinds: dict[type, type] = {int: Size, float: Ratio, bool: Flag}
    return kinds[type(number)](number) if type(number) in kinds else number


def _arithmetic(function: Callable[..., Any], *, is_reversed: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(isinstance(n, int | float) for n in operands):
            return NotImplemented
        numbers = [*map(plain, operands)][:: -1 if is_reversed else 1]
        result = function(*numbers)
        if function in (operator.mod, divmod):
            rest = -numbers[0] % numbers[1]
            _note("remainder", Event(not rest, numbers[0], numbers[0] + rest))
        elif function in (math.ceil, math.floor, math.trunc, round):
            _note("frozen", Event(result))
        return tuple(map(followed, result)) if function is divmod else followed(result)

    return method


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    def method(a: Any, b: Any) -> Any:
        if not isinstance(b, int | float):
            return NotImplemented
        outcome, watch = function(plain(a), plain(b)), _WATCH.get()
        owner = _note("test", Event(outcome, plain(a) - plain(b)))
        is_plain = not owner or not watch or watch.plain is None or owner in watch.plain
        return outcome if is_plain else Flag(outcome)

    return method


for _kind in (Size, Ratio):
    for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "divmod"):
        _function = getattr(operator, _name, divmod)
        setattr(_kind, f"__{_name}__", _arithmetic(_function))
        setattr(_kind, f"__r{_name}__", _arithmetic(_function, is_reversed=True))
    for _function in (operator.neg, operator.abs, math.ceil, math.floor, math.trunc, round):
        setattr(_kind, f"__{_function.__name__}__", _arithmetic(_function))
    for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
        setattr(_kind, f"__{_name}__", _comparison(getattr(operator, _name)))


def _note(kind: Kind, event: Event) -> Line | None:
    """Returns the function that asked, if it is the user's."""
    watch, frame = _WATCH.get(), sys._getframe(2)
    while kind == "pad" and frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    if watch is None or frame.f_code.co_filename.startswith(_OURS):
        return None
    line = Line(frame.f_code.co_filename, frame.f_lineno)
    watch.turns[kind, line] += 1
    watch.events[Key(kind, line, owner_of(frame), watch.turns[kind, line])] = event
    return owner_of(frame)


def owner_of(frame: FrameType) -> Line:
    return Line(frame.f_code.co_filename, frame.f_code.co_firstlineno)


class Watch(TorchFunctionMode):
    """Given `plain`, a comparison of sizes is a `Flag`, as in a trace, except in those functions.

    Each is named by its file and its first line.
    """

    def __init__(self, plain: Collection[Line] | None = None) -> None:
        super().__init__()
        self.plain = plain
        self.events: dict[Key, Event] = {}
        self.turns: Counter[object] = Counter()
        self.largest, self.empties = 1, 0

    def __enter__(self) -> Watch:
        self._undo = functools.partial(_WATCH.reset, _WATCH.set(self))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._undo()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in PADS:
            amounts = args[1] if len(args) > 1 else (kwargs or {}).get("pad", ())
            _note("pad", Event(tuple(n if type(n) is int else None for n in amounts)))
        elif func is torch.Tensor.__bool__:
            _note("frozen", Event(result))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
            self.empties += not result.numel()
        elif isinstance(result, torch.Size):
            return torch.Size(map(Size, result))
        elif func in (torch.Tensor.size, torch.Tensor.numel):
            return Size(result)
        return result
