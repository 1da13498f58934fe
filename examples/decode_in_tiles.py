"""Decodes a picture with Stable Diffusion's decoder in tiles, and draws what its norms do to them.

    pip install diffusers && python examples/decode_in_tiles.py [NAME_OR_FOLDER]

It downloads stabilityai/sd-vae-ft-mse (335 MB, MIT licence), and writes norm_seam.png.
"""

import sys

import numpy as np
import torch
from diffusers import AutoencoderKL
from PIL import Image, ImageDraw

import onnxpad

LATENT, TILE, OVERLAP = 48, 24, 4


def sunset(side):
    """A sky, a sun and dark hills, so that no tile is like the whole. Values are from -1 to 1."""
    y, x = np.mgrid[0 : 1 : side * 1j, 0 : 1 : side * 1j][..., None]
    colours = (1 - y) * [-0.6, -0.2, 0.6] + y * [1, 0.3, -0.5]
    colours = np.where(np.hypot(x - 0.75, y - 0.62) < 0.09, [1, 0.9, 0.5], colours)
    colours = np.where(y > 0.75 + 0.06 * np.sin(7 * x), [-0.9, -0.7, -0.8], colours)
    return torch.tensor(colours.transpose(2, 0, 1)[None], dtype=torch.float32)


net = AutoencoderKL.from_pretrained(sys.argv[1] if sys.argv[1:] else "stabilityai/sd-vae-ft-mse")
side = LATENT * 2 ** (len(net.decoder.up_blocks) - 1)
z = net.encode(sunset(side)).latent_dist.mode().detach()
decoder = torch.nn.Sequential(net.post_quant_conv, net.decoder).eval()
names = {"input_names": ["z"], "dynamic_axes": {"z": {2: "height", 3: "width"}}}
torch.onnx.export(decoder, (z[..., :8, :8],), "decoder.onnx", dynamo=False, **names)

feeds = {"z": z.numpy()}
[whole] = onnxpad.session("decoder.onnx").run(None, feeds)
picture = Image.new("RGB", (2 * side + 12, side + 24), "white")
for place, (title, halo) in enumerate({"with a plain overlap": OVERLAP, "in stages": None}.items()):
    [y] = onnxpad.tiled("decoder.onnx", tile=TILE, halo=halo).run(feeds)
    print(caption := f"{title}: the largest error is {np.abs(y - whole).max():.1g}")
    pixels = (y[0].transpose(1, 2, 0) * 127.5 + 128).clip(0, 255).astype(np.uint8)
    picture.paste(Image.fromarray(pixels), (left := place * (side + 12), 0))
    ImageDraw.Draw(picture).text((left, side + 5), caption, "black", font_size=13)
picture.save("norm_seam.png")
