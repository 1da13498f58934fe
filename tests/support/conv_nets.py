"""Nets with a pad between two convolutions."""

import numpy as np
import onnx
from graphs import parse

TO_A_MULTIPLE = """
    s = Shape <start = 3> (a) four = Constant <value = int64[1] {4}> () r = Mod (s, four)
    z = Constant <value = int64[7] {0,0,1,1,0,0,1}> () q = Concat <axis = 0> (z, r)
    b = Pad <mode = "edge"> (a, q)"""
BLOCKED = {
    **{mode: f'b = Pad <mode = "{mode}"> (a, p)' for mode in ("edge", "reflect", "wrap")},
    "fill": "c = Constant <value = float {3}> () b = Pad (a, p, c)",
    "two pads": 'u = Pad <mode = "wrap"> (a, p) b = Pad <mode = "edge"> (u, p)',
    "run-time amounts": TO_A_MULTIPLE,
}


def conv_net(middle, channels=32, sizes="n,32,h,w", outputs="", opset=19):
    """Two convolutions, with `middle` turning a into b between them."""
    model = parse(
        f"""(float[{sizes.replace("32", str(channels))}] x) => (float[?,?,?,?] y {outputs}) {{
            p = Constant <value = int64[8] {{0,0,1,2,0,0,2,1}}> ()
            t = Conv <dilations = [1,1], strides = [1,1], pads = [0,0,0,0]> (x, w) a = Relu (t)
            {middle}
            y = Conv <dilations = [1,1], strides = [1,1], pads = [0,0,0,0]> (b, w)
        }}""",
        opset,
    )
    weight = np.random.default_rng(0).standard_normal((channels, channels, 3, 3), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight / 16, "w"))
    return model
