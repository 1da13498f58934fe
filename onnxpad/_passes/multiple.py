"""For `edit`: pads the inputs to a multiple, and crops the outputs back in proportion.

With a multiple of 8, and an output twice as large as the input:

    input 33 -> edge Pad by 7 -> 40 -> the model -> 80 -> Slice off 14 -> 66
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxpad._analysis import symbols
from onnxpad._analysis.constraints import ROUND_LENGTH, first_misfit
from onnxpad._analysis.symbols import Integer, Symbol
from onnxpad._edit.names import TO_MULTIPLE
from onnxpad._edit.patch import Adapter, Change, Declaration, Fragment
from onnxpad._files.convert import all_nodes, label
from onnxpad._flow.axes import Reading
from onnxpad._flow.edges import Last, Opaque
from onnxpad._flow.layout import FollowedAxis, alone
from onnxpad._flow.lengths import Lengths
from onnxpad._flow.walk import Flow
from onnxpad._forms.small_graph import END, Builder, Int
from onnxpad._report import OnnxPadError, printable

LARGEST = 1 << 16
_MOST_REMAINDERS = 8
_FACTORS = (11, 13, 17, 19)  # primes that no usual stride has


@dataclass(frozen=True)
class Crop:
    """One axis of an output. `covered` counts its elements that stand over an input's length."""

    output: int
    position: int
    axis: FollowedAxis
    covered: Integer
    is_reversed: bool

    def surplus(self, length: int, multiple: int) -> int:
        """How many elements stand over padding alone."""
        ends = (length + -length % multiple, length)
        padded, own = (symbols.evaluate([self.covered], lambda _, n=n: n)[0] for n in ends)  # type: ignore[misc]
        return int(padded - own)


@dataclass(frozen=True)
class Padding:
    """The outputs that are `uncropped` may hold values from the padding, but not at one end.

    `needed` is the smallest multiple that the graph takes.
    """

    multiple: int
    needed: int
    padded: Sequence[FollowedAxis]
    crops: Sequence[Crop]
    uncropped: Sequence[ir.Value]


def plan(reading: Reading, flow: Flow, multiple: int | None) -> Padding:
    """Plan to pad the flow's axes. With no `multiple`, find the smallest that the graph needs."""
    facts, strides = flow.facts, {axis: Lengths(flow, axis).stride for axis in flow.axes}
    stride = math.lcm(*strides.values())
    if math.lcm(stride, multiple or 1) > LARGEST:
        raise OnnxPadError(f"The model's strides come to over {LARGEST:,}, too many to pad to.")

    def at(number: int) -> dict[Symbol, int]:
        """Lengths that are multiples of the number, and of no larger usual stride."""
        lengths = {
            a.length: 1 if a.is_batch else min(ROUND_LENGTH, a.length.high) for a in reading.axes
        }
        factors = itertools.cycle(_FACTORS)
        return lengths | {axis.length: number * next(factors) for axis in flow.axes}

    if node := first_misfit(facts, at(math.lcm(stride, multiple or 1))):
        raise OnnxPadError(
            f"The model has sizes fixed inside it, so no padding makes it take others: the "
            f"{node.op_type} '{printable(label(node))}' does not fit its input at other lengths. "
            f"Export it again with dynamic axes."
        )
    crops, uncropped = _crops(flow)
    sizes = [(facts[facts.model.graph.outputs[c.output]].dims or ())[c.position] for c in crops]
    # An output that is as coarse as the net has no part that a remainder would lose.
    excess = [
        facts.algebra.apply("Sub", size, crop.covered)
        for crop, size in zip(crops, sizes, strict=True)
        if symbols.slope(size) * strides[crop.axis] > 1
    ]

    def fits(candidate: int) -> bool:
        factors = range(1, min(stride // candidate, _MOST_REMAINDERS) + 1)
        return all(
            not first_misfit(facts, lengths)
            and symbols.at(excess, lengths) == symbols.at(excess, at(stride))
            for lengths in (at(candidate * factor) for factor in factors)
        )

    steps = math.lcm(*(step.numerator for axis in flow.axes for step in axis.inputs.values()))
    needed = next((n for n in range(steps, stride, steps) if not stride % n and fits(n)), stride)
    if multiple and multiple % needed:
        raise OnnxPadError(f"The model needs a multiple of {needed}, which {multiple} is not.")
    if needed == 1:  # the original has its own length for each output, which is kept
        crops = [replace(crop, covered=size) for crop, size in zip(crops, sizes, strict=True)]
    return Padding(multiple or needed, needed, flow.axes, crops, uncropped)


def _crops(flow: Flow) -> tuple[list[Crop], list[ir.Value]]:
    """An axis is cropped only if it follows a padded one in order, and grows in step with it."""
    crops, uncropped, do = [], [], flow.facts.algebra.apply
    from_the_end = {
        edge.axis
        for step, edge in flow.edges
        if isinstance(edge, Last) or (isinstance(edge, Opaque) and step.op == "Slice")
    }
    for index, value in enumerate(flow.facts.model.graph.outputs):
        dims, own = flow.facts[value].dims, []
        is_sound = dims is not None
        for position, (size, parts) in enumerate(zip(dims or (), flow.layout(value), strict=False)):
            part = alone(parts)
            if part and part.axis and part.direction and symbols.slope(size) * part.step == 1:
                top, bottom = part.step.as_integer_ratio()
                covered = do("Div", do("Add", do("Mul", part.axis.length, bottom), top - 1), top)
                own.append(Crop(index, position, part.axis, covered, part.direction < 0))
            else:
                is_sound &= not flow.axes_behind(size)
        is_sound &= from_the_end & flow.depends_on(value) <= {crop.axis for crop in own}
        if value.producer():
            crops += own
            uncropped += [] if is_sound else [value]
    return crops, uncropped


def propose(flow: Flow, padding: Padding) -> Iterator[Change]:
    facts, graph = flow.facts, flow.facts.model.graph
    steps = {at: step for axis in padding.padded for at, step in axis.inputs.items()}
    for value in dict.fromkeys(at.value for at in steps):
        b, rank = Builder(facts.opset), len(facts[value].dims or ())
        ends: list[Int] = [0] * rank
        for (owner, i), step in steps.items():
            if owner is value:
                padded = _rounded_up(b, b.length(b.x, i), int(padding.multiple / step))
                ends[i] = b.compute("Sub", padded, b.length(b.x, i))
        y = b.op("Pad", b.x, b.vector([0] * rank + ends), mode="edge")
        fragment = Fragment(b.finish(y).graph, {"x": value}, mark=TO_MULTIPLE, is_shared=True)
        yield Adapter(value, fragment, is_output=False)
    for value in dict.fromkeys(graph.outputs[crop.output] for crop in padding.crops):
        b, inputs, cuts = Builder(facts.opset), {"x": value}, list[tuple[int, Int, Int]]()
        for crop in (c for c in padding.crops if c.output == list(graph.outputs).index(value)):
            inputs[name := f"input{crop.position}"] = crop.axis.first.value
            length = b.length(b.input(name), crop.axis.first.position)
            lengths = _rounded_up(b, length, padding.multiple), length
            surplus = b.compute("Sub", *(b.size(crop.covered, n) for n in lengths))
            kept = b.compute("Sub", b.length(b.x, crop.position), surplus)
            cuts.append(
                (crop.position, surplus, END) if crop.is_reversed else (crop.position, 0, kept)
            )
        cropped = b.finish(b.slice(b.x, cuts)).graph
        yield Adapter(value, Fragment(cropped, inputs, mark=TO_MULTIPLE, is_shared=True), True)
    # A runtime takes axes of one name to be equally long, and those inside no longer are. The
    # cropped outputs have taken their names by now.
    for value in (value for node in all_nodes(facts.model) for value in node.outputs):
        if value.shape is not None and not value.shape.is_static():
            yield Declaration(value, None, _unnamed(flow, value, value.shape))


def _rounded_up(b: Builder, length: Int, multiple: int) -> Int:
    """Mod is avoided, since some runtimes lack it or give it another sign."""
    return b.compute(
        "Mul", b.compute("Div", b.compute("Add", length, multiple - 1), multiple), multiple
    )


def _unnamed(flow: Flow, value: ir.Value, shape: ir.Shape) -> ir.Shape:
    """A name stays only on an axis that is known not to follow a padded one."""
    dims = flow.facts[value].dims
    if dims is None or len(dims) != len(shape):
        return ir.Shape([n if isinstance(n, int) else None for n in shape])
    pairs = zip(shape, dims, strict=True)
    return ir.Shape([None if flow.axes_behind(size) else n for n, size in pairs])
