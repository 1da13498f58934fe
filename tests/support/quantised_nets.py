"""Small nets from onnxruntime's own quantiser, and what its optimiser makes of them."""

import logging
import tempfile

import numpy as np
import onnx
from graphs import feeds_for, parse

FORMATS = ("uint8", "int8", "qoperator")


def quantised_net(nodes, form, *, opset=19, size=11, constants=""):
    """`nodes` turn `a` into `b`, between two pointwise convolutions. `k` is a 3 by 3 weight."""
    from onnxruntime import quantization as q

    body = f"a = Conv (x, w) {nodes} y = Conv (b, v)"
    stated = f"<{constants}>" * bool(constants)
    model = parse(
        f"(float[1,4,{size},{size}] x) => (float[1,4,?,?] y) {stated} {{ {body} }}", opset
    )
    rng = np.random.default_rng(0)
    for name, side in {"w": 1, "v": 1, "k": 3}.items():
        if any(name in node.input for node in model.graph.node):
            weight = rng.normal(0, 0.5 / side, (4, 4, side, side)).astype("f4")
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))

    class Samples(q.CalibrationDataReader):
        left = iter([feeds_for(model)])

        def get_next(self):
            return next(self.left, None)

    layout = q.QuantFormat.QOperator if form == "qoperator" else q.QuantFormat.QDQ
    kind = q.QuantType.QInt8 if form == "int8" else q.QuantType.QUInt8
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/quantised.onnx"
            q.quantize_static(
                model, path, Samples(), layout, activation_type=kind, reduce_range=True
            )
            return onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)


def kernels(worker, model):
    """The operators that onnxruntime really runs."""
    from onnxpad._runtime.job import Job

    answer = worker.run(Job(model.SerializeToString(), feeds_for(model), placement=True))
    return [step.op_type for step in answer.runs[-1]]
