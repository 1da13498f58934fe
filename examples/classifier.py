"""SqueezeNet's first layers, which no browser runs as torch exports them. Writes squeeze.onnx.

Its pools have ceil_mode, as do GoogLeNet's.
"""

import torch
from torch import nn

stem = nn.Sequential(nn.Conv2d(3, 64, 3, 2), nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True))
net = nn.Sequential(stem, nn.Conv2d(64, 10, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
torch.onnx.export(net, (torch.randn(1, 3, 224, 224),), "squeeze.onnx", dynamo=False)
