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

from onnxpad._analysis import sizes, symbols
from onnxpad._analysis.values import Facts, axis_name
from onnxpad._edit.names import EDITED
from onnxpad._edit.patch import Adapter, Change, Declaration, Fragment
from onnxpad._files.convert import all_nodes, label
from onnxpad._forms.small_graph import Builder, Int
from onnxpad._read.axes import Axes, AxisOrigin, InputAxis, at_lengths
from onnxpad._report import OnnxPadError, printable

LARGEST = 1 << 16
_SAME_COUNT = ("Reshape", "SpaceToDepth", "DepthToSpace")
_FACTORS = (11, 13, 17, 19)  # primes that no usual stride has


@dataclass(frozen=True)
class Padding:
    """`crops` gives, for an output's place and one of its axes, the padded axis that it follows."""

    multiple: int
    padded: Sequence[InputAxis]
    crops: Mapping[tuple[int, int], AxisOrigin]

    def surplus(self, origin: AxisOrigin, length: int) -> int:
        """How many elements of such an output stand over padding alone."""
        return math.floor(-length % self.multiple / origin.step)


def plan(facts: Facts, axes: Axes, padded: Sequence[InputAxis], multiple: int | None) -> Padding:
    """With no `multiple`, the least that the graph needs. Raises if the graph takes none."""
    crops = {
        (place, i): origin
        for place, value in enumerate(facts.model.graph.outputs)
        for i in range(len(facts[value].dims or ()))
        if (origin := axes.of(value, i)) and origin.axis in padded and value.producer()
    }
    ample = math.lcm(*map(axes.stride, padded), multiple or 1)
    if ample > LARGEST:
        raise OnnxPadError(f"The model's strides come to over {LARGEST:,}, too many to pad to.")
    reference = _at(facts, padded, ample)
    if misfit := _misfit(reference):
        raise OnnxPadError(
            f"The model has sizes fixed inside it, so no padding makes it take others: {misfit}. "
            f"Export it again with dynamic axes."
        )

    def fits(candidate: int) -> bool:
        found = _at(facts, padded, candidate)
        return not _misfit(found) and _in_proportion(found, reference, crops)

    least = math.lcm(*map(axes.stride, padded))
    for divisor in range(2, least + 1):
        while least % divisor == 0 and _is_prime(divisor) and fits(least // divisor):
            least //= divisor
    if multiple and multiple % least:
        raise OnnxPadError(f"The model needs a multiple of {least}, which {multiple} is not.")
    return Padding(multiple or least, padded, crops)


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
            value, Fragment(b.finish(y).graph, {"x": value}, mark=EDITED), is_output=False
        )
    for value in dict.fromkeys(graph.outputs[place] for place, _ in padding.crops):
        b, inputs, cuts = Builder(facts.opset), {"x": value}, []
        for (place, i), origin in padding.crops.items():
            if place == list(graph.outputs).index(value):
                inputs[name := f"input{i}"] = origin.axis.value
                surplus = _surplus(
                    b, b.length(b.input(name), origin.axis.position), padding.multiple
                )
                cuts.append(
                    (i, 0, b.compute("Sub", b.length(b.x, i), _scaled(b, surplus, origin.step)))
                )
        fragment = Fragment(b.finish(b.slice(b.x, cuts)).graph, inputs, mark=EDITED)
        yield Adapter(value, fragment, is_output=True)
    # A runtime takes axes of one name to be equally long, and those inside no longer are. The
    # cropped outputs have taken their names by now.
    for value in (value for node in all_nodes(facts.model) for value in node.outputs):
        if value.shape is not None and not value.shape.is_static():
            yield Declaration(value, None, _unnamed(value.shape, facts[value].dims, padding))


def uncropped(facts: Facts, padding: Padding) -> list[ir.Value]:
    """The outputs that grow with a padded axis along one that is no copy of it."""
    small, large = (_at(facts, padding.padded, padding.multiple * n) for n in (1, 2))
    return [
        value
        for place, value in enumerate(facts.model.graph.outputs)
        if any(
            (a != b or a is None) and (place, i) not in padding.crops
            for i, (a, b) in enumerate(
                zip(*(f[value].shape or () for f in (small, large)), strict=False)
            )
        )
        or facts[value].shape is None
    ]


def _surplus(b: Builder, length: Int, multiple: int) -> Int:
    """With no Mod, which some runtimes lack or give another sign."""
    whole = b.compute("Div", b.compute("Add", length, multiple - 1), multiple)
    return b.compute("Sub", b.compute("Mul", whole, multiple), length)


def _scaled(b: Builder, n: Int, step: Fraction) -> Int:
    n = n if step.denominator == 1 else b.compute("Mul", n, step.denominator)
    return n if step.numerator == 1 else b.compute("Div", n, step.numerator)


def _unnamed(shape: ir.Shape, dims: Sequence[symbols.Integer] | None, padding: Padding) -> ir.Shape:
    """A name stays only on an axis that is known not to follow a padded one."""
    names = {axis_name(*axis) for axis in padding.padded}

    def stays(i: int) -> bool:
        leaves = symbols.leaves(dims[i : i + 1]) if dims else None
        return leaves is not None and all(leaf.name and leaf.name not in names for leaf in leaves)

    return ir.Shape([n if isinstance(n, int) or stays(i) else None for i, n in enumerate(shape)])


def _at(facts: Facts, padded: Sequence[InputAxis], multiple: int) -> Facts:
    """At lengths that are multiples of this and of no more. An input's last axes go together."""
    lengths: dict[InputAxis, int] = {}
    for _, own in itertools.groupby(padded, lambda axis: axis.value):
        pairs = zip([*own][::-1], itertools.cycle(_FACTORS))
        lengths |= {axis: multiple * factor for axis, factor in pairs}
    return at_lengths(facts, lengths)


def _misfit(facts: Facts) -> str | None:
    """The first node whose operands are known not to fit."""
    for node in all_nodes(facts.model):
        shapes = [shape for v in node.inputs if (shape := facts[v].shape) is not None]
        columns = list(itertools.zip_longest(*(shape[::-1] for shape in shapes)))[::-1]
        clashes = False
        if node.op_type == "Concat" and columns:
            del columns[(facts.attributes(node).get("axis") or 0) % len(columns)]
            clashes = any(len({*column} - {None}) > 1 for column in columns)
        elif node.op_type in sizes.BROADCASTING:
            clashes = any(len({*column} - {None, 1}) > 1 for column in columns)
        elif node.op_type in _SAME_COUNT:
            shapes = [facts[v].shape or (None,) for v in (node.inputs[0], node.outputs[0])]
            counts = {math.prod(n or 0 for n in shape) for shape in shapes}
            clashes = 0 not in counts and len(counts) > 1
        if clashes and not node.domain:
            return f"the {node.op_type} '{printable(label(node))}' takes only some"
    return None


def _in_proportion(
    facts: Facts, reference: Facts, crops: Mapping[tuple[int, int], AxisOrigin]
) -> bool:
    """Whether each output is as long as the crop takes it to be."""

    def excess(found: Facts, place: int, i: int, origin: AxisOrigin) -> int | None:
        size = (found[found.model.graph.outputs[place]].shape or [None] * (i + 1))[i]
        length = (found[origin.axis.value].shape or ())[origin.axis.position] or 0
        return None if size is None else size - math.ceil(length / origin.step)

    pairs = ((excess(facts, *at, t), excess(reference, *at, t)) for at, t in crops.items())
    return all(a == b for a, b in pairs)


def _is_prime(n: int) -> bool:
    return all(n % k for k in range(2, math.isqrt(n) + 1))
