"""`tiled`: runs a model in overlapping pieces, and keeps of each what the whole run would give."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxpad._api.halo import Axis, axes_of
from onnxpad._compare.inputs import Feeds, Inputs
from onnxpad._compare.machines import RunnerLike
from onnxpad._files.load import ModelLike, Source, load
from onnxpad._meaning.pad import Array
from onnxpad._meaning.tiles import Cut, Run
from onnxpad._progress import Progress
from onnxpad._read.halo import Felt
from onnxpad._report import OnnxPadError, printable
from onnxpad._runtime.opened import open_once
from onnxpad._runtime.tiles import History, Plan, in_tiles, length_of

_USUAL_TILE = 512
_TILES_PER_OVERLAP = 8


def tiled(
    model: ModelLike,
    *,
    tile: int | None = None,
    halo: int | None = None,
    target: str = "ort-cpu",
    runner: RunnerLike | None = None,
) -> Tiled:
    """Open a model to run it in tiles or as a stream, with no seam.

    Args:
        model: A path, an `onnx.ModelProto` or an `onnx_ir.Model`.
        tile: The most that one run is given along an axis, halo included. A fixed-size model is
            its own tile.
        halo: The overlap on each side, in place of the exact one. If it is less than that, the
            result has seams.
        target: ort-cpu, ort-cuda or ort-webgpu.
        runner: Runs each tile instead, as for `fix`. It is given the same path every time.

    Raises:
        OnnxPadError: The halo is unbounded and none is given, or the tile cannot hold it.
    """
    return Tiled(load(model), tile, halo, target, runner)


class Tiled:
    """A model that takes inputs of any size. Make one with `onnxpad.tiled`."""

    def __init__(
        self,
        source: Source,
        tile: int | None,
        halo: int | None,
        target: str,
        runner: RunnerLike | None,
        progress: Progress = lambda _: None,
    ) -> None:
        self._tile, self._halo = _count("tile", tile, 1), _count("halo", halo, 0)
        self.tile = self._tile or _USUAL_TILE
        self.axes, self._progress = axes_of(source), progress
        self.signature = _with_open_axes(source.skeleton, self.axes.values())
        self._refusals: dict[int, OnnxPadError] = {}
        sizes = [axis.fixed or 0 for axis in self.axes.values()]
        if self._tile and all(sizes) and self._tile < max(sizes):
            raise OnnxPadError(f"The model's size is fixed, so its tile is {max(sizes)}.")
        for position, axis in self.axes.items():
            try:
                self._cut(axis, axis.remainder)
            except OnnxPadError as refusal:
                # Such an axis may stay whole, as a spectrogram's frequencies do.
                self._refusals[position] = refusal
                if (self._tile and not axis.fixed) or len(self._refusals) == len(self.axes):
                    raise
        self._run = open_once(source, target, runner)

    def run(self, feeds: Mapping[str, Any]) -> list[Array]:
        """The outputs that the whole input would give, in the model's order.

        Raises:
            OnnxPadError: Tiles cannot be exact at this size, or the model fails on one.
        """
        arrays = self._checked(feeds)
        return self._in_tiles(arrays, [*self._plan(arrays, self.axes.values())])

    def stream(
        self, chunks: Iterable[Any], axis: int, feeds: Mapping[str, Any] | None = None
    ) -> Iterator[list[Array]]:
        """Yield the next piece of every output as soon as the chunks so far make it final.

        Args:
            chunks: Arrays that follow each other along `axis`, of any lengths. If several inputs
                have that axis, each chunk maps their names to arrays.
            feeds: The other inputs, which are not cut.

        Raises:
            OnnxPadError: As `run` does. Or, after the last chunk, the stream's length is one at
                which the model places its windows otherwise than the pieces so far assumed.
        """
        rank = next(iter(self.axes.values())).rank
        position = axis + rank if isinstance(axis, int) and axis < 0 else axis
        if position not in self.axes:
            known = " or ".join(map(str, self.axes))
            raise OnnxPadError(f"The stream's axis must be {known}, not {printable(axis)}.")
        streamed = self.axes[position]
        cut, tile = self._cut(streamed, streamed.remainder)
        is_limited = self._tile or streamed.fixed
        return self._stream(chunks, streamed, cut, tile if is_limited else None, feeds or {})

    def _stream(
        self, chunks: Iterable[Any], axis: Axis, cut: Cut, tile: int | None, rest: Mapping[str, Any]
    ) -> Iterator[list[Array]]:
        history, first = History(cut.inputs), 0

        def piece(cut: Cut, run: Run) -> list[Array]:
            others = self._plan(history.feeds, (a for a in self.axes.values() if a is not axis))
            return self._in_tiles(
                history.feeds, [(cut, [run.counted_from(history.start)]), *others]
            )

        for chunk in chunks:
            named = chunk if isinstance(chunk, Mapping) else {axis.name: chunk}
            history.add(self._checked({**rest, **named}))
            while True:
                start = cut.start_for(first, history.stop)
                stop = history.stop - (history.stop - axis.remainder) % cut.stride
                stop = min(stop, start + tile) if tile else stop
                if stop < (cut.fixed or cut.least) or (last := cut.last_for(stop)) <= first:
                    break
                yield piece(cut, Run(cut.start_for(first, stop), stop, first, last))
                first = last
                history.forget_before(cut.start_for(first, stop))
        if length := history.stop:
            axis.require_size(length)
            if not first:  # it is too short to have been cut
                yield self.run(history.feeds)
                return
            if self._halo is None:
                axis.require_usual_reach(length)
            cut = axis.cut(length % axis.stride, self._halo)
            start = max(cut.start_for(first, length), history.start)
            outputs = piece(cut, Run(start, length, first, None))
            if any(map(np.size, outputs)):
                yield outputs

    def _checked(self, feeds: Mapping[str, Any]) -> Feeds:
        given = Inputs(self.signature, feeds).given
        optional = {tensor.name for tensor in self.signature.graph.initializer}
        for value in self.signature.graph.input:
            if value.name not in given and value.name not in optional:
                raise OnnxPadError(f"The input '{printable(value.name)}' is not given.")
        return {name: np.asarray(x) for name, x in given.items()}

    def _cut(self, axis: Axis, remainder: int) -> tuple[Cut, int]:
        """How to cut an axis whose length has this remainder, and the length of a full tile."""
        cut = axis.cut(remainder, self._halo)
        smallest = cut.smallest_tile(remainder)
        most = cut.fixed or self._tile or max(_USUAL_TILE, _TILES_PER_OVERLAP * smallest)
        if most < smallest:
            raise OnnxPadError(
                f"A tile of {most} is too small along axis {axis.position}. With a halo of "
                f"{cut.before} before and {cut.after} after, and a stride of {cut.stride}, it must "
                f"be at least {smallest}."
            )
        return cut, most - (most - remainder) % cut.stride

    def _plan(self, feeds: Feeds, axes: Iterable[Axis]) -> Iterator[tuple[Cut, Sequence[Run]]]:
        """The runs along each axis that needs more than one."""
        for axis in axes:
            length = length_of(feeds, axis.inputs)
            if length == axis.fixed or (not axis.fixed and length <= self.tile):
                continue
            if refusal := self._refusals.get(axis.position):
                if axis.fixed:
                    raise refusal
                continue
            axis.require_size(length)
            if self._halo is None and not isinstance(axis.felt(length % axis.stride), Felt):
                axis.require_usual_reach(length)
            cut, tile = self._cut(axis, length % axis.stride)
            yield cut, list(cut.runs(length, tile))

    def _in_tiles(self, feeds: Feeds, plan: Plan) -> list[Array]:
        names = [value.name for value in self.signature.graph.output]
        return in_tiles(self._run, names, feeds, plan, self._progress)


def _count(name: str, value: Any, least: int) -> int | None:
    if value is not None and (not isinstance(value, numbers.Integral) or value < least):
        raise OnnxPadError(
            f"{name} must be a whole number from {least} on, not {printable(value)}."
        )
    return None if value is None else int(value)


def _with_open_axes(model: onnx.ModelProto, axes: Iterable[Axis]) -> onnx.ModelProto:
    """The model's inputs and outputs alone, with the axes that can be cut made dynamic."""
    graph = onnx.GraphProto(input=model.graph.input, output=model.graph.output)
    inputs = {value.name: value.type.tensor_type.shape.dim for value in graph.input}
    defaults = (tensor.name for tensor in model.graph.initializer if tensor.name in inputs)
    graph.initializer.extend(onnx.TensorProto(name=name) for name in defaults)
    for axis in axes:
        for name, along in axis.inputs.items():
            inputs[name][along.axis].dim_param = axis.dim(along)
    return onnx.ModelProto(graph=graph)
