"""Checks on onnxruntime that an edit does what was asked. Each has a truth of its own.

- A mode: the original, in which each border's input is extended far beyond its edge in that mode.
  Each operator then works as it always did, and what lies outside its old output is cropped away.
- Wrap: the result on a rolled input, rolled back.
- A multiple: the original on an input that NumPy has padded, cropped by NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpad import _findings as kinds
from onnxpad._analysis.values import axis_name
from onnxpad._compare.compare import Outputs, Run, Truth, compare
from onnxpad._compare.inputs import Feeds, Inputs
from onnxpad._compare.machines import Machines
from onnxpad._compare.outcome import Crashed, Failure, NotRun, Outcome, Refused
from onnxpad._edit.editor import edit
from onnxpad._edit.patch import Replacement
from onnxpad._files.convert import all_nodes, to_proto
from onnxpad._files.load import Source
from onnxpad._forms import windows
from onnxpad._forms.pad_node import pad_and_slice
from onnxpad._forms.small_graph import Builder, Unavailable, resized
from onnxpad._meaning.pad import Axis, Mode, Pad, apply, high
from onnxpad._meaning.window import Undefined
from onnxpad._passes import mode as modes
from onnxpad._passes.context import Context
from onnxpad._passes.multiple import Padding
from onnxpad._read.axes import Axes, InputAxis
from onnxpad._read.site import PadSite
from onnxpad._read.survey import Survey
from onnxpad._read.windows import window_of
from onnxpad._report import OnnxPadError
from onnxpad._verify import wording
from onnxpad._verify.reference import MOST_WEIGHT_BYTES, Reference
from onnxpad._verify.verdict import Verdict

_LENGTHS = (48, 128, 320)  # the first that the model takes is used
_WIDEST_MARGIN = 4096
_WIDE_SUPPORT = 6  # three times that of the widest filter, which is cubic


class EditChecks:
    """Make it before the edit is applied: `survey` and `axes` must be those of the original."""

    def __init__(
        self, machines: Machines, before: Source, survey: Survey, axes: Axes, inputs: Inputs
    ) -> None:
        self._reference = Reference(machines, survey.facts)
        self._before, self._axes, self._inputs = before, axes, inputs
        self._allowed = survey.allowed_lengths
        self._numbers = {node: number for number, node in enumerate(all_nodes(survey.facts.model))}
        self._origins = {
            (index, axis): origin
            for index, value in enumerate(survey.facts.model.graph.outputs)
            for axis in range(len(survey.facts[value].dims or ()))
            if (origin := axes.of(value, axis))
        }
        self._opened: dict[int, tuple[Source, Run]] = {}

    def has_the_mode(
        self,
        verdict: Verdict,
        after: Source,
        copy: Survey,
        borders: Iterable[modes.Border],
        mode: Mode,
    ) -> None:
        """`copy` is another survey of the original, which is used up."""
        context, nodes = Context(copy), list(all_nodes(copy.facts.model))
        try:
            changes = [
                _extended(nodes[self._numbers[border.change.node]], border, mode, context)
                for border in borders
            ]
        except (Unavailable, Undefined):
            verdict.record("edit", self._reference.name, NotRun("some amounts have no known bound"))
            return
        edit(copy.facts.model, changes)
        extended = replace(self._before, skeleton=to_proto(copy.facts.model))
        sizes = self._whole_strides(())
        outcome = self._compare(lambda: (self._run(after), self._run(extended)), sizes)
        claim = f"against the original with each border extended in {mode} mode"
        verdict.require("edit", self._reference.name, outcome, _detail(claim, outcome))

    def tiles(self, verdict: Verdict, after: Source, wrapped: Sequence[InputAxis]) -> None:
        """Rolling the input by the net's stride must roll the output."""
        shift = math.lcm(*map(self._axes.stride, wrapped))
        moving = {at: origin for at, origin in self._origins.items() if origin.axis in wrapped}
        if not moving or not all(origin.direction for origin in moving.values()):
            reason = NotRun("no output has an axis that follows an edited one in order")
            verdict.record("edit", self._reference.name, reason)
            return
        outputs = sorted({index for index, _ in moving})

        def shifts(feeds: Feeds) -> dict[InputAxis, int]:
            by_axis = {
                a: self._axes.stride(a) if _length(feeds, a) % shift else shift for a in wrapped
            }
            if any(_length(feeds, a) % n or _length(feeds, a) == n for a, n in by_axis.items()):
                raise OnnxPadError(f"the input is not two or more strides of {shift} long")
            return by_axis

        def roll_first(feeds: Feeds) -> Outputs | Refused | Crashed:
            rolled = dict(feeds)
            for (value, axis), n in shifts(feeds).items():
                rolled[str(value.name)] = np.roll(rolled[str(value.name)], n, axis)
            return _changed(self._run(after)(rolled), lambda ys: [ys[i] for i in outputs])

        def roll_last(feeds: Feeds) -> Outputs | Refused | Crashed:
            def roll(ys: list[Any]) -> list[Any]:
                for (index, axis), origin in moving.items():
                    n = int(shifts(feeds)[origin.axis] / origin.step) * origin.direction
                    ys[index] = np.roll(ys[index], n, axis)
                return [ys[i] for i in outputs]

            return _changed(self._run(after)(feeds), roll)

        outcome = self._compare(
            lambda: (roll_first, roll_last), self._whole_strides(wrapped), outputs
        )
        detail = _detail(f"with the input rolled by {shift}, against the output rolled", outcome)
        verdict.record("edit", self._reference.name, outcome, detail)
        if isinstance(outcome, Failure):
            verdict.findings.append(kinds.DOES_NOT_TILE(detail=detail))

    def takes_any_size(self, verdict: Verdict, after: Source, padding: Padding) -> None:
        def pad_and_crop(feeds: Feeds) -> Outputs | Refused | Crashed:
            padded = dict(feeds)
            for value, axis in padding.padded:
                x = padded[str(value.name)]
                amounts = [(axis, 0, -x.shape[axis] % padding.multiple)]
                padded[str(value.name)] = apply(x, Mode.EDGE, amounts)

            def crop(ys: list[Any]) -> list[Any]:
                for (index, axis), origin in padding.crops.items():
                    surplus = padding.surplus(origin, _length(feeds, origin.axis))
                    ends = (0, -surplus)[:: origin.direction]
                    ys[index] = apply(ys[index], Mode.CONSTANT, [(axis, ends[0], ends[1])])
                return ys

            return _changed(self._run(self._before)(padded), crop)

        def uneven(lengths: dict[str, int], extra: int) -> dict[str, int]:
            """No multiple. Axes that are as far from the end of their inputs are equally long."""
            for value, axis in padding.padded:
                name, from_end = axis_name(value, axis), len(value.shape or ()) - axis
                length = -(-lengths.get(name, _LENGTHS[0]) // padding.multiple) * padding.multiple
                length += extra + 2 * (from_end % 3)
                lengths[name] = min(
                    max(length, self._inputs.shortest(name)), self._inputs.longest(name)
                )
            return lengths

        sizes = (
            uneven(dict(lengths), extra) for lengths in self._whole_strides(()) for extra in (1, 22)
        )
        outcome = self._compare(lambda: (self._run(after), pad_and_crop), sizes, count=2)
        detail = _detail("against the original on the padded input", outcome)
        verdict.require("edit", self._reference.name, outcome, detail)

    def _run(self, source: Source) -> Run:
        if id(source) not in self._opened:
            self._opened[id(source)] = source, self._reference.open(source)
        return self._opened[id(source)][1]

    def _whole_strides(self, rolled: Sequence[InputAxis]) -> Iterator[dict[str, int]]:
        """Ever larger lengths for the dynamic spatial axes, each a few whole strides.

        An axis that the user gave a length keeps it, unless it is to be rolled and cannot be.
        """
        axes = dict.fromkeys((*self._axes.spatial, *rolled))
        step, given = math.lcm(*map(self._axes.stride, axes)), self._inputs.given_sizes()
        for at_least in _LENGTHS:
            lengths = {}
            for axis in axes:
                name, stride = axis_name(*axis), self._axes.stride(axis)
                low, longest = self._inputs.shortest(name), self._inputs.longest(name)
                length = max(3, -(-max(at_least, low) // step)) * step
                length = length if length <= longest else max(longest // stride * stride, low)
                if name in self._allowed:
                    length = self._allowed[name].near(length, low, longest)
                if name in given and (axis not in rolled or not given[name] % stride):
                    length = given[name]
                lengths[name] = length
            yield lengths

    def _compare(
        self,
        runs: Callable[[], tuple[Run, Run]],
        sizes: Iterable[Mapping[str, int]],
        outputs: Sequence[int] | None = None,
        count: int = 1,
    ) -> Outcome:
        """Compare a result with a truth, on these `outputs`, at the first sizes that it takes."""
        names = [value.name for value in self._before.skeleton.graph.output]
        outputs, allowed = outputs or range(len(names)), self._reference.tolerance()
        allowed = replace(allowed, margins=tuple(map(allowed.margin, outputs)))
        try:
            if self._before.weights.total_bytes > MOST_WEIGHT_BYTES and not self._inputs.given:
                raise OnnxPadError("its weights, over 2 GB, are loaded only if --shape asks")
            result, run = runs()
            truth, tried = Truth(run, [names[i] for i in outputs]), list[Feeds]()
            for lengths in sizes:
                tried.append(self._inputs.at(lengths))
                if sum(isinstance(truth(feeds), Sequence) for feeds in tried) == count:
                    break
            return compare(result, truth, tried, allowed)
        except OnnxPadError as reason:
            return NotRun(str(reason).rstrip("."))


def _detail(claim: str, outcome: Outcome) -> str:
    words = wording.describe(outcome)
    return words if isinstance(outcome, NotRun) else f"{claim}: {words}"


def _changed(
    outputs: Outputs | Refused | Crashed, change: Callable[[list[Any]], list[Any]]
) -> Outputs | Refused | Crashed:
    return change(list(outputs)) if isinstance(outputs, Sequence) else outputs


def _length(feeds: Feeds, axis: InputAxis) -> int:
    return int(feeds[str(axis.value.name)].shape[axis.position])


def _extended(node: ir.Node, border: modes.Border, mode: Mode, context: Context) -> Replacement:
    """The border as it was, but on an input that goes on in `mode` beyond all that it reads."""
    facts, site = context.facts, context.ending_in.get(node.outputs[0])

    def extend(b: Builder, pad: Pad, margins: Mapping[int, int]) -> ir.Value:
        if max(margins.values()) > _WIDEST_MARGIN:
            raise Unavailable
        axes = (Axis(i, (pad.shape or ())[i], n, n) for i, n in margins.items())
        return pad_and_slice(b, b.x, pad.with_axes(axes), is_whole=False)

    if isinstance(site, PadSite):
        pad = site.pad
        margins = {
            a.index: max(map(high, a.amounts)) + 1 for a in pad.axes if a.index in border.axes
        }
        b = Builder(facts.opset, pad.dtype, pad.shape, pad.amounts)
        y = extend(b, modes.in_mode(pad, mode, site.source, facts), margins)
        longer = resized(pad, [replace(axis, size=None) for axis in pad.axes])
        y = pad_and_slice(b, y, longer, is_whole=False)
        model = b.finish(b.slice(y, [(i, n, -n) for i, n in margins.items()]))
        return modes.replace_pad(site, model, context)
    if (window := window_of(node, facts)) is None:
        return modes.extend_resize(node, border.scales, _WIDE_SUPPORT, mode, facts)
    b, operands = windows.builder(window, [*map(bool, facts.inputs(node)[1:])], facts.opset)
    spans = {i: span for i, span in enumerate(window.spans, 2) if i in border.axes}
    strides = {i: (s.reach + s.begin + s.end) // s.stride + 1 for i, s in spans.items()}
    before, after = strides, {i: n * spans[i].stride for i, n in strides.items()}
    if window.op == "ConvTranspose":
        window = windows.with_explicit_pads(window)
    else:
        before, after = after, before
    y = extend(b, Pad(mode, window.dtype, window.shape, ()), before)
    [y] = windows.operator(b, window, y, operands)
    cropped = b.slice(y, [(i, n, -n) for i, n in after.items()])
    return modes.replace_window(node, window, b, [cropped], facts)
