"""Runs the tiles of a plan and puts their outputs together, and holds a stream's history."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxpad._meaning.pad import Array
from onnxpad._meaning.tiles import Along, Cut, Run
from onnxpad._progress import Progress
from onnxpad._report import OnnxPadError, printable
from onnxpad._runtime.opened import Opened

Plan = Sequence[tuple[Cut, Sequence[Run]]]
"""The runs along each axis that is cut. A tile is one run of each."""

_Where = Sequence[tuple[Along, Sequence[Run], Run]]
"""For each of those axes that an output has: where it has it, all the runs, and the present one."""


def in_tiles(
    model: Opened, names: Sequence[str], feeds: Mapping[str, Array], plan: Plan, progress: Progress
) -> list[Any]:
    """An output that has none of the axes is that of the first tile."""
    tiles, results = list(itertools.product(*(runs for _, runs in plan))), []
    for number, runs in enumerate(tiles, 1):
        progress(f"Running tile {number} of {len(tiles)}")
        part, present = dict(feeds), list(zip(plan, runs, strict=True))
        for (cut, _), run in present:
            part |= {k: at.view(part[k], run.start, run.stop) for k, at in cut.inputs.items()}
        outputs = model({name: np.asarray(x, order="C") for name, x in part.items()})
        for index, (name, y) in enumerate(zip(names, outputs, strict=True)):
            where = [(at, every, run) for (cut, every), run in present if (at := cut.outputs[name])]
            for (cut, _), run in present:
                _require_length(name, y, cut, run)
            if number == 1:
                results.append(_allocate(y, where) if where else y)
            if where:
                _paste(name, y, results[index], where)
    return results


def _require_length(name: str, y: Array, cut: Cut, run: Run) -> None:
    """A runtime that places its windows otherwise than ONNX defines has another halo too."""
    if (along := cut.outputs[name]) and name in cut.shortfalls:
        wanted = (run.stop - run.start - cut.shortfalls[name]) / along.step
        if y.shape[along.axis : along.axis + 1] != (wanted,):
            raise OnnxPadError(
                f"The runtime gives the output '{printable(name)}' the shape {list(y.shape)}, "
                f"where ONNX defines {wanted} on axis {along.axis}. Run `onnxpad fix` first."
            )


def _allocate(y: Array, where: _Where) -> Array:
    """Room for what is kept of all the runs, given the output of the first."""
    shape = list(y.shape)
    for along, runs, run in where:
        end = y.shape[along.axis] + along.element(runs[-1].stop - run.stop + run.start)
        end = end if runs[-1].last is None else along.element(runs[-1].last)
        shape[along.axis] = max(end - along.element(run.first), 0)
    return np.empty(shape, y.dtype)


def _paste(name: str, y: Array, result: Array, where: _Where) -> None:
    for along, runs, run in where:
        own, whole = run.counted_from(run.start), run.counted_from(runs[0].first)
        y, result = along.view(y, own.first, own.last), along.view(result, whole.first, whole.last)
    if y.shape != result.shape:
        raise OnnxPadError(
            f"The tiles of the output '{printable(name)}' do not fit together: one gives "
            f"{list(y.shape)} for a place of {list(result.shape)}."
        )
    result[...] = y


def length_of(feeds: Mapping[str, Array], inputs: Mapping[str, Along]) -> int:
    """The length that these inputs cover. Raises unless it is the same for all."""
    sizes = {name: feeds[name].shape[along.axis] for name, along in inputs.items()}
    length, *others = {size * inputs[name].step for name, size in sizes.items()}
    if others:
        listed = ", ".join(f"'{printable(name)}' has {size}" for name, size in sizes.items())
        raise OnnxPadError(f"Inputs that are cut together do not cover the same length: {listed}.")
    return int(length)


class History:
    """`feeds` hold the part start:stop of a stream, which a later piece may still need."""

    def __init__(self, inputs: Mapping[str, Along]) -> None:
        self._inputs, self.feeds, self.start, self.stop = inputs, dict[str, Array](), 0, 0

    def add(self, feeds: dict[str, Array]) -> None:
        self.stop += length_of(feeds, self._inputs)
        for name, along in self._inputs.items():
            held = [self.feeds[name]] if self.feeds else []
            try:  # always a copy, since the caller may fill its buffer again
                feeds[name] = np.concatenate([*held, feeds[name]], along.axis)
            except ValueError:
                raise OnnxPadError(
                    f"A chunk of shape {list(feeds[name].shape)} does not continue the stream."
                ) from None
        self.feeds = feeds

    def forget_before(self, start: int) -> None:
        for name, along in self._inputs.items():
            self.feeds[name] = along.view(self.feeds[name], start - self.start, None)
        self.start = start
