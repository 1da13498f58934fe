"""What `mask` claims: a mixed batch with noise in its padding equals each item's own run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxpad._compare.compare import Run
from onnxpad._compare.inputs import Feeds, Inputs, noise
from onnxpad._files.load import Source
from onnxpad._flow.axes import by_name
from onnxpad._flow.layout import FollowedAxis
from onnxpad._flow.lengths import Lengths
from onnxpad._mask.build import Masked, MaskedTensor
from onnxpad._meaning.pad import Array
from onnxpad._verify.claims import Checks, Claim, Open, then

_ITEMS = 4
_USUAL = 48


def batches(
    made: Masked, inputs: Inputs, bucket: Mapping[FollowedAxis, int], count: int | None
) -> list[Feeds]:
    """Padded batches of `count` items. Their lengths run from the padded one down to the least."""
    choices, given = {}, inputs.given_sizes()
    for axis, lengths in made.lengths.items():
        usual = max(_USUAL, lengths.least + 3 * lengths.stride, inputs.shortest(axis.name))
        top = bucket.get(axis) or given.get(axis.name) or min(usual, inputs.longest(axis.name))
        choices[axis] = _mixed(lengths, top if axis in bucket else lengths.near(top))
    tops = {axis: each[0] for axis, each in choices.items()}
    size, result = count or _ITEMS, []
    for first in range(0, _ITEMS, size):
        feeds = inputs.at(by_name(tops | ({made.batch: size} if made.batch else {})))
        # On a second axis the items come in another order, so that none is short on all.
        own = {
            axis: np.array([each[(first + i) * (1 + 2 * n) % _ITEMS] for i in range(size)])
            for n, (axis, each) in enumerate(choices.items())
        }
        result.append(_with_lengths(made, feeds, own))
    return result


def _mixed(lengths: Lengths, top: int) -> list[int]:
    wanted = (top - 1, lengths.least, (top + lengths.least) // 2 - 1)
    return [top, *(min(lengths.near(n), top) for n in wanted)]


def _with_lengths(made: Masked, feeds: Feeds, own: Mapping[FollowedAxis, Array]) -> Feeds:
    columns = {
        (str(at.value.name), at.position): -(-lengths * step.denominator // step.numerator)
        for axis, lengths in own.items()
        for at, step in axis.inputs.items()
    }
    for name, tensor in made.inputs.items():
        if tensor.lengths:
            table = np.stack([columns[name, i] for i in tensor.axes], 1).astype(np.int64)
            feeds[tensor.lengths] = table if len(tensor.axes) > 1 else table[:, 0]
            x = feeds[name]
            rest = noise(x.shape, x.dtype, np.random.default_rng(0))
            feeds[name] = _padded_with(rest, x, tensor, table)
    return feeds


def _index(tensor: MaskedTensor, rank: int, item: int, lengths: Any) -> tuple[slice, ...]:
    index = [slice(None)] * rank
    if tensor.batch is not None:
        index[tensor.batch] = slice(item, item + 1)
    for axis, length in zip(
        tensor.axes, np.ravel(lengths[item]) if tensor.axes else (), strict=True
    ):
        index[axis] = slice(length)
    return tuple(index)


def _padded_with(rest: Array, x: Array, tensor: MaskedTensor, lengths: Array) -> Array:
    for item in range(len(lengths)):
        index = _index(tensor, x.ndim, item, lengths)
        rest[index] = x[index]
    return rest


def _count(made: Masked, feeds: Feeds) -> int:
    return next(len(feeds[each.lengths]) for each in made.inputs.values() if each.lengths)


def _singles(made: Masked, original: Run) -> Run:
    """Run each item alone, and give the outputs of all, one item after the other."""

    def run(feeds: Feeds) -> Any:
        outputs: list[Any] = []
        for item in range(_count(made, feeds)):
            own = {}
            for name, tensor in ((k, t) for k, t in made.inputs.items() if k in feeds):
                x = feeds[name]
                x = x[_index(tensor, x.ndim, item, feeds.get(tensor.lengths or ""))]
                if made.batch and made.batch.fixed and tensor.batch is not None:
                    x = np.repeat(x, made.batch.fixed, tensor.batch)
                own[name] = np.asarray(x, order="C")
            if not isinstance(ys := original(own), Sequence):
                return ys
            pairs = zip(ys, made.outputs.values(), strict=True)
            outputs += (y if t.batch is None else y.take([0], t.batch) for y, t in pairs)
        return outputs

    return run


def _items(made: Masked, feeds: Feeds, outputs: Sequence[Any]) -> Iterator[Any]:
    """Cut each item's result out by its lengths. One whose padding is not zero stays whole."""
    named = dict(zip((y.name for y in made.model.graph.output), outputs, strict=True))
    for item in range(_count(made, feeds)):
        for name, tensor in made.outputs.items():
            if not isinstance(y := named[name], np.ndarray):
                yield y
                continue
            whole = y if tensor.batch is None else y.take([item], tensor.batch)
            own = y[_index(tensor, y.ndim, item, named.get(tensor.lengths or ""))]
            yield own if np.count_nonzero(own) == np.count_nonzero(whole) else whole


def claim(made: Masked, original: Source, result: Source, feeds: Sequence[Feeds]) -> Claim:
    def batched(open: Open) -> Run:
        return then(open(result), lambda given, ys: list(_items(made, given, ys)))

    return Claim(
        "a mixed batch with noise in its padding, against each item alone",
        batched,
        lambda open: _singles(made, open(original)),
        feeds,
        count=len(feeds),
        outputs=[*range(len(made.outputs))] * _count(made, feeds[0]),
    )


def error_of_zeros(
    made: Masked, original: Source, batches: Sequence[Feeds], checks: Checks
) -> tuple[float, float] | None:
    """How far the original is off on a batch that is padded with zeros, and its largest value."""
    run, errors, values = checks.open(original), [], []
    for feeds in batches:
        plain = {name: feeds[name] for name in made.inputs if name in feeds}
        for name, tensor in ((k, t) for k, t in made.inputs.items() if t.lengths):
            x = plain[name]
            plain[name] = _padded_with(np.zeros_like(x), x, tensor, feeds[str(tensor.lengths)])
        got, wanted = run(plain), _singles(made, run)(feeds)
        if not (isinstance(got, Sequence) and isinstance(wanted, Sequence)):
            return None
        tensors = list(made.outputs.values())
        for number, own in enumerate(wanted):
            item, index = divmod(number, len(tensors))
            if isinstance(own, np.ndarray) and own.dtype.kind in "fiub":
                tensor, own = tensors[index], np.nan_to_num(own.astype(float))  # noqa: PLW2901
                lengths = {item: [own.shape[axis] for axis in tensor.axes]}
                y = got[index][_index(tensor, own.ndim, item, lengths)].astype(float)
                errors.append(np.abs(np.nan_to_num(y) - own).max(initial=0))
                values.append(np.abs(own).max(initial=0))
    return (float(max(errors)), float(max(values))) if errors else None
