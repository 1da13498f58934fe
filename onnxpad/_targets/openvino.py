"""OpenVINO's CPU plugin."""

from dataclasses import replace

from onnxpad._meaning.op import Trait
from onnxpad._meaning.pad import Mode
from onnxpad._targets import conditions as c
from onnxpad._targets.limit import RUN_TIME_FILL_CASE, Effect, Limit, Runtime, case, pad_case

_SIZED_AT_RUN_TIME = c.DYNAMIC_SHAPE | c.RUN_TIME_AMOUNTS

_LIMITS = (
    Limit(
        "unsupported-mode",
        c.mode_is(Mode.WRAP),
        Effect.REFUSED,
        "OpenVINO has no wrap mode.",
        pad_case("wrap", "float[4]", "1,2"),
    ),
    Limit(
        "oversize-reflect",
        c.OVERSIZE_REFLECT & _SIZED_AT_RUN_TIME,
        Effect.WRONG_VALUES,
        "On one thread, OpenVINO returns an empty tensor, or crashes, if a dynamic axis is too "
        "short to reflect.",
        replace(pad_case("reflect", "float[1,n,2]", "0,0,0,0,2,0"), length=2),
    ),
    Limit(
        "oversize-reflect",
        c.OVERSIZE_REFLECT & ~_SIZED_AT_RUN_TIME,
        Effect.REFUSED,
        "OpenVINO refuses to reflect by the axis's length or more.",
        pad_case("reflect", "float[3]", "3,0"),
    ),
    Limit(
        "empty-input",
        c.mode_is(Mode.REFLECT) & c.EMPTY,
        Effect.REFUSED,
        "OpenVINO refuses to reflect an empty tensor.",
        pad_case("reflect", "float[0,3]", "0,1,0,1"),
    ),
    Limit(
        "cropped-to-nothing",
        c.CROPPED_TO_NOTHING,
        Effect.CRASH,
        "OpenVINO crashes when an axis is cropped past its end and then padded.",
        pad_case("constant", "float[4]", "-5,3"),
    ),
    Limit(
        "run-time-fill",
        c.RUN_TIME_FILL,
        Effect.WRONG_VALUES,
        "OpenVINO can misread a fill that is given at run time.",
        RUN_TIME_FILL_CASE,
    ),
    Limit(
        "inexact-fill",
        c.has(Trait.NEGATIVE_ZERO),
        Effect.WRONG_VALUES,
        "OpenVINO can fill with 0.0 where -0.0 is asked for.",
        case(
            "(float[n,2] x) => (float[?,?] y) <float c = {-0.0}>"
            "{ s = Shape (x) t = Expand (c, s) y = Concat <axis = 1> (x, t) }"
        ),
    ),
    Limit(
        "inexact-fill",
        c.FILL_LOST_IN_FLOAT32 & c.dtype_outside("float64"),
        Effect.WRONG_VALUES,
        "OpenVINO passes the fill through float32.",
        pad_case("constant", "int32[2]", "1,1", fill="16777217"),
    ),
)

RUNTIME = Runtime("openvino", "OpenVINO, CPU plugin", "measured", _LIMITS, "2026.5", "2026.5")
