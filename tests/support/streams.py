"""Plays a streaming file by its protocol, with no onnxpad."""

import numpy as np
import onnx
from batches import opened, stored


def zeros(model):
    kinds = {x.name: x.type.tensor_type for x in model.graph.input}
    return {
        name: np.zeros(
            [dim.dim_value for dim in kind.shape.dim],
            onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type),
        )
        for name, kind in kinds.items()
    }


def calls(model, x, run=None):
    """Yield each call's outputs. What is not real of the input is NaN."""
    about, given, run = stored(model, "onnxpad.stream"), zeros(model), run or opened(model)
    axis, chunk = about["inputs"]["x"], about["chunk"]
    for start in range(0, x.shape[axis] + (about["most_calls"] + 1) * chunk, chunk):
        piece = np.moveaxis(x, axis, 0)[start : start + chunk]
        given["x"] = np.full_like(given["x"], np.nan)
        np.moveaxis(given["x"], axis, 0)[: len(piece)] = piece
        yield (got := run(given | {"length": np.int32([len(piece)])}))
        given |= {state: got[after] for state, after in about["states"].items()}
        if got["done"].item():
            return
    raise AssertionError("it is never done")


def joined(model, x, run=None):
    axis = stored(model, "onnxpad.stream")["outputs"]["y"]["axis"]
    parts = [got["y"].take(range(*got["y_keep"]), axis) for got in calls(model, x, run)]
    return np.concatenate(parts, axis)


def require_same(got, wanted):
    assert got.shape == wanted.shape
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    np.testing.assert_allclose(got, wanted, 0, 1e-4 * largest)
