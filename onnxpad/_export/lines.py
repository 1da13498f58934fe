"""Lines of the user's code."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import sys
import warnings
from types import FrameType
from typing import NamedTuple

import numpy as np
import torch

import onnxpad

_TORCH, _ONNXPAD, _NUMPY = (
    os.path.dirname(str(package.__file__)) + os.sep for package in (torch, onnxpad, np)
)
# Code that only passes the user's call on.
_ON_THE_WAY = (
    _ONNXPAD,
    _NUMPY,
    *(_TORCH + name for name in ("_tensor", "overrides.py", "__init__.py")),
)


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    @property
    def text(self) -> str:
        """Empty if there is no source."""
        return linecache.getline(*self).strip()

    @property
    def only_raises(self) -> bool:
        """Whether it is the condition of an `assert`, or of an `if` that raises and has no else."""
        return self.number in _checks("".join(linecache.getlines(self.file)))


def line_of(frame: FrameType) -> Line:
    return Line(frame.f_code.co_filename, frame.f_lineno)


def owner_of(frame: FrameType) -> Line:
    """The first line of the frame's function."""
    return Line(frame.f_code.co_filename, frame.f_code.co_firstlineno)


def is_a_users_file(path: str) -> bool:
    return not path.startswith((_TORCH, _ONNXPAD))


def is_the_users(frame: FrameType) -> bool:
    return is_a_users_file(frame.f_code.co_filename)


def caller(*, through_layers: bool = False) -> FrameType | None:
    """The frame of the user's that asked for what is being done now.

    It is None if one of torch's own layers asked, unless those are to be looked through.
    """
    passing = (*_ON_THE_WAY, _TORCH) if through_layers else _ON_THE_WAY
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(passing):
        frame = frame.f_back
    return frame if is_the_users(frame) else None


@functools.lru_cache(maxsize=16)
def _checks(source: str) -> set[int]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # the file has changed since it was imported
        return set()
    tests = [node.test for node in nodes if isinstance(node, ast.Assert)]
    branches = (node for node in nodes if isinstance(node, ast.If) and not node.orelse)
    tests += (node.test for node in branches if isinstance(node.body[0], ast.Raise))
    return {n for test in tests for n in range(test.lineno, (test.end_lineno or 0) + 1)}
