"""Quantised nets that reflect or wrap, against their zero-padded twins, before and after `fix`.

They are quantised by onnxruntime's quantiser, and run on onnxruntime alone, on one thread.
"""

import functools
import logging
import tempfile

import numpy as np
import onnx
import onnxruntime
from nets import NETS, net
from onnxruntime import quantization
from timing import best_times, cpu, summarise

import onnxpad


def quantised(model, x, kind):
    class Samples(quantization.CalibrationDataReader):
        left = iter([{"x": x}])

        def get_next(self):
            return next(self.left, None)

    with tempfile.TemporaryDirectory() as folder:
        # Without its Identity nodes, which would each get a scale of their own.
        onnx.save(model, f"{folder}/float.onnx")
        quantization.quant_pre_process(
            f"{folder}/float.onnx", f"{folder}/float.onnx", skip_symbolic_shape=True
        )
        paths = f"{folder}/float.onnx", f"{folder}/quantised.onnx"
        quantization.quantize_static(*paths, Samples(), activation_type=kind)
        return onnx.load(paths[1])


def runner(model, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return functools.partial(session.run, None, {"x": x})


def timings(kind):
    for name, (shape, depthwise) in NETS.items():
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        twin = runner(quantised(net(x, depthwise, None), x, kind), x)
        for mode in ("reflect", "wrap"):
            model = quantised(net(x, depthwise, mode), x, kind)
            fixed = onnxpad.fix(model, target="ort-cpu", verify=False).model
            calls = {"before": runner(model, x), "after": runner(fixed, x)}
            assert np.array_equal(calls["before"](), calls["after"]())
            yield name, mode, best_times({"base": twin, **calls}, rounds=40)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print(f"{cpu()}, onnxruntime {onnxruntime.__version__}")
    for kind in (quantization.QuantType.QUInt8, quantization.QuantType.QInt8):
        summarise(f"{kind.name}: time over that of the zero-padded twin", timings(kind))
