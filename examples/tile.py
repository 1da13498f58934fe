"""Makes Stable Diffusion's autoencoder seamless, from its .onnx file alone, and draws the seam.

    pip install diffusers && python examples/tile.py [NAME_OR_FOLDER]

It downloads stabilityai/sd-vae-ft-mse (335 MB, MIT licence), and writes seam.png.
"""

import sys

import numpy as np
import torch
from diffusers import AutoencoderKL
from PIL import Image, ImageDraw

import onnxpad

SIDE, SHOWN, ZOOM = 128, 48, 6


class RoundTrip(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.net = AutoencoderKL.from_pretrained(name)

    def forward(self, image):
        return self.net.decode(self.net.encode(image).latent_dist.mode()).sample


def texture():
    """Smooth noise with no seam of its own, since it is made of whole waves."""
    waves = np.fft.fft2(np.random.default_rng(1).standard_normal((1, 3, SIDE, SIDE)))
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(SIDE)] * 2))
    noise = np.fft.ifft2(waves * np.exp(-((frequency * 40) ** 2))).real
    return (noise / noise.std() * 0.25).astype(np.float32)


def where_four_copies_meet(path, x):
    """That part of the picture, and how much larger a step across the seam is than the others."""
    y = np.roll(onnxpad.session(path).run(None, {"image": x})[0][0], SHOWN // 2, (1, 2))
    steps = np.abs(np.diff(y, axis=2)).mean((0, 1))
    pixels = (y[:, :SHOWN, :SHOWN].transpose(1, 2, 0) * 255 + 128).clip(0, 255).astype(np.uint8)
    return pixels.repeat(ZOOM, 0).repeat(ZOOM, 1), steps[SHOWN // 2 - 1] / np.median(steps)


x = texture()
net = RoundTrip(sys.argv[1] if len(sys.argv) > 1 else "stabilityai/sd-vae-ft-mse").eval()
torch.onnx.export(net, (torch.from_numpy(x),), "vae.onnx", dynamo=False, input_names=["image"])

report = onnxpad.edit("vae.onnx", "seamless.onnx", mode="wrap").report
print(report.findings[0].cause)
for step in report.verification[:2]:
    print(f"{step.status}: {step.detail}")

picture = Image.new("RGB", (2 * SHOWN * ZOOM + 12, SHOWN * ZOOM + 24), "white")
for place, (title, path) in enumerate({"before": "vae.onnx", "after": "seamless.onnx"}.items()):
    pixels, step = where_four_copies_meet(path, x)
    print(caption := f"{title}: the step at the seam is {step:.1f} times the usual")
    picture.paste(Image.fromarray(pixels), (left := place * (SHOWN * ZOOM + 12), 0))
    ImageDraw.Draw(picture).text((left, SHOWN * ZOOM + 5), caption, "black", font_size=13)
picture.save("seam.png")
