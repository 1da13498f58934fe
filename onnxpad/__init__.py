"""Makes the padding in an ONNX model right, on the accelerator and fast."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from onnxpad._report import Finding, OnnxPadError, Report

if TYPE_CHECKING:
    from onnxpad import torch as torch
    from onnxpad._api.edit import edit
    from onnxpad._api.export import export
    from onnxpad._api.fix import check, fix
    from onnxpad._api.mask import mask
    from onnxpad._api.result import Result
    from onnxpad._api.session import session
    from onnxpad._api.stream import stream
    from onnxpad._runtime.library import library_path
    from onnxpad._stream.player import Player, player
    from onnxpad._tiles.halo import Halo, halo
    from onnxpad._tiles.tiled import Tiled, tiled

__version__ = "0.1.0"
__all__ = [
    "Finding",
    "Halo",
    "OnnxPadError",
    "Player",
    "Report",
    "Result",
    "Tiled",
    "check",
    "edit",
    "export",
    "fix",
    "halo",
    "library_path",
    "mask",
    "player",
    "session",
    "stream",
    "tiled",
]

# Imported on first use: onnx takes a second to load, and torch may not be installed.
_HOMES = {
    "check": "onnxpad._api.fix",
    "edit": "onnxpad._api.edit",
    "export": "onnxpad._api.export",
    "fix": "onnxpad._api.fix",
    "Halo": "onnxpad._tiles.halo",
    "halo": "onnxpad._tiles.halo",
    "library_path": "onnxpad._runtime.library",
    "mask": "onnxpad._api.mask",
    "Result": "onnxpad._api.result",
    "session": "onnxpad._api.session",
    "stream": "onnxpad._api.stream",
    "Player": "onnxpad._stream.player",
    "player": "onnxpad._stream.player",
    "Tiled": "onnxpad._tiles.tiled",
    "tiled": "onnxpad._tiles.tiled",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "torch":
            return importlib.import_module("onnxpad.torch")
        if name not in _HOMES:
            raise AttributeError(f"module 'onnxpad' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
