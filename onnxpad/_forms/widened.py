"""Another form, between a Cast to a wider type that holds every value and a Cast back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxpad._forms.small_graph import Builder, Unavailable
from onnxpad._meaning.pad import Pad, decode_fill, encode_fill

Write = Callable[[Builder, ir.Value, Pad], ir.Value]

_NARROW = ("bool", "int8", "uint8", "int16", "uint16")


def widened(inner: Write) -> Write:
    def write(b: Builder, x: ir.Value, pad: Pad) -> ir.Value:
        if pad.dtype is None or pad.dtype.name not in _NARROW:
            raise Unavailable
        wide = np.dtype(np.float32)
        fill = pad.fill and encode_fill(decode_fill(pad.fill, pad.dtype).astype(wide))
        return b.cast(inner(b, b.cast(x, wide), replace(pad, dtype=wide, fill=fill)), pad.dtype)

    return write
