"""For a runtime that the table does not list: only what nearly every runtime takes."""

from onnxpad._meaning.op import Trait
from onnxpad._meaning.pad import Mode
from onnxpad._targets import conditions as c
from onnxpad._targets import ort_cpu
from onnxpad._targets.limit import Effect, Limit, Runtime

_LIMITS = (
    Limit(
        "unsupported-mode",
        c.mode_is(Mode.EDGE, Mode.REFLECT, Mode.WRAP),
        Effect.REFUSED,
        "Many runtimes pad only with a constant.",
        None,
    ),
    Limit(
        "negative-amounts",
        c.NEGATIVE,
        Effect.WRONG_VALUES,
        "Many runtimes refuse negative amounts, or get them wrong.",
        None,
    ),
    Limit(
        "unsupported-type",
        c.PAD & (c.dtype_outside(*ort_cpu.PAD_TYPES) | c.SCALAR),
        Effect.REFUSED,
        "Few runtimes pad a scalar, or this element type.",
        None,
    ),
    Limit(
        "not-portable",
        c.has(Trait.AXES)
        | c.BACKWARD_SLICE
        | ~c.op_is("Pad", "Slice", "Concat", "Identity")
        | c.inputs_above(7),
        Effect.NOT_PORTABLE,
        "Only constant Pad without `axes`, forward Slice and short Concat are taken everywhere.",
        None,
    ),
)

RUNTIME = Runtime("portable", "any other runtime", "definition", _LIMITS)
