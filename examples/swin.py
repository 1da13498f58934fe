"""Exports Swin from transformers, unedited, and runs it at a size where the stock file fails.

Swin pads behind `if` on its sizes in three places, and an exporter keeps only the example's path.
"""

import numpy as np
import onnxruntime
import torch
from transformers import SwinConfig, SwinModel

import onnxpad

# Small, with random weights, so that nothing is downloaded. from_pretrained works the same way.
net = SwinModel(SwinConfig(embed_dim=16, depths=[2, 2], num_heads=[2, 2])).eval()
example, other = torch.randn(1, 3, 112, 112), torch.randn(1, 3, 101, 150)
options = {
    "dynamo": False,
    "input_names": ["image"],
    "dynamic_axes": {"image": {2: "height", 3: "width"}},
}

torch.onnx.export(net, (example,), "stock.onnx", **options)
sizes = {"height": (64, None), "width": (64, None)}  # below that, Swin shrinks its windows
report = onnxpad.export(net, (example,), "swin.onnx", dims=sizes, **options).report
print(*(f"thawed {f.node}" for f in report.findings if f.code == "thawed"), sep="\n")

onnxruntime.set_default_logger_severity(4)
wanted = net(other).last_hidden_state.detach()
for path in ("stock.onnx", "swin.onnx"):
    try:
        got = onnxruntime.InferenceSession(path).run(None, {"image": other.numpy()})[0]
        is_right = got.shape == wanted.shape and np.allclose(got, wanted, atol=1e-4)
        print(f"{path} at 101x150: {'equal to torch' if is_right else 'wrong'}")
    except Exception:
        print(f"{path} at 101x150: fails")
