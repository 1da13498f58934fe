"""onnxruntime's CoreML provider with the MLProgram format, from its source. Never run."""

from onnxpad._meaning.op import Trait
from onnxpad._meaning.pad import Mode
from onnxpad._targets import conditions as c
from onnxpad._targets.delegating import OTHER_OPS, SLICE, declined, provider
from onnxpad._targets.limit import Read

_SOURCE = Read("onnxruntime/core/providers/coreml/builders/impl")

_LIMITS = (
    declined(_SOURCE, c.PAD, "CoreML's MLProgram format takes no Pad.", fixed_in="1.26"),
    declined(
        _SOURCE,
        c.mode_is(Mode.EDGE, Mode.WRAP)
        | (c.mode_is(Mode.REFLECT) & c.pads_before_last(2))
        | (c.OVERSIZE_REFLECT & ~c.DYNAMIC_SHAPE),
        "CoreML pads with a constant, or reflects the last two axes by less than their length.",
    ),
    declined(
        _SOURCE,
        c.NEGATIVE | c.RUN_TIME_AMOUNTS | c.RUN_TIME_FILL | (c.PAD & ~c.opset_from(11)),
        "CoreML needs a constant fill and constant amounts, none negative, from opset 11 on.",
    ),
    declined(
        _SOURCE,
        c.MOVES_DATA
        & (c.dtype_outside("float32", "float16") | c.rank_above(5) | c.SCALAR | c.EMPTY),
        "CoreML takes float32 and float16 tensors of rank 1 to 5 that are not empty.",
    ),
    declined(
        _SOURCE,
        SLICE & (c.DYNAMIC_SHAPE | c.has(Trait.COMPUTED)),
        "CoreML slices only a static shape, by constant bounds.",
    ),
    declined(_SOURCE, OTHER_OPS, "Only Pad, Slice and Concat are known to stay on CoreML."),
)

RUNTIME = provider("ort-coreml", "onnxruntime, CoreML provider (MLProgram)", _LIMITS, "1.26")
