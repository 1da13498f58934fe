"""Stages against the whole run, and beside a blended overlap. Both nets have random weights.

Each run has a process of its own, and its time includes opening the model. It takes ten minutes.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
from process import measure
from timing import cpu

import onnxpad

# The input's shape, the tile, and how many times larger the output is.
NETS = {"decoder": ((1, 4, 96, 96), 32, 8), "esrgan": ((1, 3, 384, 384), 128, 4)}


def decoder():
    """Stable Diffusion's: 30 GroupNorms, and attention in the middle."""
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), layers_per_block=2)


def esrgan():
    """RRDBNet at its full depth: 23 blocks of 15 convolutions."""
    import torch
    from torch import nn

    def conv(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    class Dense(nn.ModuleList):
        def __init__(self):
            super().__init__(conv(64 + 32 * i, 32 if i < 4 else 64) for i in range(5))

        def forward(self, x):
            *growing, last = self
            seen = [x]
            for layer in growing:
                seen.append(nn.functional.leaky_relu(layer(torch.cat(seen, 1)), 0.2))
            return x + 0.2 * last(torch.cat(seen, 1))

    class Residual(nn.Sequential):
        def forward(self, x):
            return x + 0.2 * super().forward(x)

    blocks = (Residual(Dense(), Dense(), Dense()) for _ in range(23))
    up = ([nn.Upsample(scale_factor=2), conv(64, 64), nn.LeakyReLU(0.2)] for _ in range(2))
    tail = conv(64, 64), nn.LeakyReLU(0.2), conv(64, 3)
    return nn.Sequential(conv(3, 64), Residual(*blocks, conv(64, 64)), *itertools.chain(*up), *tail)


def export(name, path):
    import torch

    torch.manual_seed(0)
    net, x = {"decoder": decoder, "esrgan": esrgan}[name](), torch.zeros(*NETS[name][0][:2], 8, 8)
    axes = {"x": {2: "h", 3: "w"}}
    torch.onnx.export(net.eval(), (x,), path, dynamo=False, input_names=["x"], dynamic_axes=axes)


def picture(shape):
    """Noise that is brighter at the bottom, as no part of a real picture stands for all of it."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    return x + np.linspace(-1, 1, shape[2], dtype=np.float32)[:, None]


def blended(session, x, tile, scale):
    """Tiles that overlap by a quarter, and fade into each other there."""
    size, fade = x.shape[2], tile * scale // 4
    steps = np.arange(1, tile * scale + 1, dtype=np.float32)
    ramp = np.minimum(np.minimum(steps, steps[::-1]), fade)
    total, weight = np.zeros((2, 1, 3, size * scale, size * scale), np.float32)
    starts = [*range(0, size - tile, tile * 3 // 4), size - tile]
    for corner in itertools.product(starts, starts):
        [y] = session.run(None, {"x": x[(..., *(slice(n, n + tile) for n in corner))]})
        where = ..., *(slice(n * scale, (n + tile) * scale) for n in corner)
        total[where] += y * np.outer(ramp, ramp)
        weight[where] += np.outer(ramp, ramp)
    return total / weight


def run(name, folder, how):
    (shape, tile, scale), path = NETS[name], f"{folder}/{name}.onnx"
    if how == "stages":
        [y] = onnxpad.tiled(path, tile=tile).run({"x": picture(shape)})
    elif how == "blended":
        y = blended(onnxpad.session(path), picture(shape), tile, scale)
    else:
        [y] = onnxpad.session(path).run(None, {"x": picture(shape)})
    np.save(f"{folder}/{how}.npy", y)


def main(folder):
    print(f"{cpu()}\n| Against the whole run | Time | Peak memory | Largest error, over the peak |")
    for name in NETS:
        export(name, Path(folder, f"{name}.onnx"))
        seconds, peak = measure(__file__, name, folder, "whole")
        wanted = np.load(f"{folder}/whole.npy")
        print(f"| {name}, whole | {seconds:.0f} s | {peak:.0f} MiB | |")
        for how in ("stages", "blended"):
            time, memory = np.divide(measure(__file__, name, folder, how), (seconds, peak))
            error = np.abs(np.load(f"{folder}/{how}.npy") - wanted).max() / np.abs(wanted).max()
            print(f"| {name}, {how} | {time:.2f} | {memory:.2f} | {error:.1g} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        run(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(temporary)
