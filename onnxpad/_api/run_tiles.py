"""`onnxpad run --tile`: runs a model in tiles, and holds a halo from the user against one run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxpad._api.run import Tensor, check_output, describe, named_arrays
from onnxpad._api.tiles import Tiled
from onnxpad._compare import tolerance
from onnxpad._compare.compare import difference
from onnxpad._compare.inputs import CannotGenerate, Feeds, Inputs
from onnxpad._compare.machines import Machines
from onnxpad._compare.outcome import Mismatch, NotRun
from onnxpad._files import npz
from onnxpad._files.load import Source, load
from onnxpad._files.save import write_atomically
from onnxpad._progress import Progress
from onnxpad._read.axes import InputAxis, at_lengths
from onnxpad._report import OnnxPadError
from onnxpad._runtime.sessions import one_target

_LARGEST_TENSOR = 1 << 30  # bytes. A whole run holds a few such at once.


@dataclass(frozen=True)
class Seam:
    """How one output differs from the whole run's. `share` of its elements exceed rounding."""

    output: str
    largest_error: float
    largest_value: float
    share: float


@dataclass(frozen=True)
class TiledReport:
    """`seams` is None if there was no whole run, and `not_compared` then says why."""

    target: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    halo: dict[int, int | None]
    given_halo: int | None
    seams: tuple[Seam, ...] | None
    not_compared: str | None
    output: str | None


def run_tiles(
    model: Path,
    target: str,
    given: Mapping[str, Any],
    output: str | None,
    *,
    tile: int | None,
    halo: int | None,
    progress: Progress,
) -> TiledReport:
    source = load(model)
    check_output(output, model, source)
    tiled = Tiled(source, tile, halo, target, None, progress)
    feeds = _feeds(tiled, given)
    outputs = tiled.run(feeds)
    arrays = named_arrays(source, outputs)
    if output is not None:
        write_atomically(Path(output), npz.encode(arrays))
    seams: tuple[Seam, ...] | NotRun = NotRun("the halo is the exact one")
    if halo is not None:
        progress("Running the whole input, to compare")
        seams = _seams(tiled, source, target, feeds, outputs)
    found = {position: axis.halo.size for position, axis in tiled.axes.items()}
    compared, why = (None, seams.reason) if isinstance(seams, NotRun) else (seams, None)
    return TiledReport(
        target, describe(feeds), describe(arrays), found, halo, compared, why, output
    )


def _feeds(tiled: Tiled, given: Mapping[str, Any]) -> Feeds:
    """An axis that nothing gives a length gets the model's own, or two tiles."""
    inputs = Inputs(tiled.signature, given)
    lengths: dict[str, int] = {}
    for axis in tiled.axes.values():
        names = {axis.dim(along): along.step for along in axis.inputs.values()}
        known = (n * names[name] for name, n in inputs.given_sizes().items() if name in names)
        length = next(known, axis.fixed or 2 * (tiled.tile + -tiled.tile % axis.stride))
        lengths |= {name: int(length / step) for name, step in names.items()}
    try:
        return inputs.at(lengths) | {
            k: x for k, x in inputs.given.items() if isinstance(x, np.ndarray)
        }
    except CannotGenerate as reason:
        raise OnnxPadError(f"Give inputs with --input or --shape: {reason}.") from None


def _seams(
    tiled: Tiled, source: Source, target: str, feeds: Feeds, outputs: Sequence[Any]
) -> tuple[Seam, ...] | NotRun:
    if any(a.fixed not in (None, feeds[a.name].shape[i]) for i, a in tiled.axes.items()):
        return NotRun("the model's size is fixed, so it does not take the whole input")
    if _largest_tensor(tiled, feeds) > _LARGEST_TENSOR:
        return NotRun("one tensor of the whole run would take over 1 GB")
    chosen = one_target(target)
    with Machines([chosen]) as machines:  # in a child, which a lack of memory may end
        if isinstance(runtime := machines.of(chosen), NotRun):
            return runtime
        runnable = machines.open(source, runtime, as_session=True)
        if not isinstance(whole := runnable(feeds), Sequence):
            return NotRun(f"the whole run fails: {whole.message}")
    seams = []
    for name, got, wanted in zip(runnable.names, outputs, whole, strict=True):
        if not isinstance(wanted, np.ndarray) or wanted.dtype.kind in "OU" or not wanted.size:
            continue
        precision = max(runtime.usual_precision, tolerance.precision_of(wanted.dtype))
        if isinstance(where := difference(got, wanted, tolerance.for_network(precision)), Mismatch):
            return NotRun(f"the tiles give {where.got}, and the whole run {where.wanted}")
        values = np.nan_to_num(wanted.astype(np.float64))
        error = np.abs(np.nan_to_num(got.astype(np.float64)) - values).max()
        share = where.count / wanted.size if where else 0.0
        seams.append(Seam(name, float(error), float(np.abs(values).max()), share))
    return tuple(seams)


def _largest_tensor(tiled: Tiled, feeds: Feeds) -> int:
    survey = next(iter(tiled.axes.values())).tied.survey
    graph = survey.facts.model.graph
    shapes = {value: feeds[str(value.name)].shape for value in graph.inputs if value.name in feeds}
    lengths = {InputAxis(x, i): n for x, shape in shapes.items() for i, n in enumerate(shape)}
    facts = at_lengths(survey, lengths)
    made = (facts[value].shape or () for node in graph for value in node.outputs)
    return 4 * max((math.prod(n or 1 for n in shape) for shape in made), default=0)
