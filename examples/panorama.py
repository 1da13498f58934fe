"""A weather or panorama net: the grid wraps in longitude, and repeats its edge at the poles."""

import numpy as np
import torch
import torch.nn.functional as F

import onnxpad


class OnTheGlobe(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 8, 3)

    def forward(self, grid):
        grid = F.pad(grid, (1, 1), "circular")  # stock torch refuses this: one axis of four
        return self.conv(F.pad(grid, (0, 0, 1, 1), "replicate")).relu()


net = OnTheGlobe().eval()
dynamic = torch.export.Dim.DYNAMIC
result = onnxpad.export(
    net,
    (torch.randn(1, 3, 32, 64),),
    "panorama.onnx",
    target=["ort-cpu", "ort-web"],
    dynamic_shapes=({2: dynamic, 3: dynamic},),
    verbose=False,
)
assert result.report.ok
print("Nodes:", *(node.op_type for node in result.model.graph))

grid = torch.randn(1, 3, 45, 91)
[exported] = onnxpad.session("panorama.onnx").run(None, {"grid": grid.numpy()})
with onnxpad.torch.any_rank(), torch.no_grad():
    np.testing.assert_allclose(exported, net(grid), atol=1e-5)
print("Equal to torch on a 45 x 91 grid.")
