"""tract, with the sizes of the inputs stated."""

from onnxpad._meaning.op import Trait
from onnxpad._meaning.pad import Mode
from onnxpad._targets import conditions as c
from onnxpad._targets.limit import (
    EMPTY_FLIP_CASE,
    RUN_TIME_FILL_CASE,
    Effect,
    Limit,
    Runtime,
    case,
    pad_case,
)

_LIMITS = (
    Limit(
        "unsupported-mode",
        c.mode_is(Mode.WRAP),
        Effect.REFUSED,
        "tract has no wrap mode.",
        pad_case("wrap", "float[4]", "1,2"),
    ),
    Limit(
        "negative-amounts",
        c.NEGATIVE,
        Effect.CRASH,
        "tract aborts the process on a negative amount.",
        pad_case("constant", "float[4]", "-1,0"),
    ),
    Limit(
        "oversize-reflect",
        c.OVERSIZE_REFLECT,
        Effect.WRONG_VALUES,
        "tract reflects wrongly by the axis's length or more.",
        pad_case("reflect", "float[3]", "5,4"),
    ),
    Limit(
        "run-time-amounts",
        c.op_is("Pad", "Slice", "Expand") & c.has(Trait.FROM_DATA),
        Effect.REFUSED,
        "tract takes amounts that follow from shapes, but none that come from data.",
        case("(float[4] x, int64[2] p) => (float[?] y) { y = Pad (x, p) }"),
    ),
    Limit(
        "run-time-fill",
        c.RUN_TIME_FILL,
        Effect.REFUSED,
        "tract needs a constant fill.",
        RUN_TIME_FILL_CASE,
    ),
    Limit(
        "inexact-fill",
        c.PAD & c.has(Trait.NEGATIVE_ZERO),
        Effect.WRONG_VALUES,
        "tract takes a Pad that fills with -0.0 for one beside it that fills with 0.0.",
        case(
            "(float[2] x) => (float[?] y) <int64[2] p = {1,1}, float c = {0.0}, float d = {-0.0}>"
            "{ a = Pad (x, p, c) b = Pad (x, p, d) y = Concat <axis = 0> (a, b) }"
        ),
    ),
    Limit(
        "empty-slice",
        c.SLICES_NOTHING,
        Effect.REFUSED,
        "tract refuses to flip an empty Slice, as reflecting a very short axis needs.",
        EMPTY_FLIP_CASE,
    ),
    Limit(
        "unsupported-type",
        c.PAD & c.dtype_in("bool"),
        Effect.REFUSED,
        "tract does not pad bool.",
        pad_case("constant", "bool[4]", "1,1"),
    ),
)

RUNTIME = Runtime("tract", "tract", "measured", _LIMITS, "0.23", "0.23")
