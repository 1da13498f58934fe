"""For `edit`: pads the inputs to a multiple, and crops the outputs back in proportion.

With a multiple of 8, and an output twice as large as the input:

    input 33 -> edge Pad by 7 -> 40 -> the model -> 80 -> Slice off 14 -> 66
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import onnx_ir as ir

from onnxpad._analysis import symbols
from onnxpad._analysis.constraints import first_misfit
from onnxpad._analysis.values import Facts, axis_name
from onnxpad._edit.names import TO_MULTIPLE
from onnxpad._edit.patch import Adapter, Change, Declaration, Fragment
from onnxpad._files.convert import all_nodes, label
from onnxpad._forms.small_graph import END, Builder, Int
from onnxpad._read.axes import Axes, AxisOrigin, InputAxis, at_lengths
from onnxpad._read.survey import Survey
from onnxpad._report import OnnxPadError, printable

LARGEST = 1 << 16
_MOST_REMAINDERS = 8
_FACTORS = (11, 13, 17, 19)  # primes that no usual stride has


Place = tuple[int, int]
"""The index of an output, and one of its axes."""


@dataclass(frozen=True)
class Padding:
    """`crops` gives the padded axis that each cropped axis of an output follows.

    The outputs that are `uncropped` may hold values from the padding, but not at one end.
    """

    multiple: int
    padded: Sequence[InputAxis]
    crops: Mapping[Place, AxisOrigin]
    uncropped: Sequence[ir.Value]

    def surplus(self, origin: AxisOrigin, length: int) -> int:
        """How many elements of such an output stand over padding alone."""
        padded = length + -length % self.multiple
        return math.ceil(padded / origin.step) - math.ceil(length / origin.step)


def plan(survey: Survey, axes: Axes, padded: Sequence[InputAxis], multiple: int | None) -> Padding:
    """With no `multiple`, find the smallest that the graph needs. Raises if there is none."""
    needed = math.lcm(*map(axes.stride, padded))
    ample = math.lcm(needed, multiple or 1)
    if ample > LARGEST:
        raise OnnxPadError(f"The model's strides come to over {LARGEST:,}, too many to pad to.")
    reference = _at(survey, padded, ample)
    if node := first_misfit(reference):
        raise OnnxPadError(
            f"The model has sizes fixed inside it, so no padding makes it take others: the "
            f"{node.op_type} '{printable(label(node))}' does not fit its input at other lengths. "
            f"Export it again with dynamic axes."
        )
    crops, uncropped = _crops(axes, padded, reference, _at(survey, padded, 2 * ample))

    # An output that is as coarse as the net has no part that a remainder would lose.
    finer = {at: origin for at, origin in crops.items() if origin.step < axes.stride(origin.axis)}

    def fits(candidate: int) -> bool:
        # Every multiple of it must fit, and how it fares depends on the remainder by the strides.
        for factor in range(1, min(needed // candidate, _MOST_REMAINDERS) + 1):
            sized = _at(survey, padded, candidate * factor)
            if first_misfit(sized) or not _in_proportion(sized, reference, finer):
                return False
        return True

    smallest = needed
    for divisor in filter(_is_prime, range(2, needed + 1)):
        while smallest % divisor == 0 and fits(smallest // divisor):
            smallest //= divisor
    if multiple and multiple % smallest:
        raise OnnxPadError(f"The model needs a multiple of {smallest}, which {multiple} is not.")
    return Padding(multiple or smallest, padded, crops, uncropped)


def _crops(
    axes: Axes, padded: Sequence[InputAxis], small: Facts, large: Facts
) -> tuple[dict[Place, AxisOrigin], list[ir.Value]]:
    """An axis is cropped only if it follows a padded one in order, and grows in step with it."""
    crops, uncropped = dict[Place, AxisOrigin](), []
    for index, value in enumerate(small.model.graph.outputs):
        shapes, own = (small[value].shape, large[value].shape), {}
        is_sound = None not in shapes
        for axis, (short, long) in enumerate(zip(*(shape or () for shape in shapes), strict=False)):
            origin = axes.of(value, axis)
            if origin is None or origin.axis not in padded:
                is_sound &= short is not None and short == long
            elif origin.direction and _in_proportion(large, small, {(index, axis): origin}):
                own[index, axis] = origin
            else:
                is_sound = False
        if value.producer():
            crops |= own
            uncropped += [] if is_sound else [value]
    return crops, uncropped


def propose(facts: Facts, padding: Padding) -> Iterator[Change]:
    """Raises Unavailable below opset 11."""
    graph = facts.model.graph
    for value in dict.fromkeys(axis.value for axis in padding.padded):
        b, rank = Builder(facts.opset), len(facts[value].dims or ())
        ends = [
            _surplus(b, b.length(b.x, i), padding.multiple) if (value, i) in padding.padded else 0
            for i in range(rank)
        ]
        y = b.op("Pad", b.x, b.vector([0] * rank + ends), mode="edge")
        yield Adapter(
            value,
            Fragment(b.finish(y).graph, {"x": value}, mark=TO_MULTIPLE, is_shared=True),
            is_output=False,
        )
    for value in dict.fromkeys(graph.outputs[place] for place, _ in padding.crops):
        b, inputs, cuts = Builder(facts.opset), {"x": value}, list[tuple[int, Int, Int]]()
        for (place, i), origin in padding.crops.items():
            if place == list(graph.outputs).index(value):
                inputs[name := f"input{i}"] = origin.axis.value
                length = b.length(b.input(name), origin.axis.position)
                ends = [_rounded_up(b, length, padding.multiple), length]
                surplus = b.compute("Sub", *(_scaled(b, n, origin.step) for n in ends))
                kept = b.compute("Sub", b.length(b.x, i), surplus)
                cuts.append((i, 0, kept) if origin.direction > 0 else (i, surplus, END))
        fragment = Fragment(
            b.finish(b.slice(b.x, cuts)).graph, inputs, mark=TO_MULTIPLE, is_shared=True
        )
        yield Adapter(value, fragment, is_output=True)
    # A runtime takes axes of one name to be equally long, and those inside no longer are. The
    # cropped outputs have taken their names by now.
    for value in (value for node in all_nodes(facts.model) for value in node.outputs):
        if value.shape is not None and not value.shape.is_static():
            yield Declaration(value, None, _unnamed(value.shape, facts[value].dims, padding))


def _surplus(b: Builder, length: Int, multiple: int) -> Int:
    return b.compute("Sub", _rounded_up(b, length, multiple), length)


def _rounded_up(b: Builder, length: Int, multiple: int) -> Int:
    """Mod is avoided, since some runtimes lack it or give it another sign."""
    return b.compute("Mul", _scaled(b, length, Fraction(multiple)), multiple)


def _scaled(b: Builder, n: Int, step: Fraction) -> Int:
    """ceil(n / step)"""
    n = n if step.denominator == 1 else b.compute("Mul", n, step.denominator)
    top = step.numerator
    return n if top == 1 else b.compute("Div", b.compute("Add", n, top - 1), top)


def _unnamed(shape: ir.Shape, dims: Sequence[symbols.Integer] | None, padding: Padding) -> ir.Shape:
    """A name stays only on an axis that is known not to follow a padded one."""
    names = {axis_name(*axis) for axis in padding.padded}

    def stays(i: int) -> bool:
        leaves = symbols.leaves(dims[i : i + 1]) if dims else None
        return leaves is not None and all(leaf.name and leaf.name not in names for leaf in leaves)

    return ir.Shape([n if isinstance(n, int) or stays(i) else None for i, n in enumerate(shape)])


def _at(survey: Survey, padded: Sequence[InputAxis], multiple: int) -> Facts:
    """The facts at lengths that are multiples of this number, and of no larger usual stride."""
    lengths: dict[InputAxis, int] = {}
    for _, own in itertools.groupby(padded, lambda axis: axis.value):
        pairs = zip([*own][::-1], itertools.cycle(_FACTORS))
        lengths |= {axis: multiple * factor for axis, factor in pairs}
    return at_lengths(survey, lengths)


def _in_proportion(facts: Facts, reference: Facts, crops: Mapping[Place, AxisOrigin]) -> bool:
    """Whether each output is as long as the crop takes it to be."""

    def excess(sized: Facts, place: int, i: int, origin: AxisOrigin) -> int | None:
        size = (sized[sized.model.graph.outputs[place]].shape or [None] * (i + 1))[i]
        length = (sized[origin.axis.value].shape or ())[origin.axis.position] or 0
        return None if size is None else size - math.ceil(length / origin.step)

    pairs = ((excess(facts, *at, t), excess(reference, *at, t)) for at, t in crops.items())
    return all(a == b and a is not None for a, b in pairs)


def _is_prime(n: int) -> bool:
    return all(n % k for k in range(2, math.isqrt(n) + 1))
