"""Quantise first and fix last: a net that reflects, through onnxruntime's quantiser."""

import numpy as np
import onnx
from onnxruntime import quantization

import onnxpad

model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 19]>
net (float[1,8,32,32] x) => (float[1,8,32,32] y) <int64[8] p = {0,0,1,1,0,0,1,1}> {
    [first] a = Conv <pads = [1,1,1,1]> (x, w)
    [border] b = Pad <mode = "reflect"> (a, p)
    [second] y = Conv (b, w)
}""")
rng = np.random.default_rng(0)
weight = rng.normal(0, 0.1, (8, 8, 3, 3)).astype(np.float32)
model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))


class Samples(quantization.CalibrationDataReader):
    left = iter([{"x": rng.standard_normal((1, 8, 32, 32), np.float32)}])

    def get_next(self):
        return next(self.left, None)


quantization.quantize_static(model, "int8.onnx", Samples(), reduce_range=True)
report = onnxpad.fix("int8.onnx", "shipped.onnx", target="ort-cpu", strict=True).report
for finding in report.findings:
    print(f"{finding.node}: {finding.cause} {finding.remedy}")
print("ok" if report.ok else "not ok")
