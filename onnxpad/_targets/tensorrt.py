"""TensorRT's ONNX parser, from its source. Never run."""

from onnxpad._meaning.op import Trait
from onnxpad._meaning.pad import Mode
from onnxpad._targets import conditions as c
from onnxpad._targets.limit import Effect, Limit, Read, Runtime

_IMPORTER = Read("onnx-tensorrt: the Pad importer and convertOnnxPadding")

_LIMITS = (
    Limit(
        "unsupported-mode",
        c.mode_is(Mode.WRAP),
        Effect.REFUSED,
        "TensorRT has no wrap mode before version 10.",
        _IMPORTER,
        fixed_in="10",
    ),
    Limit(
        "axes-mishandled",
        c.has(Trait.AXES),
        Effect.WRONG_VALUES,
        "TensorRT does not read `axes` before version 10, and pads the last axes.",
        _IMPORTER,
        fixed_in="10",
    ),
    Limit(
        "negative-amounts",
        c.NEGATIVE & ~c.RUN_TIME_AMOUNTS,
        Effect.REFUSED,
        "TensorRT does not parse negative constant amounts.",
        _IMPORTER,
    ),
    Limit(
        "mixed-amounts",
        c.mode_is(Mode.WRAP) & c.MIXED & c.RUN_TIME_AMOUNTS,
        Effect.WRONG_VALUES,
        "TensorRT wraps around the whole axis when the other end is cropped.",
        _IMPORTER,
    ),
    Limit(
        "unsupported-type",
        c.PAD & c.dtype_in("bool", "uint8"),
        Effect.REFUSED,
        "TensorRT does not pad bool or uint8.",
        _IMPORTER,
    ),
)

RUNTIME = Runtime("tensorrt", "TensorRT", "source", _LIMITS, "8.2", "10.15")
