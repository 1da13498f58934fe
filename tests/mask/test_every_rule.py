"""Behind a convolution, each operator with a rule is masked right, or is refused by name."""

import zlib

import numpy as np
import pytest
from batches import opened, padded, require_right
from graphs import SWEEP
from random_layers import random_layer

import onnxpad
from onnxpad._flow.rules import POINTWISE, RULES

# The first takes its range from the whole batch. The second's output joins the items.
NEVER = {"DynamicQuantizeLinear", "Flatten"}


def served(operator, seed):
    """Whether the model is masked. If so, it is held against single runs."""
    rng = np.random.default_rng([seed, zlib.crc32(operator.encode())])
    model, marks = random_layer(operator, rng, after_a_convolution=True)
    axes = [[3], [2, 3]][seed % 2]
    try:
        # Both are fixed, so that onnxruntime's own faults are in neither.
        alone = opened(onnxpad.fix(model, target="ort-cpu", verify=False).model)
        # Only a run can show that an Upsample becomes a Resize.
        result = onnxpad.mask(model, axes=axes, target="ort-cpu", verify=operator == "Upsample")
    except onnxpad.OnnxPadError as error:
        assert "the node '" in str(error)
        return False
    items, wanted = [], []
    for width in [12, 7, 8, 5, 10, 4, *(n + 1 for n in marks)]:
        height = 6 if len(axes) == 1 else int(rng.choice([4, 6, 7, 8]))
        x = rng.normal(size=(1, 4, height, width)).astype("f")
        try:
            wanted.append(alone({"x": x})["y"])
        except Exception:  # onnxruntime's errors share no base class
            continue
        items.append(x)
    if items:
        require_right(result.model, padded(items, axes, 1e30, multiple=4), wanted, skip_short=True)
    return bool(items)


@pytest.mark.parametrize("operator", sorted(set(RULES) - POINTWISE | {"Log", "Div", "Where"}))
def test_each_item_gets_what_it_would_alone(operator):
    count = 12 if operator in ("Resize", "Pad", "AveragePool", "Conv", "Slice") else 3
    seeds = iter(range(40 * count * SWEEP))
    done = [served(operator, seed) for _, seed in zip(range(count * SWEEP), seeds, strict=False)]
    assert (any(done) or any(served(operator, seed) for seed in seeds)) != (operator in NEVER)
