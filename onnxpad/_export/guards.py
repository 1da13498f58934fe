"""The conditions on sizes that torch.export assumed, and sizes at which each does not hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch.export.graph_signature import InputKind

from onnxpad._export.axes import Axes, Lengths
from onnxpad._export.lines import is_a_users_file
from onnxpad._meaning.pad import Array
from onnxpad.torch._closed_forms import evaluator

_DRAWS = 4096
_LARGEST = 1 << 31  # elements of the inputs. No guard that holds up to there is looked into.


class Unreadable(Exception):
    """This release of torch does not show its guards where others did."""


@dataclass(frozen=True)
class Guard:
    """`place` is the line that torch names for it, or empty."""

    condition: Any
    place: str

    @property
    def is_a_remainder(self) -> bool:
        return any(
            "Mod" in type(part).__name__ for part in sympy.preorder_traversal(self.condition)
        )


class Guards:
    """Raises Unreadable."""

    def __init__(self, program: Any, axes: Axes) -> None:
        self._axes = axes
        try:
            self._symbols, environment = self._read_inputs(program)
            self._all = [] if environment is None else list(dict.fromkeys(_guards_of(environment)))
        except (AttributeError, KeyError, IndexError):
            raise Unreadable from None

    def broken(self) -> Iterator[tuple[Guard, list[Lengths] | None]]:
        """Each guard that fails at some size, with such sizes, the smallest first.

        The sizes are None if it holds a function that is not known here.
        """
        if not self._all:
            return
        lengths = _candidates(self._axes)
        evaluate = self._evaluator(lengths)
        for guard in self._all:
            if guard.condition.free_symbols <= self._symbols.keys():  # or it is about data
                try:
                    failing = lengths[~(evaluate(guard.condition) != 0)]
                except KeyError:
                    yield guard, None
                    continue
                if len(failing):
                    yield guard, [tuple(row) for row in failing.tolist()]

    def fails_at(self, guard: Guard, sizes: Sequence[Lengths]) -> list[Lengths]:
        holds = self._evaluator(np.array(sizes))(guard.condition) if sizes else ()
        return [lengths for lengths, is_held in zip(sizes, holds, strict=True) if not is_held]

    def _evaluator(self, lengths: Array) -> Any:
        values = {
            symbol: lengths[:, i].astype(float) * times + plus
            for symbol, (i, times, plus) in self._symbols.items()
        }
        return evaluator(values.__getitem__, len(lengths))

    def _read_inputs(self, program: Any) -> tuple[dict[Any, tuple[int, int, int]], Any]:
        """By symbol, the variable that it follows from and how; and the symbols' environment."""
        nodes = zip(program.graph.nodes, program.graph_signature.input_specs, strict=False)
        given = [node.meta.get("val") for node, spec in nodes if spec.kind is InputKind.USER_INPUT]
        symbols: dict[Any, tuple[int, int, int]] = {}
        environment = None
        for place in self._axes.places:
            if isinstance(size := given[place.leaf].shape[place.axis], torch.SymInt):
                environment, expression = size.node.shape_env, size.node._expr
                form = (place.times, place.plus) if expression.is_Symbol else (1, 0)
                symbols |= dict.fromkeys(expression.free_symbols, (place.variable, *form))
        return symbols, environment


def _guards_of(environment: Any) -> Iterator[Guard]:
    for guard in environment.guards:
        yield Guard(guard.expr, str(guard.sloc.framework_loc or "").partition(" in ")[0])
    for checks in environment.deferred_runtime_asserts.values():
        yield from (Guard(check.expr, _place(check.stack)) for check in checks)


def _place(stack: Any) -> str:
    outside = (frame for frame in reversed(stack.summary()) if is_a_users_file(frame.filename))
    return next((f"{frame.filename}:{frame.lineno}" for frame in outside), "")


def _candidates(axes: Axes) -> Array:
    """Sizes within the ranges, the smallest first: each length of one axis, and random ones."""
    rng, groups, example = np.random.default_rng(0), axes.groups(), np.array(axes.example)
    group_of = [
        next(g for g, group in enumerate(groups) if i in group) for i in range(len(example))
    ]
    run = np.arange(1, _DRAWS + 1)[:, None]
    far = np.floor(2 ** rng.uniform(12, 24, (_DRAWS, 1)))
    alone = [np.equal(group_of, g) for g in range(len(groups))]
    parts = [np.where(mask, each, example) for mask in (*alone, True) for each in (run, far)]
    for most in (16, 128, 128, 128, 1024):
        parts.append(rng.integers(1, most + 1, (_DRAWS, len(groups)))[:, group_of])
    lows, highs = zip(*((max(v.low, 1), v.high) for v in axes.variables), strict=True)
    lengths = np.unique(np.concatenate(parts).clip(lows, highs).astype(np.int64), axis=0)
    elements = axes.elements(tuple(lengths.astype(float).T))
    order = np.argsort(elements, kind="stable")
    return np.asarray(lengths[order][np.asarray(elements)[order] <= _LARGEST])
