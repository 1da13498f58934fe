"""What the rewritten code calls at each decision. Only a thawed one differs from Python's own."""

from __future__ import annotations

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from onnxpad._export.thaw import numbers
from onnxpad._export.thaw.arms import UNSET, Arm, joined
from onnxpad._export.thaw.numbers import is_followed
from onnxpad._export.watch import Line, plain


@dataclass(frozen=True, order=True)
class Decision:
    """A place in the source. `what` is "if", "and", "or", "not", "//", or a function's name."""

    line: Line
    column: int
    what: str
    last_line: int


class Decisions:
    """`seen` holds what each came to in an eager run, whenever that followed from a size."""

    def __init__(self, thawed: Collection[Decision] = ()) -> None:
        self.thawed = thawed
        self.seen: dict[Decision, list[object]] = defaultdict(list)

    def _acts(self, decision: Decision, *operands: Any) -> bool:
        return decision in self.thawed and any(map(is_followed, operands))

    def _note(self, decision: Decision, outcome: Callable[[], Any], *operands: Any) -> None:
        if any(map(is_followed, operands)) and _is_eager():
            found = outcome()
            self.seen[decision].append(found.item() if torch.is_tensor(found) else plain(found))

    def branch(
        self, decision: Decision, test: Any, names: Sequence[str], scope: Mapping[str, Any]
    ) -> Branch:
        self._note(decision, lambda: bool(test), test)
        gate = numbers.truth(test) if self._acts(decision, test) else bool(test)
        return Branch(gate, [scope.get(name, UNSET) for name in names])

    def choice(self, decision: Decision, test: Any, *arms: Callable[[], Any]) -> Any:
        """`a if test else b`."""
        branch = self.branch(decision, test, (), {})
        for side in branch.sides:
            with branch.arm(side):
                branch.keep(arms[not side]())
        return branch.after()[0]

    def logic(self, decision: Decision, first: Any, rest: Callable[[], Any]) -> Any:
        """`first and rest`, or `first or rest`."""
        is_or = decision.what == "or"
        self._note(decision, lambda: bool(first), first)
        if not self._acts(decision, first):
            return first if bool(first) is is_or else rest()
        gate, second = numbers.truth(first), rest()
        if numbers.is_truth(first) or not numbers.is_number(second) or numbers.is_truth(second):
            first, second = is_or, numbers.truth(second)
        return numbers.select(gate, *((first, second) if is_or else (second, first)))

    def negation(self, decision: Decision, test: Any) -> Any:
        self._note(decision, lambda: bool(test), test)
        return numbers.negated(test) if self._acts(decision, test) else not test

    def floor_division(self, decision: Decision, a: Any, b: Any) -> Any:
        if not (numbers.is_number(a) and numbers.is_number(b)):
            return a // b
        self._note(decision, lambda: a // b if a < 0 else 0, a, b)
        return numbers.floor_divide(a, b) if self._acts(decision, a, b) else a // b

    def precise(self, decision: Decision, number: Any) -> Any:
        """An operand of `/`, or of a product with a float, on its way to being rounded."""
        return numbers.precise(number) if self._acts(decision, number) else number

    def call(self, decision: Decision, function: Any, *given: Any) -> Any:
        if (ours := numbers.stand_in(function)) is None:
            return function(*given)
        operands = given
        if decision.what in ("max", "min", "any", "all") and len(given) == 1:
            if isinstance(given[0], torch.Tensor):
                return function(*given)
            given = (operands := tuple(given[0]),)
        takes = len(operands) == 1 or decision.what not in ("round", "int")
        if not takes or not all(map(numbers.is_number, operands)):
            return function(*given)
        if self._acts(decision, *operands):
            return ours(*operands)
        self._note(decision, lambda: function(*given), *operands)
        # So that what is decided from it later is still seen to follow from a size.
        is_watched = _is_eager() and not self.thawed and any(map(is_followed, operands))
        return ours(*operands) if is_watched else function(*given)


def _is_eager() -> bool:
    return not torch._C._is_tracing() and not torch.compiler.is_compiling()


class Branch:
    """One run of an `if`. With a gate that is a plain truth, only that side is run."""

    def __init__(self, gate: Any, before: Sequence[Any]) -> None:
        self._gate, self._before = gate, before
        self.sides = [gate] if isinstance(gate, bool) else [True, False]
        self._arms: list[Arm] = []
        self._results: list[Sequence[Any]] = []

    def before(self) -> Iterator[Any]:
        """The variables that the arms set. Neither may see the other's changes to a list."""
        is_both = len(self.sides) > 1
        return (copy.copy(v) if is_both and isinstance(v, list) else v for v in self._before)

    def arm(self, side: bool) -> contextlib.AbstractContextManager[Any]:
        if len(self.sides) == 1:
            return contextlib.nullcontext()
        self._arms.append(Arm(self._gate if side else numbers.negated(self._gate)))
        return self._arms[-1]

    def keep(self, *values: Any) -> None:
        self._results.append(values)

    def after(self) -> Sequence[Any]:
        if len(self.sides) == 1:
            return self._results[0]
        return [joined(self._gate, self._arms, a, b) for a, b in zip(*self._results, strict=True)]
