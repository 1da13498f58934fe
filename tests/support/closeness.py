"""How tests compare arrays. It shares no code with the product's own comparison."""

import numpy as np


def identical(got, want):
    """Bit for bit."""
    if want.dtype.kind in "OU":
        return got.shape == want.shape and got.tolist() == want.tolist()
    return (got.shape, got.dtype) == (want.shape, want.dtype) and got.tobytes() == want.tobytes()


def distance(got, want):
    """The largest difference, as a share of the largest value. The tests' data has no outliers."""
    if isinstance(want, list | tuple):
        return max(map(distance, got, want), default=0) if len(got) == len(want) else np.inf
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape or want.dtype.kind in "OU":
        return 0 if identical(got, want) else np.inf
    got, want = got.astype(float), want.astype(float)
    finite = np.isfinite(got) & np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return np.inf
    gap, largest = (np.abs(x).max(initial=0) for x in (got[finite] - want[finite], want[finite]))
    return float(gap / largest) if largest else np.inf if gap else 0
