"""onnxruntime's QNN provider, from its source. Never run."""

from onnxpad._meaning.op import Trait
from onnxpad._meaning.pad import Mode
from onnxpad._targets import conditions as c
from onnxpad._targets.delegating import OTHER_OPS, declined, provider
from onnxpad._targets.limit import Effect, Limit, Read

_SOURCE = Read("onnxruntime/core/providers/qnn/builder/opbuilder")

_LIMITS = (
    declined(
        _SOURCE,
        c.mode_is(Mode.WRAP) | c.OVERSIZE_REFLECT,
        "QNN has no wrap mode, and does not reflect by the axis's length or more.",
    ),
    declined(
        _SOURCE,
        c.NEGATIVE | c.RUN_TIME_AMOUNTS | c.RUN_TIME_FILL | c.has(Trait.AXES, Trait.COMPUTED),
        "QNN needs constant fills, bounds and amounts, with none negative and no `axes`.",
    ),
    declined(
        _SOURCE,
        c.MOVES_DATA & (c.rank_above(5) | c.DYNAMIC_SHAPE),
        "QNN takes static shapes of at most 5 axes.",
    ),
    declined(_SOURCE, OTHER_OPS, "Only Pad, Slice and Concat are known to stay on QNN."),
    Limit(
        "not-portable",
        c.BACKWARD_SLICE & ~c.DYNAMIC_SHAPE,
        Effect.NOT_PORTABLE,
        "The provider passes a backward Slice on, and what QNN makes of it is not known.",
        _SOURCE,
    ),
)

RUNTIME = provider("ort-qnn", "onnxruntime, QNN provider", _LIMITS, "1.24")
