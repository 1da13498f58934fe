"""The vocabulary of the table: what a limit is, and how it is known."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Literal

import numpy as np
import onnx

from onnxpad._meaning.op import Op


class Applies(IntEnum):
    NO = 0
    MAYBE = 1  # at some lengths of a dynamic axis, or for some run-time amounts
    YES = 2


@dataclass(frozen=True)
class When:
    """A condition on an op. Combine with `&`, `|` and `~`."""

    test: Callable[[Op], Applies | bool]

    def __call__(self, op: Op) -> Applies:
        answer = self.test(op)
        return answer if isinstance(answer, Applies) else Applies(2 * answer)

    def __and__(self, other: When) -> When:
        return When(lambda op: (first := self(op)) and min(first, other(op)))

    def __or__(self, other: When) -> When:
        return When(lambda op: max(self(op), other(op)))

    def __invert__(self) -> When:
        return When(lambda op: Applies(2 - self(op)))


class Effect(Enum):
    WRONG_VALUES = "wrong values"
    CRASH = "crash"
    REFUSED = "refused"
    NOT_PORTABLE = "not portable"
    LEAVES_ACCELERATOR = "runs on the CPU"
    SLOW = "slow"


@dataclass(frozen=True)
class Measured:
    """Seen on the real runtime. `case` is the smallest model that shows it, as ONNX text.

    Its dynamic axes are run at `length`.
    """

    case: str
    length: int

    def model(self) -> onnx.ModelProto:
        """An input named `w` stands for a weight, and is given values."""
        model = onnx.parser.parse_model(self.case)
        for index, node in enumerate(model.graph.node):
            node.name = f"node{index}"
        for value in [value for value in model.graph.input if value.name == "w"]:
            shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            weight = np.random.default_rng(0).integers(1, 5, shape).astype(dtype)
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
            model.graph.input.remove(value)
        return model


@dataclass(frozen=True)
class Read:
    """Read in the source or a kernel registry. Whoever has the runtime can probe its `case`."""

    where: str
    case: Measured | None = None

    def with_case(self, case: Measured) -> Read:
        return Read(self.where, case)


@dataclass(frozen=True, eq=False)
class Limit:
    """One thing that a runtime gets wrong, in releases from `since` and before `fixed_in`.

    It may hold under one `setting` alone. A form that suits some beats one that suits none.
    """

    code: str
    when: When
    effect: Effect
    cause: str
    evidence: Measured | Read | None
    since: str | None = None
    fixed_in: str | None = None
    setting: str = ""

    @property
    def case(self) -> Measured | None:
        return self.evidence.case if isinstance(self.evidence, Read) else self.evidence


def from_a_trial(code: str, effect: Effect, cause: str) -> Limit:
    """The limit that a failed trial shows. It is for that trial alone, so it has no condition."""
    return Limit(code, When(lambda _: False), effect, cause, Measured("", 0))


@dataclass(frozen=True, eq=False)
class Runtime:
    """`fallback` holds the limits of the kernels that run an op once it leaves the accelerator.

    One that is `static` takes only models whose every size is fixed. It `inherits` the limits
    of others, which are listed and probed with those. One that `uses_tf32` rounds float32 to 10
    bits in its convolutions and products, unless it is told not to.
    """

    name: str
    title: str
    evidence: Literal["measured", "source", "definition"]
    limits: tuple[Limit, ...]
    oldest: str | None = None
    newest: str | None = None
    fallback: tuple[Limit, ...] = ()
    loads_custom_op: bool = False
    static: bool = False
    in_a_page: bool = False
    uses_tf32: bool = False
    inherits: tuple[Limit, ...] = ()


IMAGE, VOLUME = "float[1,2,3,4]", "float[1,2,3,4,4]"


def case(graph: str, opset: int = 19, length: int = 5) -> Measured:
    return Measured(f'<ir_version: 10, opset_import: ["" : {opset}]> case {graph}', length)


def pad_case(mode: str, tensor: str, amounts: str, opset: int = 19, fill: str = "") -> Measured:
    """One Pad of `tensor`, a type such as "float[2,3]"."""
    dtype, _, dims = tensor.partition("[")
    output = f"{dtype}[{','.join('?' for _ in dims.split(','))}]" if dims else dtype
    constants = f"int64[{len(amounts.split(',')) if amounts else 0}] p = {{{amounts}}}"
    constants += f", {dtype} c = {{{fill}}}" if fill else ""
    node = f'y = Pad <mode = "{mode}"> (x, p{", c" if fill else ""})'
    return case(f"({tensor} x) => ({output} y) <{constants}> {{ {node} }}", opset)


def axes_case() -> Measured:
    constants = "int64[2] p = {1,1}, int64[1] a = {3}"
    node = 'y = Pad <mode = "constant"> (x, p, "", a)'
    return case(f"({IMAGE} x) => (float[?,?,?,?] y) <{constants}> {{ {node} }}")


def slice_case(dtype: str, start: int, stop: int, step: int) -> Measured:
    arguments = {"b": start, "e": stop, "a": 0, "s": step}
    constants = ", ".join(f"int64[1] {name} = {{{value}}}" for name, value in arguments.items())
    return case(f"({dtype}[4] x) => ({dtype}[?] y) <{constants}> {{ y = Slice (x, b, e, a, s) }}")


def image_case(constants: str, nodes: str, tensor: str = IMAGE) -> Measured:
    output = ",".join("?" * (tensor.count(",") + 1))
    return case(f"({tensor} x) => (float[{output}] y) <{constants}> {{ {nodes} }}")


def image_slice_case(
    start: int, stop: int, step: int, tensor: str = IMAGE, axis: int = -1
) -> Measured:
    """Joined to the whole, as a border is."""
    arguments = {"b": start, "e": stop, "a": axis, "s": step}
    constants = ", ".join(f"int64[1] {name} = {{{value}}}" for name, value in arguments.items())
    nodes = f"t = Slice (x, b, e, a, s) y = Concat <axis = {axis}> (t, x)"
    return image_case(constants, nodes, tensor)


COMPRESS_CASE = image_case("bool[4] keep = {1,0,1,1}", "y = Compress <axis = 3> (x, keep)")
RUN_TIME_FILL_CASE = case(
    "(int32[4] x, int32 c) => (int32[?] y) <int64[2] p = {1,1}> { y = Pad (x, p, c) }"
)
CENTRE_CASE = case(
    "(float[1,2,3,4] x) => (float[?,?,?,?] y) <int64[4] s = {1,2,5,4}> { y = CenterCropPad (x, s) }"
)
EMPTY_FLIP_CASE = case(
    "(float[n] x) => (float[?] y)"
    "<int64[1] one = {1}, int64[1] last = {-1}, int64[1] far = {-9}, int64[1] axis = {0}>"
    "{ t = Slice (x, one, last) u = Slice (t, last, far, axis, last)"
    "  y = Concat <axis = 0> (x, u) }",
    length=1,
)
