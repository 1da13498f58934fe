"""For `edit`: makes every border on some of the input's axes one of another mode.

- A pad, in any spelling, takes the mode. If it crops too, it does so afterwards.
- A convolution or a pool has its padding on those axes moved out into such a pad.
- A ConvTranspose or a Resize gets as many elements more as it can reach, and a longer crop.

What was quantised stays so, and there a zero is the zero point.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpad._analysis import folding, symbols
from onnxpad._analysis.values import Facts, is_pad
from onnxpad._edit.editor import int64s
from onnxpad._edit.names import EDITED, TO_MULTIPLE
from onnxpad._edit.patch import Fragment, Replacement
from onnxpad._files.convert import all_nodes, name_of
from onnxpad._forms import windows
from onnxpad._forms.catalogue import pad_builder
from onnxpad._forms.pad_node import pad_and_slice
from onnxpad._forms.small_graph import END, Builder, Unavailable, crop, resized, split
from onnxpad._meaning.pad import Axis, Mode, Pad
from onnxpad._meaning.window import Undefined, Window
from onnxpad._passes import rewrite
from onnxpad._passes import windows as window_pass
from onnxpad._passes.context import Context
from onnxpad._read.axes import RESIZES, Axes, InputAxis
from onnxpad._read.describe import past_a_pair, quantised_between
from onnxpad._read.site import PadSite, Site
from onnxpad._read.windows import is_window, window_of

_UNTRACED = "its axis does not follow from an axis of the model's inputs"
_FINEST = 64  # a Resize by a ratio with a larger denominator would need as long a border


@dataclass(frozen=True)
class Border:
    """A border that is changed on these `axes` of its input.

    A Resize has the `scales` of those axes. It `assumes_multiple` if they hold only at multiples of
    the net's stride.
    """

    change: Replacement
    axes: Collection[int]
    scales: Mapping[int, Fraction] = field(default_factory=dict)
    assumes_multiple: bool = False


@dataclass(frozen=True)
class Unchanged:
    """A border that stays. Unless `is_certain`, it may lie on an axis that was not asked for."""

    node: ir.Node
    why: str
    is_certain: bool = True


class _Left(Exception):
    """Why a border stays as it is."""


class _Untraced(_Left):
    """Nothing tells which of the input's axes a border lies on."""


def propose(
    context: Context, axes: Axes, chosen: Collection[InputAxis] | None, mode: Mode
) -> tuple[list[Border], list[Unchanged]]:
    """Sort the borders on the `chosen` axes, or on any spatial one, by whether they can change."""
    changer, borders, unchanged = _Changer(context, axes, chosen, mode), [], []
    for node in all_nodes(context.facts.model):
        try:
            if border := changer.change(node):
                borders.append(border)
        except _Untraced as reason:
            site = context.ending_in.get(node.outputs[0])
            is_loose = isinstance(site, PadSite) and not site.around.readers
            unchanged.append(Unchanged(node, str(reason), is_certain=not is_loose))
        except _Left as reason:
            unchanged.append(Unchanged(node, str(reason)))
        except (Unavailable, Undefined):
            why = f"no Pad at opset {context.facts.opset} says what it would then need"
            unchanged.append(Unchanged(node, why))
    return borders, unchanged


class _Changer:
    def __init__(
        self, context: Context, axes: Axes, chosen: Collection[InputAxis] | None, mode: Mode
    ) -> None:
        self._context, self._facts, self._axes, self._mode = context, context.facts, axes, mode
        self._chosen, self._is_any = set(chosen or axes.spatial), chosen is None
        self._rank = len({axis.position for axis in axes.spatial})

    def change(self, node: ir.Node) -> Border | None:
        site = self._context.ending_in.get(node.outputs[0]) if node.outputs else None
        if isinstance(site, PadSite):
            return self._pad(site)
        if site and site.obstacle:
            raise _Left(site.obstacle)
        if type(site) is Site and TO_MULTIPLE not in name_of(node) and _is_a_pad(site):
            raise _Left("an earlier `fix` wrote it in a form that is not read back")
        if node.op_type in RESIZES and not node.domain:
            return self._resize(node)
        if self._mode is Mode.CONSTANT:
            return None
        if (window := window_of(node, self._facts)) is not None:
            return self._window(node, window)
        given = self._facts.attributes(node)
        pads = any(np.ravel(given.get("pads") or 0)) or "SAME" in str(given.get("auto_pad"))
        if node.op_type in ("GridSample", "ConvTranspose") or (pads and not is_window(node)):
            raise _Left(f"the border of this {node.op_type} is not one that onnxpad reads")
        return None

    def _among(self, x: ir.Value | None, indices: Collection[int], *, is_spatial: bool) -> set[int]:
        """The `indices` of `x` that follow a chosen axis.

        If the user chose none, an axis that cannot be traced counts too if it `is_spatial`.
        """
        origins = {i: self._axes.of(x, i) for i in indices}
        if None in origins.values() and not (self._is_any and is_spatial):
            raise _Untraced(_UNTRACED)
        return {i for i, origin in origins.items() if not origin or origin.axis in self._chosen}

    def _pad(self, site: PadSite) -> Border | None:
        pad, readers = site.pad, site.around.readers
        growing = [axis.index for axis in pad.axes if axis.may_grow]
        is_ours = TO_MULTIPLE in name_of(site.last)
        if pad.mode is self._mode or is_ours or self._facts.is_constant(site.source):
            return None
        # Where a pad of the channels stands beside it, a traced axis tells what the others are.
        traced = [i for i in range(len(pad.shape or ())) if self._is_spatial(site.source, i)]
        if self._rank and len(traced) >= self._rank:
            growing = [i for i in growing if i in traced or self._axes.of(site.source, i)]
        feeds = any(len(window.spans) >= self._rank for window in readers)
        if not (
            mine := self._among(
                site.source, growing, is_spatial=feeds and min(growing, default=2) > 1
            )
        ):
            return None
        b = pad_builder(pad, self._facts.opset, site.around)
        ours = [axis for axis in pad.axes if axis.index in mine]
        y = self._grown(b, site.source, pad.with_axes(split(axis)[0] for axis in ours))
        rest = resized(pad, [replace(axis, size=None) for axis in ours])
        y = _padded(b, crop(b, y, ours), rest.with_axes(a for a in pad.axes if a not in ours))
        return Border(replace_pad(site, b.finish(y), self._context), mine)

    def _is_spatial(self, x: ir.Value, index: int) -> bool:
        origin = self._axes.of(x, index)
        return origin is not None and origin.axis in self._axes.spatial

    def _window(self, node: ir.Node, window: Window) -> Border | None:
        x, *others = self._facts.inputs(node)
        assert x is not None
        quantised = quantised_between(x, node.outputs[0], self._facts)
        b, operands = windows.builder(window, [*map(bool, others)], self._facts.opset, quantised)
        is_transposed = window.op == "ConvTranspose"
        pad = windows.reach_beyond(window) if is_transposed else windows.as_pad(b, window)
        indices = [axis.index for axis in pad.axes]
        if not (mine := self._among(x, indices, is_spatial=len(window.spans) >= self._rank)):
            return None
        if window.gives_indices:
            raise _Left("the indices that it returns would change")
        moved = pad.with_axes(axis for axis in pad.axes if axis.index in mine)
        y = self._grown(b, x, moved)
        if is_transposed:
            bare = windows.cropping(window, moved)
        else:
            rest = [axis for axis in pad.axes if axis.index not in mine]
            open_ended = pad.with_axes(axis for axis in rest if not axis.constant)
            overhangs = any(s.ceil for i, s in enumerate(window.spans, 2) if i not in mine)
            if window.op == "AveragePool" and (
                overhangs if window.counts_padding else open_ended.axes
            ):
                raise _Left("its average on the other axes would change")
            y = _padded(b, y, replace(open_ended, fill=window.fill))
            stated: Any = pad.with_axes(axis for axis in rest if axis.constant).amounts
            rank = len(window.shape)
            bare = window.with_pads([*stated[2:rank], *stated[rank + 2 :]], (None,) * rank)
        outputs = windows.operator(b, bare, y, operands)
        return Border(replace_window(node, window, b, outputs, self._facts), mine)

    def _resize(self, node: ir.Node) -> Border | None:
        facts, x, given = self._facts, node.inputs[0], self._facts.attributes(node)
        kind, coordinates = given.get("mode", "nearest"), "asymmetric"
        if facts.opset >= 11:
            coordinates = given.get("coordinate_transformation_mode", "half_pixel")
        rounds = facts.opset >= 11 and given.get("nearest_mode", "round").startswith("round")
        floors = facts.opset < 11 or given.get("nearest_mode") == "floor"
        stays_inside = coordinates == "align_corners" or (
            floors if coordinates == "asymmetric" else rounds
        )
        is_clamped = not given.get("exclude_outside") and not given.get("antialias")
        if (kind == "nearest" and stays_inside) or (self._mode is Mode.EDGE and is_clamped):
            return None
        old, new = (self._axes.sized[value].shape for value in (x, node.outputs[0]))
        if old is None or new is None or None in given.values():
            raise _Left("its sizes or its attributes are not known")
        changed = [
            i for i, n in enumerate(old) if n != 1 and (n != new[i] or (n is None and i > 1))
        ]
        if not (mine := self._among(x, changed, is_spatial=len(changed) >= self._rank)):
            return None
        if coordinates in ("align_corners", "tf_crop_and_resize"):
            raise _Left(f"with {coordinates} its samples depend on the whole length")
        scales = {i: _scale(node, i, facts, self._axes.sized) for i in sorted(mine)}
        support = {"nearest": 1, "linear": 1}.get(kind, 2)
        margins = _margins(scales, support)
        if _is_cropped(node, {i: int(margins[i] * scales[i]) for i in scales}, facts):
            return None  # as after an earlier edit, no sample that is kept reads past the edge
        is_steady = all(_holds_at_every_size(node, *pair, facts) for pair in scales.items())
        change = extend_resize(node, scales, support, self._mode, facts)
        return Border(change, mine, scales, assumes_multiple=not is_steady)

    def _grown(self, b: Builder, x: ir.Value, pad: Pad) -> ir.Value:
        """Pad the builder's input, which stands for `x`, in the new mode."""
        return _padded(b, b.x, in_mode(pad, self._mode, x, self._facts))


def in_mode(pad: Pad, mode: Mode, x: ir.Value, facts: Facts) -> Pad:
    """The pad of `x` in another mode. Constant mode fills with what stands for zero in `x`."""
    fill = facts.zero_of(x) if mode is Mode.CONSTANT else b""
    if fill is None:
        raise _Left("its zero point is not one constant")
    return replace(pad, mode=mode, fill=fill)


def replace_pad(site: PadSite, model: ir.Model, context: Context) -> Replacement:
    inputs, needs_first = rewrite.bind(site, model, context)
    last = model.graph[-1]
    main = last if is_pad(last) and is_pad(site.last) else None
    return Replacement(site.last, Fragment(model.graph, inputs, main, EDITED), needs_first)


def replace_window(
    node: ir.Node, window: Window, b: Builder, outputs: Sequence[ir.Value], facts: Facts
) -> Replacement:
    model, x = b.finish(*outputs), node.inputs[0]
    assert x is not None
    inputs = window_pass.bind(model, window, node, x, facts)
    return Replacement(node, Fragment(model.graph, inputs, b.main_node, EDITED))


def extend_resize(
    node: ir.Node, scales: Mapping[int, Fraction], support: int, mode: Mode, facts: Facts
) -> Replacement:
    """Pad by as much as a filter of this `support` reads, resize as before, and crop."""
    x, given = node.inputs[0], facts.attributes(node)
    assert x is not None
    fact, margins = facts[x], _margins(scales, support)
    dtype, rank = fact.dtype.numpy() if fact.dtype else None, len(fact.dims or ())
    b = Builder(facts.opset, dtype, fact.shape, (), quantised_between(x, node.outputs[0], facts))
    cuts = {i: int(margins[i] * scale) for i, scale in scales.items()}
    pad = in_mode(Pad(mode, dtype, (None,) * rank, ()), mode, x, facts)
    y = _padded(b, b.x, pad.with_axes(Axis(i, None, n, n) for i, n in margins.items()))
    inputs = {f"in{i}": value for i, value in enumerate(facts.inputs(node)) if i and value}
    operands = [y, *(v and b.input(f"in{i}") for i, v in enumerate(facts.inputs(node)) if i)]
    if _has_sizes(node, facts):
        listed = (axis % rank for axis in given.get("axes", range(rank)))
        operands[3] = b.op("Add", operands[3], int64s(2 * cuts.get(i, 0) for i in listed))
    b.main_node = main = b.node(node.op_type, operands, given)
    y = b.slice(main.outputs[0], [(i, n, -n or END) for i, n in cuts.items()])
    return Replacement(node, Fragment(b.finish(y).graph, {"x": x, **inputs}, main, EDITED))


def _margins(scales: Mapping[int, Fraction], support: int) -> dict[int, int]:
    """Whole numbers of input elements that become whole numbers of output elements."""
    return {
        i: math.ceil(support * max(1 / s, Fraction(1)) / s.denominator) * s.denominator
        for i, s in scales.items()
    }


def _is_cropped(node: ir.Node, cuts: Mapping[int, int], facts: Facts) -> bool:
    """Whether the node's only reader crops at least `cuts` from both ends of those axes."""
    y = past_a_pair(node.outputs[0])
    readers = [reader for reader, _ in y.uses()]
    if [n.op_type for n in readers] != ["Slice"] or y.is_graph_output():
        return False
    contents = [facts[value].content for value in readers[0].inputs]
    try:
        bounds = folding.slice_arguments(contents, facts.attributes(readers[0]))
    except folding.CANNOT_FOLD:
        return False
    cropped = {
        axis: min(start, -stop)
        for axis, start, stop, step in bounds
        if isinstance(start, int) and isinstance(stop, int) and step == 1
    }
    return all(cropped.get(axis, 0) >= cut for axis, cut in cuts.items())


def _is_a_pad(site: Site) -> bool:
    """Whether nodes of ours add to an axis, as opposed to cropping it or scaling an average."""
    return any(op.type in ("Concat", "Gather") for op in site.ops)


def _padded(b: Builder, x: ir.Value, pad: Pad) -> ir.Value:
    return pad_and_slice(b, x, pad, is_whole=False)


def _has_sizes(node: ir.Node, facts: Facts) -> bool:
    return len(inputs := facts.inputs(node)) > 3 and facts[inputs[3]].shape != (0,)


def _scale(node: ir.Node, axis: int, facts: Facts, sized: Facts) -> Fraction:
    """What a Resize multiplies a length by, when the inputs are multiples of the stride."""
    given, ends = facts.attributes(node), (node.inputs[0], node.outputs[0])
    if _has_sizes(node, facts):
        old, new = ((sized[value].shape or ())[axis] for value in ends)
        is_plain = given.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        scale = Fraction(new, old) if old and new and is_plain else Fraction(0)
    else:
        inputs = facts.inputs(node)
        scales = given.get("scales") or facts[inputs[-1 if len(inputs) < 4 else 2]].constant
        if scales is None:
            raise _Left("its scales are known only at run time")
        rank = len(facts[ends[0]].dims or ())
        listed = [a % rank for a in given.get("axes", range(rank))]
        scale = Fraction(float(scales[listed.index(axis)]) if axis in listed else 1)
    was_open, is_open = ((facts[value].shape or ())[axis] is None for value in ends)
    if not scale or scale.denominator > _FINEST or (was_open and not is_open):
        raise _Left("its ratio is not a simple one")
    return scale


def _holds_at_every_size(node: ir.Node, axis: int, scale: Fraction, facts: Facts) -> bool:
    old, new = ((facts[value].dims or ())[axis] for value in (node.inputs[0], node.outputs[0]))
    pairs = ((old, scale.numerator), (new, scale.denominator))
    left, right = (facts.algebra.apply("Mul", *pair) for pair in pairs)
    return not _has_sizes(node, facts) or symbols.agree(left, right, where_positive=old)
