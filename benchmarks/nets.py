"""The models that the benchmarks time."""

import numpy as np
import onnx

# By name: the input's shape, and whether the 3x3 convolutions are depthwise.
NETS = {
    "dense 64x64x64": ((1, 64, 64, 64), False),
    "depthwise 96x56x56": ((1, 96, 56, 56), True),
    "depthwise 8x96x14x14": ((8, 96, 14, 14), True),
}


def model_of(x, body, **constants):
    element = "float" if x.dtype == "float32" else x.dtype.name
    ends = f"({element}{list(x.shape)} x) => ({element}[{','.join('?' * x.ndim)}] y)"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]> g {ends} {{{body}}}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in constants.items())
    return model


def net(x, depthwise, mode):
    """Six layers. With no `mode`, each convolution pads with zeros by itself."""
    channels, rng = x.shape[1], np.random.default_rng(0)
    group, lines, constants = channels if depthwise else 1, ["t0 = Identity (x)"], {}
    for i in range(6):
        shapes = {f"w{i}": (channels, channels // group, 3, 3), f"v{i}": (channels, channels, 1, 1)}
        for name, shape in list(shapes.items())[: 1 + depthwise]:
            constants[name] = rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype(x.dtype)
        lines += [
            f'a{i} = Pad <mode = "{mode}"> (t{i}, p)' if mode else f"a{i} = Identity (t{i})",
            f"b{i} = Conv <group = {group}, pads = {[int(not mode)] * 4}> (a{i}, w{i})",
            f"c{i} = Relu (b{i}) d{i} = Conv (c{i}, v{i})"
            if depthwise
            else f"d{i} = Identity (b{i})",
            f"t{i + 1} = Relu (d{i})",
        ]
    constants |= {"p": np.array([0, 0, 1, 1] * 2)} if mode else {}
    return model_of(x, " ".join([*lines, "y = Identity (t6)"]), **constants)
