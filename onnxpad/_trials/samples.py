"""The sizes at which a cut is run, and the values that it is fed.

Sizes are drawn for the axes that all others follow from, so each sample could occur in the model.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxpad._analysis import symbols
from onnxpad._analysis.symbols import Integer, Symbol
from onnxpad._meaning.pad import Array, Mode
from onnxpad._read.site import PadSite, Site, WindowSite
from onnxpad._trials.cut import CannotExtract, Cut, Dims, PlaceholderWeight

MOST_ELEMENTS = 1 << 24
"""Verification allocates no larger tensor."""

_COMFORTABLE = 1 << 21  # elements; a fixed size is cut down to this where the nodes allow
_MOST_WORK = 1 << 31  # multiplications
_MOST_SAMPLES = 8
_TURNS = np.unique([*range(1024), *(int(1.3**i) + j for i in range(26, 60) for j in range(4))])
_AMOUNTS = np.array([1, 2, 0, 3, 1, -1, 2])


@dataclass(frozen=True)
class Point:
    """One choice of sizes. If `short`, some amount is oversize, which a runtime may refuse.

    `length` is that of the model's inputs, if they decide the sizes.
    """

    turn: int
    short: bool = False
    length: int | None = None


Feed = tuple[tuple[int, ...], tuple[int, ...] | None]
"""The shape of an input, and its elements if it holds amounts."""


def noise(shape: tuple[int, ...], dtype: np.dtype[Any], rng: np.random.Generator) -> Array:
    if dtype.kind == "O":
        return np.asarray(rng.integers(0, 10**6, shape)).astype(str).astype(object)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.asarray(
            rng.integers(max(limits.min, -(2**24)), min(limits.max, 2**24), shape), dtype
        )
    return np.asarray(rng.standard_normal(shape, np.float32) * np.float32(4)).astype(dtype)


def values(dtype: np.dtype[Any], feed: Feed) -> Array:
    """Floats lie mostly below zero, so that a stray zero shows in a MaxPool."""
    shape, content = feed
    if content is not None:
        return np.array(content, dtype).reshape(shape)
    x = noise(shape, dtype, np.random.default_rng(shape))
    return np.asarray(x - 4 + 1 / 3, dtype) if dtype.kind == "f" else x


def for_graph(graph: onnx.GraphProto, length: int) -> dict[str, Array]:
    """Inputs for one node whose meaning we do not know. Integers are small, to serve as indices."""
    feeds, rng = {}, np.random.default_rng(length)
    for value in graph.input:
        tensor = value.type.tensor_type
        shape = tuple(d.dim_value if d.HasField("dim_value") else length for d in tensor.shape.dim)
        if math.prod(shape) > MOST_ELEMENTS:
            raise CannotExtract("it is too large to run apart")
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        is_index = dtype.kind in "iu" and dtype.itemsize >= 4
        feeds[value.name] = (
            np.asarray(rng.integers(0, 2, shape), dtype) if is_index else noise(shape, dtype, rng)
        )
    return feeds


def filled(blank: PlaceholderWeight) -> Array:
    rng = np.random.default_rng(blank.shape)
    if blank.role in ("scale", "output scale"):  # so that a quantised output is not saturated
        scale = 1 if blank.role == "scale" else 4 * math.sqrt(blank.fan_in)
        return np.full(blank.shape, scale, blank.dtype)
    steps = rng.integers(0, 4, blank.shape, np.int8)
    if blank.dtype.kind in "iu":
        return (steps if blank.dtype.kind == "u" else steps - 2 + (steps > 1)).astype(blank.dtype)
    return np.asarray((steps - np.float32(1.5)) / 4, blank.dtype)


class Sampler:
    """For one site. `cut` is the site unpatched, and `least` the length that a patch needs."""

    def __init__(self, site: Site, dims: Dims, cut: Cut, least: int) -> None:
        self._site, self.dims, self._cut = site, dims, cut
        self._least = max(least, getattr(site, "min_length", None) or 0)
        self._axes = _padded_axes(site, dims)
        self._driving = symbols.leaves(n for three in self._axes for n in three)
        spatial = symbols.leaves(n for _, sizes in cut.windows for n in sizes[2:])
        self._fixed = {
            leaf: 2 for leaf in symbols.leaves(dims) if leaf not in (*self._driving, *spatial)
        }
        for window, sizes in cut.windows:
            if isinstance(sizes[1], Symbol) and window.op.endswith(
                ("Conv", "Transpose", "Integer")
            ):
                weight, groups = window.weight or (None, None), window.get("group", 1)
                channels = weight[0] if window.op == "ConvTranspose" else (weight[1] or 1) * groups
                self._fixed[sizes[1]] = channels or groups
        self._smaller = self._shrunk()
        self._known: dict[Integer, Any] = {}

    @property
    def is_shrunk(self) -> bool:
        return bool(self._smaller)

    @functools.cached_property
    def points(self) -> list[Point]:
        """The ordinary sizes first. Raises CannotExtract if there are none."""
        axes = [np.array(self._at(three)) for three in self._axes]
        valid, short = self._fits(), np.zeros(len(_TURNS), bool)
        mode = self._site.pad.mode if isinstance(self._site, PadSite) else None
        for (size, begin, end), (symbol, _, _) in zip(axes, self._axes, strict=True):
            left = size + np.minimum(begin, 0) + np.minimum(end, 0)
            is_dynamic = isinstance(symbol, Symbol)
            valid &= (size + begin + end >= is_dynamic) & (size >= is_dynamic * max(self._least, 1))
            reach = 0 if mode is Mode.CONSTANT else np.maximum(np.maximum(begin, end), 2)
            short |= (left <= reach) & (is_dynamic or np.ptp(begin) + np.ptp(end) > 0)
        rows = np.concatenate([np.zeros((1, len(_TURNS)), int), *axes]).T
        _, firsts = np.unique(rows[valid], axis=0, return_index=True)
        kinds: dict[tuple[object, ...], list[int]] = {}
        for i in np.flatnonzero(valid)[np.sort(firsts)][:128].tolist():
            kinds.setdefault((bool(short[i]), *np.sign(rows[i]).tolist()), []).append(i)
        if (valid & ~short).any():
            kinds.setdefault((False,), [int(np.argmax(valid & ~short))])
        strides = (span.stride for window, _ in self._cut.windows for span in window.spans)
        count = min(max([2, *strides]), 4)
        chosen = {
            i
            for kind, alike in kinds.items()
            for i in ([alike[0], alike[-1]] if kind[0] else alike[:count])
        }
        if not chosen:
            raise CannotExtract("it is too large to run apart")
        named = self._driving if all(leaf.name for leaf in self._driving) else []
        points = [
            Point(
                turn, bool(short[i]), max((self._leaf(leaf, turn) for leaf in named), default=None)
            )
            for i in sorted(chosen)
            for turn in [int(_TURNS[i])]
        ]
        ordinary = [point for point in points if not point.short][: _MOST_SAMPLES - 2]
        return (ordinary + [point for point in points if point.short])[:_MOST_SAMPLES]

    def feeds(self, cut: Cut, point: Point) -> tuple[Feed, ...]:
        at = np.searchsorted(_TURNS, point.turn)

        def numbers(values: Sequence[Integer]) -> tuple[int, ...]:
            return tuple(int(each[at]) for each in self._at(values))

        return tuple(
            (self.shape(numbers(x.dims)), None if x.content is None else numbers(x.content))
            for x in cut.inputs
        )

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """That of an input, cut down if the site is too large."""
        is_source = len(shape) == len(self.dims)
        return tuple(self._smaller.get((i, n), n) if is_source else n for i, n in enumerate(shape))

    def _leaf(self, leaf: Symbol, turn: Any) -> Any:
        place = self._driving.index(leaf) if leaf in self._driving else 0
        if leaf.op != "length":
            number = _AMOUNTS[(turn + 3 * place + turn // 7 * place) % len(_AMOUNTS)]
        elif leaf in self._fixed:
            number = self._fixed[leaf]
        else:  # the axes of several inputs may have to be equal, for a reason that we do not see
            number = leaf.low + turn + place * (len(self._cut.inputs) == 1)
        low, high = max(leaf.low, -(2**31)), min(leaf.high, 2**31)
        if isinstance(number, np.ndarray):
            return np.minimum(np.maximum(number, low), high)
        return min(max(int(number), low), high)

    def _at(self, values: Sequence[Integer]) -> list[Array]:
        found = symbols.evaluate(values, lambda leaf: self._leaf(leaf, _TURNS), self._known)
        return [n if isinstance(n, np.ndarray) else np.full(len(_TURNS), n) for n in found]

    def _fits(self) -> Array:
        """At which turns every window has room, and no tensor is too large."""
        valid = np.ones(len(_TURNS), bool)
        saved = math.prod(new / old for (_, old), new in self._smaller.items())
        for dims in {*(x.dims for x in self._cut.inputs), *self._cut.tensors}:
            sizes = np.array(self._at(dims), float).reshape(len(dims), len(_TURNS))
            valid &= np.maximum(sizes, 1).prod(0) * saved <= MOST_ELEMENTS
        for x in self._cut.inputs:
            for size, lengths in zip(x.dims, self._at(x.dims), strict=True):
                valid &= lengths >= isinstance(size, Symbol)
        for window, dims in self._cut.windows:
            for span, lengths in zip(window.spans, self._at(dims[2:]), strict=True):
                valid &= (span.size is not None) | (lengths >= span.reach + span.stride)
        are_small = all(math.prod(blank.shape) <= MOST_ELEMENTS for blank in self._cut.blanks)
        return valid & are_small

    def _shrunk(self) -> dict[tuple[int, int], int]:
        """By axis and fixed size, a smaller one with the same remainder by every stride."""
        fixed = {i: n for i, n in enumerate(self.dims) if isinstance(n, int)}
        spans = [span for window, _ in self._cut.windows for span in window.spans]
        step = math.lcm(*(span.stride for span in spans))
        amounts = [abs(n) for _, *pair in self._axes for n in pair if isinstance(n, int)]
        floor = 2 * max([1, *amounts, *(span.reach + span.stride for span in spans)]) + 2
        taps = max(
            (math.prod(blank.shape) // max(fixed.get(1, 1), 1) for blank in self._cut.blanks),
            default=0,
        )
        most = min(_COMFORTABLE, _MOST_WORK // max(taps, 1))
        sizes = dict(fixed)
        while math.prod(sizes.values()) > most:
            free = [
                i for i, n in sizes.items() if n >= 2 * (floor + step) and not (spans and i == 1)
            ]
            if not free:
                break
            largest = max(free, key=sizes.__getitem__)
            sizes[largest] -= sizes[largest] // 2 // step * step
        return {(i, fixed[i]): n for i, n in sizes.items() if n != fixed[i]}


def source_dims(site: Site) -> Dims:
    """Made up, if even the rank is unknown."""
    if site.sizes is not None:
        return site.sizes
    if isinstance(site, WindowSite):
        rank = len(site.window.shape)
    elif isinstance(site, PadSite):
        indices = [0, *(axis.index for axis in site.pad.axes)]
        rank = len(site.pad.shape or ()) or max(indices) - min(indices) + 1
    else:
        raise CannotExtract("its rank is not known")
    return tuple(symbols.length() for _ in range(rank))


def _padded_axes(site: Site, dims: Dims) -> list[tuple[Integer, Integer, Integer]]:
    """The size and the amounts of each. A window has room by itself, and needs no amounts."""
    if not isinstance(site, PadSite):
        return [(size, 0, 0) for size in dims[2 if isinstance(site, WindowSite) else 0 :]]
    listed = site.pad.listed_axes
    return [
        (dims[a.index], *(a.constant or site.amounts[listed.index(a.index) :: len(listed)]))  # type: ignore[misc]
        for a in site.pad.axes
    ]
