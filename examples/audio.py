"""An audio encoder for clips of any length, even those shorter than its reflection."""

import numpy as np
import torch

import onnxpad
from onnxpad.torch import pad, pad_to_multiple


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frames = torch.nn.Conv1d(1, 16, kernel_size=64, stride=16)

    def forward(self, audio):
        audio = pad_to_multiple(audio, 16)  # `if length % 16: pad` would be frozen by the export
        return self.frames(pad(audio, (24, 24), "reflect"))


net = Encoder().eval()
length = {2: torch.export.Dim("length")}
example = (torch.randn(1, 1, 1600),)
onnxpad.export(net, example, "audio.onnx", dynamic_shapes=(length,), verbose=False)
# onnxruntime's own Pad raises on a clip shorter than the reflection.
assert onnxpad.fix("audio.onnx", "audio.onnx", any_size=True).report.ok

session = onnxpad.session("audio.onnx")
for samples in (5, 16, 1601):
    audio = torch.randn(1, 1, samples)
    [exported] = session.run(None, {"audio": audio.numpy()})
    np.testing.assert_allclose(exported, net(audio).detach(), atol=1e-5)
    print(f"{samples} samples give {exported.shape[-1]} frames, equal to torch.")
