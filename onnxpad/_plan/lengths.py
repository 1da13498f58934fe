"""Turns "this axis must be 7 long" into "the model's input must be 25 long"."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from onnxpad._analysis import symbols
from onnxpad._analysis.symbols import Integer, Symbol
from onnxpad._findings import MinLength
from onnxpad._meaning.pad import Axis, Pad, why_invalid
from onnxpad._read.site import PadSite, Site
from onnxpad._targets import Objection
from onnxpad._targets.conditions import min_safe_length
from onnxpad._targets.limit import Applies

_ONE_BY_ONE = 64
_FARTHEST = 1 << 24


def for_axis(site: Site, length: int) -> MinLength:
    """The input length that keeps each dynamic axis that the site pads at least `length` long."""
    values = _of_inputs(site, lambda pad: any(a.size < length for a in _dynamic(site, pad)))  # type: ignore[operator]
    return values or MinLength(length)


def to_avoid(site: Site, objection: Objection) -> MinLength | None:
    """The length from which an objection that holds only on some inputs no longer applies."""
    if objection.certain:
        return None
    if objection.min_input_length:
        return MinLength(objection.min_input_length, _names(_inputs(site)))

    def applies(pad: Pad) -> bool:
        is_defined = not any(why_invalid(pad.mode, a.size, *a.constant) for a in pad.axes)  # type: ignore[arg-type, misc]
        exact = replace(objection.op, pad=pad, shape=objection.op.shape)
        return is_defined and objection.limit.when(exact) is not Applies.NO

    own = min_safe_length(objection.op)
    is_the_site = isinstance(site, PadSite) and objection.op.pad == site.pad
    return (_of_inputs(site, applies) if is_the_site else None) or (
        for_axis(site, own) if own else None
    )


def _dynamic(site: Site, pad: Pad) -> list[Axis]:
    assert isinstance(site, PadSite)
    free = {axis.index for axis in site.pad.axes if axis.size is None}
    return [axis for axis in pad.axes if axis.index in free]


def _numbers(site: Site) -> list[Integer]:
    """The size and both amounts of each padded axis."""
    if not isinstance(site, PadSite) or site.sizes is None:
        return list((site.sizes or ())[2:])
    rank, values = len(site.sizes), list[Integer]()
    for axis in site.pad.axes:
        values += (site.sizes[axis.index], *(axis.constant or site.amounts[axis.index :: rank]))
    return values


def _inputs(site: Site) -> list[Symbol]:
    """The axes of the model's inputs that decide the site, if nothing else has a say."""
    values = symbols.leaves(_numbers(site))
    return values if all(leaf.name for leaf in values) else []


def _names(leaves: list[Symbol]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(leaf.name) for leaf in leaves))


def _of_inputs(site: Site, fails: Callable[[Pad], bool]) -> MinLength | None:
    """The input length from which the site no longer `fails`, if the inputs alone decide that.

    Short lengths are tried one by one. Beyond them, a longer one is taken to be no worse.
    """
    leaves, numbers = _inputs(site), _numbers(site)
    if not leaves or not isinstance(site, PadSite):
        return None
    pad = site.pad

    @functools.cache
    def fails_at(length: int) -> bool:
        values = symbols.evaluate(numbers, lambda leaf: min(max(length, leaf.low), leaf.high))
        axes = [Axis(axis.index, *values[3 * i : 3 * i + 3]) for i, axis in enumerate(pad.axes)]
        return fails(replace(pad, axes=tuple(axes)))

    if fails_at(_FARTHEST):
        return None
    low, high = max((n for n in range(_ONE_BY_ONE + 1) if fails_at(n)), default=None), _FARTHEST
    if low is None:
        return None
    while low >= _ONE_BY_ONE and high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fails_at(middle) else (low, middle)
    return MinLength(low + 1, _names(leaves))
