"""When two results count as the same."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from onnxpad._meaning.pad import Array

ROUNDING = 1e-4
"""How far float32 arithmetic done in another order may stray, as a share of the largest value."""

HALF_ROUNDING = 1e-2


def identical(got: Array, want: Array) -> bool:
    """Bit for bit."""
    if want.dtype.kind in "OU":
        return got.shape == want.shape and got.tolist() == want.tolist()
    return (got.shape, got.dtype) == (want.shape, want.dtype) and got.tobytes() == want.tobytes()


def distance(got: Any, want: Any, floor: float = 0) -> float:
    """The largest difference as a share of the largest value. 0 if only the bits of NaNs differ.

    The largest value counts as at least `floor`.
    For integers it is the share that differ, since one may be a class that a near tie changed.
    """
    if isinstance(want, list | tuple):
        each = functools.partial(distance, floor=floor)
        is_alike = isinstance(got, list | tuple) and len(got) == len(want)
        return max(map(each, got, want), default=0.0) if is_alike else math.inf
    if isinstance(want, dict):
        is_alike = isinstance(got, dict) and got.keys() == want.keys()
        return distance(_array(got, want), _array(want, want)) if is_alike else math.inf
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape or (got.dtype.kind in "OUS") != (want.dtype.kind in "OUS"):
        return math.inf
    if want.dtype.kind in "OUSb" or (want.dtype.kind in "iu" and want.dtype.itemsize > 1):
        return np.count_nonzero(got != want) / max(want.size, 1)
    a, b = (
        x.astype(np.result_type(np.float64, x.dtype if x.dtype.kind == "c" else "f8"))
        for x in (got, want)
    )
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return math.inf
    largest = np.abs(b[finite]).max(initial=floor)
    gap = np.abs(a[finite] - b[finite]).max(initial=0)
    return float(gap / largest) if largest else math.inf if gap else 0.0


def _array(values: dict[Any, Any], keys: dict[Any, Any]) -> Array:
    return np.array([values[key] for key in keys])


def matches(got: Any, want: Array, error: float, *, computes: bool) -> bool:
    """For a trial. Moved data is the same bit for bit, if the runtime has no `error` of its own."""
    is_float = want.dtype.kind not in "iubOU"
    if is_float and (computes or error):
        rounding = ROUNDING if want.dtype.itemsize >= 4 else HALF_ROUNDING
        return distance(got, want) <= max(rounding * computes, 8 * error)
    if computes and want.dtype.itemsize == 1 and np.shape(got) == want.shape:
        return bool(np.abs(got.astype(int) - want).max(initial=0) <= 1)  # quantised: one step out
    return identical(got, want) or (got.dtype != want.dtype and not distance(got, want))
