"""A runner for TensorRT. NOT RUN: it was written from Polygraphy's manual, with no GPU at hand.

pip install tensorrt polygraphy
onnxpad fix model.onnx -t tensorrt --runner "python examples/run_on_tensorrt.py"
"""

import sys

import numpy as np
from polygraphy.backend import trt

_, path, inputs, outputs = sys.argv
with np.load(inputs) as archive:
    feeds = dict(archive)

profile = trt.Profile()
for name, x in feeds.items():
    profile.add(name, x.shape, x.shape, x.shape)
settings = trt.CreateConfig(profiles=[profile])
with trt.TrtRunner(trt.EngineFromNetwork(trt.NetworkFromOnnxPath(path), settings)) as runner:
    np.savez(outputs, **runner.infer(feeds))
