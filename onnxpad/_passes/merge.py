"""Takes two Pads in a row as one, where that is the same at every length.

They must have one mode and one fill, and constant amounts. Any two merge on different axes. On the
same axis only constant and edge pads do, and only if neither crops.
"""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnxpad._edit.editor import Editor
from onnxpad._forms.choice import Cost, Goal
from onnxpad._meaning.pad import LONGEST, Axis, Mode, Pad
from onnxpad._passes.log import Log
from onnxpad._passes.rewrite import form_for, is_single_pad
from onnxpad._read.pads import Site

_MOST_AT_ONCE = 64


def merge(sites: list[Site], editor: Editor, goal: Goal, log: Log) -> list[Site]:
    """Returns the sites with each merged pair as one, for the rewrite pass to write."""

    def cost(site: Site) -> Cost | None:
        form = form_for(site, editor.facts, goal)
        return form.cost(goal) if form else None

    kept: dict[ir.Value, Site] = {}
    mergeable: set[ir.Value] = set()
    for site in sites:
        kept[site.output] = site
        if not is_single_pad(site):
            continue
        mergeable.add(site.output)
        between = editor.current(site.source)
        if between not in mergeable or len(between.uses()) > 1 or between.is_graph_output():
            continue
        first = kept[between]
        if first.last.graph is not site.last.graph or len(first.nodes) >= _MOST_AT_ONCE:
            continue
        if (pad := combined(first.pad, site.pad)) is None:
            continue
        both = Site(pad, (*first.nodes, site.last), first.source)
        together, apart = cost(both), [c for c in (cost(first), cost(site)) if c is not None]
        if together is not None and together <= max(apart, default=together):
            log.record(first, "merged", "Merged into the Pad after it.")
            del kept[between]
            kept[site.output] = both
    return list(kept.values())


def combined(first: Pad, second: Pad) -> Pad | None:
    if (first.mode, first.fill) != (second.mode, second.fill) or first.fill is None:
        return None
    if first.shape is None or not (first.is_fixed and second.is_fixed):
        return None
    axes = {axis.index: axis for axis in first.axes}
    for axis in second.axes:
        earlier = axes.setdefault(axis.index, axis)
        if earlier is axis:
            continue
        if first.mode not in (Mode.CONSTANT, Mode.EDGE) or earlier.may_crop or axis.may_crop:
            return None
        assert earlier.fixed and axis.fixed
        begin, end = (a + b for a, b in zip(earlier.fixed, axis.fixed, strict=True))
        if max(begin, end) > LONGEST:
            return None
        axes[axis.index] = Axis(axis.index, earlier.size, begin, end)
    return replace(first, axes=()).with_axes(axes.values())
