"""Small inputs for a pad, each with the result that the definition gives."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxpad._meaning import pad as _padding
from onnxpad._meaning.pad import Array, Mode, Pad, RunTime, decode_fill, high, low, why_invalid

MOST_ELEMENTS = 1 << 24
"""Verification allocates no larger tensor."""

_COMFORTABLE = 1 << 16


@dataclass(frozen=True)
class Sample:
    """`short` means that some amount is oversize, which a runtime may refuse."""

    feeds: dict[str, Array]
    expected: Array
    short: bool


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
    return np.asarray(rng.standard_normal(shape) * 4).astype(dtype)


def miniature(pad: Pad) -> Pad:
    """The same pad with a type and a rank, on as small a tensor as takes the same path."""
    dtype, shape = pad.dtype or np.dtype(np.float32), pad.shape
    pad = replace(pad, dtype=dtype)
    if shape is None or _elements(pad) <= _COMFORTABLE:
        return pad
    padded = {axis.index for axis in pad.axes}
    shape = tuple(n if i in padded or n is None else min(n, 2) for i, n in enumerate(shape))
    pad = replace(pad, shape=shape)
    if _elements(pad) <= MOST_ELEMENTS // 16:
        return pad
    axes = [
        replace(a, size=min(a.size, sum(map(abs, a.fixed or (9, 9))) + 3)) if a.size else a
        for a in pad.axes
    ]
    sizes = {axis.index: axis.size for axis in axes}
    return replace(pad, axes=tuple(axes), shape=tuple(sizes.get(i, n) for i, n in enumerate(shape)))


def _elements(pad: Pad) -> int:
    return math.prod(size or 1 for size in pad.shape or ())


def samples(pad: Pad, least_length: int | None = None, seed: int = 0) -> Iterator[Sample]:
    """Several sizes of each dynamic axis, short ones too, and several run-time amounts."""
    rng = np.random.default_rng(seed)
    dtype = pad.dtype or np.dtype(np.float32)
    indices = [axis.index for axis in pad.axes]
    rank = max([0, *indices]) - min([0, *indices]) + 1 if pad.shape is None else len(pad.shape)
    varies = not pad.is_fixed or any(axis.size is None for axis in pad.axes)
    for turn, extra in enumerate((3, 0, None, None, None, 1, None, None) if varies else (0,)):
        chosen = {
            a: _pick(a, rng, growing=turn == 0) for a in pad.amounts if isinstance(a, RunTime)
        }
        shape = [2 if size is None else size for size in pad.shape or [None] * rank]
        amounts, short = [], False
        for axis in pad.axes:
            begin, end = (a if isinstance(a, int) else chosen[a] for a in axis.amounts)
            enough = max(begin, end, 0) - min(begin, 0) - min(end, 0) + 1
            if axis.size is None:
                length = int(rng.integers(1, 5)) if extra is None else enough + extra
                shape[axis.index] = max(length, least_length or 0)
            short |= shape[axis.index] < enough
            amounts.append((axis.index, begin, end))
        growth = {index % rank: max(begin, 0) + max(end, 0) for index, begin, end in amounts}
        if math.prod(max(n + growth.get(i, 0), 1) for i, n in enumerate(shape)) > MOST_ELEMENTS:
            continue
        if any(why_invalid(pad.mode, shape[index], begin, end) for index, begin, end in amounts):
            continue
        x = noise(tuple(shape), dtype, rng)
        fill = noise((), dtype, rng) if pad.fill is None else decode_fill(pad.fill, dtype)
        if dtype.kind == "O" and pad.fill is not None:
            fill = np.array(pad.fill.decode(errors="surrogateescape"), object)
        vector = np.array([a if isinstance(a, int) else chosen[a] for a in pad.amounts], np.int64)
        expected = _padding.apply(x, pad.mode, amounts, fill if pad.mode is Mode.CONSTANT else None)
        yield Sample({"x": x, "amounts": vector, "fill": fill}, expected, short)


def _pick(amount: RunTime, rng: np.random.Generator, *, growing: bool) -> int:
    nearest = min(max(0, low(amount)), high(amount))
    least = nearest if growing else max(low(amount), nearest - 2)
    return int(rng.integers(least, min(high(amount), nearest + 5), endpoint=True))
