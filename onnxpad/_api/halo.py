"""`onnxpad halo`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxpad._files.load import load
from onnxpad._stream.split import Cuts
from onnxpad._tiles.halo import axes_of, recipe


@dataclass(frozen=True)
class HaloReport:
    """If the one dynamic axis has no halo, `streams_from` is the first tensor that can stream."""

    axes: list[dict[str, Any]]
    streams_from: str | None


def halo_report(model: Path) -> HaloReport:
    axes, tail = list(axes_of(source := load(model)).values()), None
    dynamic = [axis for axis in axes if axis.axis in axis.reading.varying]
    if len(dynamic) == 1 and dynamic[0].halo.size is None:
        tail = Cuts(source, {}, dynamic[0].reading).longest()
    return HaloReport([*map(recipe, axes)], tail.name if tail else None)
