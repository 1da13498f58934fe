"""Reads a model for the flow: lays it out as one graph, and finds which axes go together."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnxpad._analysis import symbols
from onnxpad._analysis.inference import Fact
from onnxpad._analysis.values import Facts, axis_name
from onnxpad._edit.editor import edit
from onnxpad._edit.patch import Branch
from onnxpad._files.convert import quiet, to_ir
from onnxpad._files.load import Source
from onnxpad._flow.edges import Local, Stretch
from onnxpad._flow.layout import FollowedAxis, InputAxis
from onnxpad._flow.own_indices import as_unsqueeze
from onnxpad._flow.rules import RESIZES
from onnxpad._flow.walk import Flow, follow
from onnxpad._meaning.pad import LONGEST
from onnxpad._read.survey import Survey, survey_of
from onnxpad._report import OnnxPadError, brief, printable

Group = dict[InputAxis, Fraction]


@dataclass(frozen=True)
class Reading:
    """A model of our own to read or change, and the axes of its inputs.

    Attributes:
        spatial: The axes along which some convolution, pool or Resize works.
        narrow: The dynamic axes that take only a few lengths, as a text recogniser's height does.
        flow: That of all axes at once, but for the batch.
    """

    survey: Survey
    axes: Sequence[FollowedAxis]
    spatial: Sequence[FollowedAxis]
    narrow: Sequence[FollowedAxis]
    flow: Flow

    @property
    def varying(self) -> list[FollowedAxis]:
        """The axes that take many lengths, but for the batch."""
        return [a for a in self.axes if not (a.fixed or a.is_batch or a in self.narrow)]

    @property
    def batch(self) -> FollowedAxis | None:
        """The axis along which the items lie, unless there is only ever one."""
        return next((axis for axis in self.axes if axis.is_batch), None)

    def along(self, *axes: FollowedAxis) -> Flow:
        """The flow of these axes alone."""
        return self.flow if self.flow.axes == [*axes] else follow(self.survey, axes)

    def lengths_of(self, feeds: Mapping[str, Any]) -> dict[symbols.Symbol, int]:
        return {a.length: a.length_in(feeds) for a in self.axes}

    def named(self, indices: Sequence[int]) -> list[FollowedAxis]:
        """The axes with these indices in the first input that has a spatial one, or any."""
        if not self.axes:
            raise OnnxPadError("No input of the model states its axes, so none can be named.")
        value = (self.spatial or self.varying or self.axes)[0].first.value
        own = {at.position: axis for axis in self.axes for at in axis.inputs if at.value is value}
        if wrong := [i for i in indices if not -len(own) <= i < len(own)]:
            name = printable(value.name)
            raise OnnxPadError(f"The input '{name}' has {len(own)} axes, and no axis {wrong[0]}.")
        return [own[i] for i in sorted({i % len(own) for i in indices})]


@quiet()
def read(
    source: Source, pinned: Mapping[str, int] | None = None, *, batched: bool = False
) -> Reading:
    """`pinned` gives some dynamic axes one length, by their names.

    If the inputs are `batched`, their first axes are one batch, whatever their names or size.
    """
    model = to_ir(source.skeleton)
    try:
        if model.functions:
            InlinePass()(model)
    except ValueError as error:
        raise OnnxPadError(f"The model's functions cannot be inlined: {brief(error)}") from None
    ranges = {name: (n, n) for name, n in (pinned or {}).items()}
    survey, axes = _read(model, source, _namesakes(model, batched=batched), ranges)
    flow = _follow_all(survey, axes)
    few = {
        name: (allowed.lengths[0], allowed.lengths[-1])
        for name, allowed in survey.allowed_lengths.items()
        if not allowed.period and allowed.lengths[-1] < 4 * allowed.lengths[0]
    }
    groups = {axis: dict(axis.inputs) for axis in axes}
    for a, b in flow.ties:
        assert a.axis and b.axis
        _tie(groups, (a.axis, a.step), (b.axis, b.step))
    if few or len(groups) < len(axes):
        survey, axes = _read(model, source, list(groups.values()), few | ranges)
        flow = _follow_all(survey, axes)
    worked = {
        edge.axis
        for step in flow.step_of.values()
        for edge in step.edges
        if isinstance(edge, Local | Stretch) and (step.window or step.op in (*RESIZES, "STFT"))
    }
    spatial = [axis for axis in axes if axis in worked]
    first = axes[0] if axes else None
    if batched and first and (first.fixed or 0) > 1 and len(first.first.value.shape or ()) > 1:
        axes[0] = replace(first, is_batch=True)
    return Reading(survey, axes, spatial, [axis for axis in axes if axis.name in few], flow)


def by_name(lengths: Mapping[FollowedAxis, int]) -> dict[str, int]:
    """The length of each axis of the inputs that goes with these, by its name."""
    pairs = ((at, n / step) for axis, n in lengths.items() for at, step in axis.inputs.items())
    return {axis_name(*at): math.ceil(length) for at, length in pairs}


def _follow_all(survey: Survey, axes: Sequence[FollowedAxis]) -> Flow:
    """Beside an axis that varies, a vector of fixed length holds settings, and is no signal."""
    own = [axis for axis in axes if axis.fixed != 1 and not axis.is_batch]
    if not all(axis.fixed for axis in own):
        own = [a for a in own if not a.fixed or len(a.first.value.shape or ()) > 1]
    return follow(survey, own)


def _namesakes(model: ir.Model, *, batched: bool) -> list[Group]:
    """Dynamic axes of one name in different inputs are one axis."""
    groups: dict[object, Group] = {}
    tensors = (x for x in model.graph.inputs if isinstance(x.type, ir.TensorType) and x.dtype)
    for value in (value for value in tensors if not value.is_initializer()):
        for at in (InputAxis(value, i) for i in range(len(value.shape or ()))):
            taken = any(other.value is value for other in groups.get(axis_name(*at), ()))
            groups.setdefault(at if taken else axis_name(*at), {})[at] = Fraction(1)
    found = list(groups.values())
    for group in found[1:] if batched else ():
        if _could_be_the_batch(group) == _could_be_the_batch(found[0]) != 0:
            found[0] |= group
            found.remove(group)
    return found


def _could_be_the_batch(group: Group) -> int:
    """Its length if it is the first axis of an input with several, -1 for any, or else 0."""
    shapes = [list(at.value.shape or ()) for at in group if not at.position]
    if len(shapes) < len(group) or all(len(shape) == 1 for shape in shapes):
        return 0
    return max(n if isinstance(n := shapes[0][0], int) else -1, -1)


def _tie(groups: dict[FollowedAxis, Group], *ends: tuple[FollowedAxis, Fraction]) -> None:
    """Merge the groups of two axes, given how coarse each is in a tensor where they meet."""
    found = [
        next(
            (key, step * group[axis.first]) for key, group in groups.items() if axis.first in group
        )
        for axis, step in ends
    ]
    (first, own), (other, its) = sorted(found, key=lambda pair: list(groups).index(pair[0]))
    if {at.value for at in groups[first]}.isdisjoint(at.value for at in groups[other]):
        if bool(first.fixed) == bool(other.fixed):
            groups[first] |= {at: step * own / its for at, step in groups.pop(other).items()}


def _read(
    model: ir.Model, source: Source, groups: Sequence[Group], ranges: symbols.Ranges
) -> tuple[Survey, list[FollowedAxis]]:
    algebra, axes, sizes = symbols.Algebra(assumes_fit=True), [], {}
    for group in groups:
        value, position = first = next(iter(group))
        name, declared = axis_name(*first), (value.shape or ())[position]
        low, high = ranges.get(name, (1, LONGEST))
        is_declared = isinstance(declared, int) and declared >= 0
        fixed = int(declared) if is_declared else low if low == high else None  # type: ignore[arg-type]
        length = symbols.length(low, high if fixed is None else LONGEST, name)
        is_first = any(not at.position and len(at.value.shape or ()) > 1 for at in group)
        is_batch = position == 0 and is_first and fixed is None
        axes.append(FollowedAxis(name, length, group, fixed, is_batch))
        for at, step in () if is_declared else group.items():
            scaled = algebra.apply("Mul", fixed or length, step.denominator)
            sizes[at] = algebra.apply(
                "Div", algebra.apply("Add", scaled, step.numerator - 1), step.numerator
            )
    given = {}
    for value in {at.value for at in sizes}:
        stated: Sequence[Any] = tuple(value.shape or ())
        dims = (sizes.get(InputAxis(value, i), n) for i, n in enumerate(stated))
        given[value] = Fact(value.dtype, tuple(dims))
    while True:  # an If is settled where fixed sizes decide it, as that of torch's squeeze is
        facts = Facts(model, source.weights, given=given, algebra=algebra)
        changes = [_taken(node, facts) or as_unsqueeze(node, facts) for node in model.graph]
        if not edit(model, filter(None, changes)):
            return survey_of(facts), axes


def _taken(node: ir.Node, facts: Facts) -> Branch | None:
    if (node.domain, node.op_type) != ("", "If") or not facts.is_well_formed(node):
        return None
    if (condition := facts[node.inputs[0]].constant) is None:
        return None
    branch = facts.attributes(node)["then_branch" if condition.all() else "else_branch"]
    fits = not branch.initializers and len(branch.outputs) == len(node.outputs)
    return Branch(node, branch) if fits else None
