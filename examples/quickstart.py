"""A model that onnxruntime refuses, and its repair. Writes clip.onnx and clip.fixed.onnx."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime

# The first step of a spectrogram, on a clip that is shorter than half the window.
MODEL = """
<ir_version: 9, opset_import: ["" : 19]>
frames (float[1,3] audio) => (float[1,11] padded) <int64[4] amounts = {0, 4, 0, 4}> {
    [centre] padded = Pad <mode = "reflect"> (audio, amounts)
}"""
AUDIO = np.array([[1, 2, 3]], np.float32)


def run(path):
    try:
        [padded] = onnxruntime.InferenceSession(path).run(None, {"audio": AUDIO})
    except Exception as error:
        return f"fails: {str(error).rpartition('Status Message: ')[2].strip()}"
    return f"gives {padded[0]}"


onnxruntime.set_default_logger_severity(4)
onnx.save(onnx.parser.parse_model(MODEL), "clip.onnx")
print(f"clip.onnx {run('clip.onnx')}\n\n$ onnxpad fix clip.onnx", flush=True)
subprocess.run([sys.executable, "-m", "onnxpad", "fix", "clip.onnx"], check=True)
print(f"\nclip.fixed.onnx {run('clip.fixed.onnx')}")
