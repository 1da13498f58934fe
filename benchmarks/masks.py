"""A masked batch against the same batch unmasked, on one thread.

examples/read_lines.py says how to install PP-OCR.
"""

import importlib.metadata
import statistics
import tempfile
import warnings

import numpy as np
import onnxruntime
import torch
import transformers
from timing import best_times, cpu

import onnxpad


class Logits(torch.nn.ModuleList):
    def forward(self, x):
        return self[0](x).logits


def models(folder):
    """For each: its file, the padded shape, and the items' lengths."""
    files = {f.name: f.locate() for f in importlib.metadata.files("rapidocr-onnxruntime")}
    config = transformers.Wav2Vec2Config(num_hidden_layers=2, vocab_size=32)
    speech, path = Logits([transformers.Wav2Vec2ForCTC(config)]).eval(), f"{folder}/speech.onnx"
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "samples"}}}
    torch.onnx.export(speech, (torch.randn(2, 8000),), path, dynamo=False, **axes)
    reader, finder = (files[f"ch_PP-OCRv4_{kind}_infer.onnx"] for kind in ("rec", "det"))
    return {
        "PP-OCRv4 recogniser": (reader, (4, 3, 48, 320), [320, 200, 96, 131]),
        "PP-OCRv4 detector": (finder, (2, 3, 320, 320), [[320, 256], [192, 320]]),
        "wav2vec2, two layers": (path, (3, 32000), [32000, 20011, 9000]),
    }


def ratio(path, shape, lengths):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    made = onnxpad.mask(path, verify=False).model
    plain, masked = (onnxpad.session(model, options=options) for model in (path, made))
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    calls = {
        "plain": lambda: plain.run(None, {"x": x}),
        "masked": lambda: masked.run(None, {"x": x, "x_lengths": np.array(lengths, np.int64)}),
    }
    times = best_times(calls, rounds=5)
    return times["masked"] / times["plain"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(cpu())
    with tempfile.TemporaryDirectory() as folder:
        ratios = {name: ratio(*case) for name, case in models(folder).items()}
    for name, each in (
        *ratios.items(),
        ("geometric mean", statistics.geometric_mean(ratios.values())),
    ):
        print(f"{name:24}{each:.2f}")
