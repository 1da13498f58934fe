"""Padding on CUDA: one Pad against a device copy, and conv nets against their zero-padded twins.

Tensors stay on the device, and every output is checked before it is timed. A timed model holds the
same Pad several times over, so that the cost of starting a run weighs little.
"""

import argparse
import functools

import numpy as np
import onnx
import onnxruntime
from nets import net
from timing import best_times, summarise

import onnxpad

COPIES = 8
# By name: the input's shape, and (begin, end) for the last axes.
PADS = {
    "image": ((8, 64, 256, 256), [(1, 1)] * 2),
    "features": ((64, 256, 56, 56), [(1, 1)] * 2),
    "small features": ((256, 512, 14, 14), [(1, 1)] * 2),
    "channels last": ((8, 256, 256, 64), [(1, 1), (1, 1), (0, 0)]),
    "audio": ((16, 64, 48000), [(3, 3)]),
    "volume": ((4, 32, 64, 64, 64), [(1, 1)] * 3),
}
# By name: the input's shape, and whether the 3x3 convolutions are depthwise.
NETS = {"dense": ((8, 256, 64, 64), False), "depthwise": ((64, 96, 56, 56), True)}


def side_by_side(x, body, **constants):
    """A model of several copies of `body`, in which # stands for the copy's number."""
    element = "float" if x.dtype == "float32" else x.dtype.name
    inputs = ", ".join(f"{element}{list(x.shape)} x{i}" for i in range(COPIES))
    outputs = ", ".join(f"{element}[{','.join('?' * x.ndim)}] y{i}" for i in range(COPIES))
    nodes = " ".join(body.replace("#", str(i)) for i in range(COPIES))
    header = '<ir_version: 9, opset_import: ["" : 19]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{{nodes}}}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in constants.items())
    return model


def as_gathers(x, widths, mode):
    indices = {
        f"i{axis}": np.pad(np.arange(x.shape[axis]), width, mode)
        for axis, width in enumerate(widths)
        if any(width)
    }
    values = ["x#", *(f"{name}_#" for name in list(indices)[:-1]), "y#"]
    steps = zip(indices, values, values[1:], strict=False)
    nodes = (f"{new} = Gather <axis = {name[1:]}> ({old}, {name})" for name, old, new in steps)
    return side_by_side(x, " ".join(nodes), **indices)


class Device:
    def __init__(self, target):
        self.target, self.name = target, "cuda" if target == "ort-cuda" else "cpu"

    def fixed(self, model, target=None, **how):
        return onnxpad.fix(model, target=target or self.target, verify=False, **how).model

    def bind(self, model, x):
        """Returns a call that runs the model on the device, and its last output."""
        session = onnxpad.session(model, target=self.target)
        binding = session.io_binding()
        on_device = onnxruntime.OrtValue.ortvalue_from_numpy(x, self.name)
        for value in session.get_inputs():
            binding.bind_ortvalue_input(value.name, on_device)
        for value in session.get_outputs():
            binding.bind_output(value.name, self.name)
        session.run_with_iobinding(binding)
        outputs = binding.get_outputs()
        for value, output in zip(session.get_outputs(), outputs, strict=True):
            binding.bind_ortvalue_output(value.name, output)
        call = functools.partial(session.run_with_iobinding, binding)
        call.tensors = on_device, outputs  # a binding does not keep them alive
        return call, outputs[-1].numpy()


def pads(device, dtype, shrink):
    for name, (shape, last) in PADS.items():
        x = np.random.default_rng(0).random(shrink(shape), np.float32).astype(dtype)
        widths = [(0, 0)] * (x.ndim - len(last)) + last
        for mode in ("constant", "edge", "reflect", "wrap"):
            wanted, amounts = np.pad(x, widths, mode), np.array(widths).T.ravel()
            model = side_by_side(x, f'y# = Pad <mode = "{mode}"> (x#, p)', p=amounts)
            models = {"onnxpad": device.fixed(model, custom_op=True), "onnxruntime": model}
            if mode == "wrap":
                models["Slice/Concat"] = device.fixed(model, "ort-web")
            if mode != "constant":
                models["Gather"] = as_gathers(x, widths, mode)
            calls = {"base": device.bind(side_by_side(wanted, "y# = Identity (x#)"), wanted)[0]}
            for who, each in models.items():
                calls[who], got = device.bind(each, x)
                assert np.array_equal(got, wanted), (who, name, mode)
            yield name, mode, best_times(calls, rounds=5)


def nets(device, dtype, shrink):
    for name, (shape, depthwise) in NETS.items():
        x = np.random.default_rng(0).standard_normal(shrink(shape), np.float32).astype(dtype)
        for mode in ("reflect", "wrap"):
            model = net(x, depthwise, mode)
            ours, got = device.bind(device.fixed(model, custom_op=True), x)
            theirs, wanted = device.bind(model, x)
            np.testing.assert_allclose(got, wanted, atol=0.02 * np.abs(wanted).max())
            twin = device.bind(net(x, depthwise, None), x)[0]
            yield name, mode, best_times({"onnxpad": ours, "onnxruntime": theirs, "base": twin})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="tiny tensors, on the CPU")
    is_dry = parser.parse_args().dry_run
    device = Device("ort-cpu" if is_dry else "ort-cuda")

    def shrink(shape):
        return [min(n, 4) for n in shape] if is_dry else shape

    print(f"{device.target}, onnxruntime {onnxruntime.__version__}")
    for dtype in ("float32", "float16"):
        summarise(f"One pad, {dtype}: time over that of a copy", pads(device, dtype, shrink))
        summarise(f"A net, {dtype}: time over that of its twin", nets(device, dtype, shrink))
