"""What a repair costs at run time: the repaired net over the unrepaired one, on onnxruntime's CPU.

The nets are published architectures with random weights. Outputs are compared before any timing.
"""

import functools
import io
import warnings

import numpy as np
import onnx
import torch
import transformers
from timing import best_times, cpu
from torch import nn

import onnxpad
from native import ours, stock


class Fire(nn.Module):
    def __init__(self, given, narrow, wide):
        super().__init__()
        self.squeeze = nn.Conv2d(given, narrow, 1)
        self.expand = nn.ModuleList(nn.Conv2d(narrow, wide, k, padding=k // 2) for k in (1, 3))

    def forward(self, x):
        x = self.squeeze(x).relu()
        return torch.cat([conv(x).relu() for conv in self.expand], 1)


def squeezenet():
    """Iandola and others, 2016; version 1.1. Its pools have ceil_mode."""
    pool = functools.partial(nn.MaxPool2d, 3, 2, ceil_mode=True)
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 3, 2), nn.ReLU(), pool(), Fire(64, 16, 64), Fire(128, 16, 64), pool()),
        *(Fire(128, 32, 128), Fire(256, 32, 128), pool(), Fire(256, 48, 192), Fire(384, 48, 192)),
        *(Fire(384, 64, 256), Fire(512, 64, 256), nn.Conv2d(512, 1000, 1), nn.AdaptiveAvgPool2d(1)),
    )


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def style_transfer(mode):
    """The image transformation net of Johnson and others, 2016, which reflects."""

    def conv(given, made, k, stride=1):
        layer = nn.Conv2d(given, made, k, stride, k // 2, padding_mode=mode)
        return layer, nn.BatchNorm2d(made), nn.ReLU()

    return nn.Sequential(
        *(*conv(3, 32, 9), *conv(32, 64, 3, 2), *conv(64, 128, 3, 2)),
        *(Residual(*conv(128, 128, 3), *conv(128, 128, 3)[:2]) for _ in range(5)),
        *(nn.Upsample(scale_factor=2), *conv(128, 64, 3), nn.Upsample(scale_factor=2)),
        *(*conv(64, 32, 3), conv(32, 3, 9)[0]),
    )


def exported(net, shape, **more):
    torch.manual_seed(0)
    file, x = io.BytesIO(), torch.randn(shape)
    torch.onnx.export(net.eval(), (x,), file, dynamo=False, input_names=["x"], **more)
    return onnx.load_from_string(file.getvalue()), {"x": x.numpy()}


def ratios(sessions, feeds, base=None):
    first, *others = (session.run(None, feeds)[0] for session in sessions.values())
    assert all(np.abs(y - first).max() <= 1e-3 * np.abs(first).max() for y in others)
    sessions = sessions | ({"base": base} if base else {})
    times = best_times({k: functools.partial(s.run, None, feeds) for k, s in sessions.items()}, 12)
    return {who: time / times["base"] for who, time in times.items() if who != "base"}


def repairs():
    resnet = transformers.ResNetConfig(
        depths=[2] * 4, layer_type="basic", hidden_sizes=[64, 128, 256, 512]
    )
    average = nn.AvgPool2d(2, 2, ceil_mode=True)
    nets = {
        "SqueezeNet 1.1": squeezenet(),
        "ResNet-18 behind an average with ceil_mode": nn.Sequential(
            average, transformers.ResNetModel(resnet)
        ),
    }
    for name, net in nets.items():
        model, feeds = exported(net, (1, 3, 449, 449) if "ResNet" in name else (1, 3, 224, 224))
        sessions = {"base": stock(model, 1)}
        for target in ("ort-web", "opencv@4", "ort-qnn", "portable"):
            result = onnxpad.fix(model, target=target, verify=False)
            if set(result.report.windows) - {"found", "kept"}:
                sessions[target] = stock(result.model, 1)
        yield name, ratios(sessions, feeds)


def any_size(length):
    net = nn.Sequential(
        *(nn.Conv1d(32, 32, 7, padding=3, padding_mode="reflect") for _ in range(6))
    )
    model, feeds = exported(net, (1, 32, length), dynamic_axes={"x": {2: "n"}})
    fixed = {"base": {}, "--any-size": {"any_size": True}}
    made = {k: onnxpad.fix(model, verify=False, **how).model for k, how in fixed.items()}
    return f"six reflecting Conv1d on {length:,} samples", ratios(
        {k: stock(m, 1) for k, m in made.items()}, feeds
    )


def reflecting():
    (model, feeds), (twin, _) = (
        exported(style_transfer(m), (1, 3, 256, 256)) for m in ("reflect", "zeros")
    )
    sessions = {
        "onnxruntime": stock(model, 1),
        "onnxpad.session, custom op": ours(model, 1, custom_op=True),
        "a blocked file": stock(onnxpad.fix(model, blocked=True, verify=False).model, 1),
    }
    return "style transfer, over its zero-padded twin", ratios(sessions, feeds, stock(twin, 1))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(cpu())
    for name, row in (*repairs(), any_size(24000), any_size(64), reflecting()):
        print(f"{name}:", ", ".join(f"{who} {ratio:.2f}" for who, ratio in row.items()))
