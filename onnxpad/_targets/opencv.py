"""OpenCV's dnn module. Version 5 has a new engine, with other limits than version 4."""

from onnxpad._meaning.op import Trait
from onnxpad._meaning.pad import Mode
from onnxpad._targets import conditions as c
from onnxpad._targets.limit import (
    EMPTY_FLIP_CASE,
    Effect,
    Limit,
    Measured,
    Runtime,
    When,
    case,
    pad_case,
    slice_case,
)

_IMAGE = "float[1,2,3,4]"


def _version_4(code: str, when: When, cause: str, evidence: Measured) -> Limit:
    return Limit(code, when, Effect.REFUSED, f"OpenCV 4 {cause}.", evidence, fixed_in="5")


_LIMITS = (
    Limit(
        "unsupported-rank",
        c.PAD & c.rank_above(5),
        Effect.REFUSED,
        "OpenCV 5 pads at most 5 axes.",
        pad_case("constant", "float[2,2,2,2,2,2]", "0,0,0,0,0,1,0,0,0,0,0,1"),
        since="5",
    ),
    Limit(
        "mixed-amounts",
        c.mode_is(Mode.WRAP) & c.MIXED,
        Effect.WRONG_VALUES,
        "OpenCV 5 wraps around the whole axis when the other end is cropped.",
        pad_case("wrap", _IMAGE, "0,0,0,-1,0,0,0,2"),
        since="5",
    ),
    Limit(
        "inexact-fill",
        c.FILL_LOST_IN_UINT8 & c.dtype_in("int8"),
        Effect.WRONG_VALUES,
        "OpenCV 5 turns a negative int8 fill into 127.",
        pad_case("constant", "int8[2,3]", "0,1,0,1", fill="-5"),
        since="5",
    ),
    Limit(
        "wrong-concat",
        c.has(Trait.JOINS_A_CONSTANT),
        Effect.WRONG_VALUES,
        "OpenCV 4 can lose the other inputs of a Concat that joins a constant.",
        case(
            "(float[2,3] x) => (float[?,?] y) <float[1,3] c = {7,7,7}>"
            "{ y = Concat <axis = 0> (c, x) }"
        ),
        fixed_in="5",
    ),
    Limit(
        "empty-slice",
        c.SLICES_NOTHING,
        Effect.REFUSED,
        "OpenCV refuses to flip an empty Slice, as reflecting a very short axis needs.",
        EMPTY_FLIP_CASE,
    ),
    _version_4(
        "unsupported-mode",
        c.mode_is(Mode.WRAP),
        "has no wrap mode",
        pad_case("wrap", _IMAGE, "0,0,0,1,0,0,0,2"),
    ),
    _version_4(
        "unsupported-rank",
        c.mode_is(Mode.EDGE, Mode.REFLECT)
        & (c.rank_above(4) | ~c.rank_above(3) | c.pads_before_last(2)),
        "reflects, and repeats an edge, only on the last two of four axes",
        pad_case("edge", "float[2,3,4]", "0,0,1,0,0,1"),
    ),
    _version_4(
        "oversize-reflect",
        c.OVERSIZE_REFLECT | c.OVERSIZE_EDGE,
        "does not reflect, or repeat an edge, by more than the axis's length",
        pad_case("edge", _IMAGE, "0,0,0,0,0,0,0,5"),
    ),
    _version_4(
        "negative-amounts",
        c.NEGATIVE,
        "refuses negative amounts",
        pad_case("constant", _IMAGE, "0,0,0,-1,0,0,0,0"),
    ),
    _version_4(
        "axes-mishandled",
        c.has(Trait.AXES),
        "does not read `axes`",
        case(
            f"({_IMAGE} x) => (float[?,?,?,?] y) <int64[2] p = {{1,1}}, int64[1] a = {{3}}>"
            '{ y = Pad (x, p, "", a) }'
        ),
    ),
    _version_4(
        "run-time-amounts",
        c.RUN_TIME_AMOUNTS | c.RUN_TIME_FILL | c.has(Trait.COMPUTED),
        "needs amounts, fills, bounds and indices to be constant",
        case("(float[3,4] x, int64[4] p) => (float[?,?] y) { y = Pad (x, p) }"),
    ),
    _version_4(
        "wrong-backward-slice",
        c.BACKWARD_SLICE,
        "has no backward Slice",
        slice_case("float", -1, -5, -1),
    ),
    _version_4(
        "unsupported-op",
        c.op_is("Expand") & c.SCALAR,
        "cannot expand a scalar",
        case(
            "(float[3,4] x, float c) => (float[?,?] y) <int64[2] s = {3,1}>"
            "{ t = Expand (c, s) y = Concat <axis = 1> (x, t) }"
        ),
    ),
    Limit(
        "inexact-fill",
        c.NONZERO_FILL & c.dtype_outside("float32", "float16", "float64"),
        Effect.WRONG_VALUES,
        "OpenCV 4 misreads an integer fill.",
        pad_case("constant", "int32[1,2,3,4]", "0,0,0,1,0,0,0,1", fill="7"),
        fixed_in="5",
    ),
)

RUNTIME = Runtime("opencv", "OpenCV dnn", "measured", _LIMITS, "4.14", "5.1")
