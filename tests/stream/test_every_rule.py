"""Each operator with a rule, and random nets of them, stream right or are refused by name."""

import re
import zlib

import numpy as np
import pytest
from batches import opened, stored
from graphs import SWEEP
from local_nets import local_net
from random_layers import random_layer
from streams import joined, require_same

import onnxpad
from onnxpad._flow.rules import POINTWISE, RULES

# Whatever their attributes, these read the whole axis, count from its beginning, or drop it.
NEVER = {"GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "DynamicQuantizeLinear", "Range"}
NEVER |= {"InstanceNormalization", "GroupNormalization", "LayerNormalization", "RMSNormalization"}
NEVER |= {"Trilu", "CastLike"}


def served(model, shape, rng, **options):
    """Whether the model streams. If so, some streams are held against the whole run."""
    options |= {"axis": 3, "inputs": {"x": np.zeros((*shape, 40), "f")}, "target": "ort-cpu"}
    try:
        try:
            made = onnxpad.stream(model, chunk=int(rng.integers(1, 6)), **options).model
        except onnxpad.OnnxPadError as error:
            if not (stride := re.search(r"stride, (\d+)", str(error))):
                raise
            made = onnxpad.stream(
                model, chunk=int(stride[1]) * int(rng.integers(1, 4)), **options
            ).model
    except onnxpad.OnnxPadError as error:
        assert re.search("the node '|No output of the model follows", str(error))
        return False
    whole = opened(onnxpad.fix(model, target="ort-cpu", verify=False).model)
    least, run, count = stored(made, "onnxpad.stream")["least"], opened(made), 0
    for length in {least, least + 1, *rng.integers(least, least + 30, 4), 24 * least}:
        x = rng.normal(size=(*shape, length)).astype("f")
        try:
            wanted = whole({"x": x})["y"]
        except Exception:  # onnxruntime's errors share no base class
            continue
        require_same(joined(made, x, run), wanted)
        count += 1
    return bool(count)


@pytest.mark.parametrize("operator", sorted(set(RULES) - POINTWISE | {"Log", "Div", "Where"}))
def test_each_operator(operator):
    def one(seed):
        rng = np.random.default_rng([seed, zlib.crc32(operator.encode())])
        model = random_layer(operator, rng, after_a_convolution=True)[0]
        return served(model, (2, 4, 6), rng, verify=operator == "Upsample")

    count = 12 if operator in ("Resize", "Pad", "AveragePool", "ConvTranspose", "Slice") else 3
    done = [one(seed) for seed in range(count * SWEEP)]
    assert (any(done) or any(map(one, range(count * SWEEP, 24)))) != (operator in NEVER)


def test_random_nets():
    done = [
        served(local_net(seed), (1, 4, 1), np.random.default_rng(seed), verify=False)
        for seed in range(40 * SWEEP)
    ]
    assert np.mean(done) > 0.7  # the others have SAME at a stride
