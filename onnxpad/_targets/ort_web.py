"""The default import of onnxruntime-web, whose WebGPU kernels ("JSEP") are in TypeScript."""

from onnxpad._meaning.op import Trait
from onnxpad._meaning.pad import Mode
from onnxpad._targets import conditions as c
from onnxpad._targets import ort_cpu
from onnxpad._targets.limit import (
    Effect,
    Limit,
    Runtime,
    case,
    pad_case,
    slice_case,
)

_FLOATS = ("float32", "float16")
_WORDS = (*_FLOATS, "int32", "uint32")
_PAD_ON_GPU = c.PAD & c.dtype_in(*_FLOATS) & ~c.opset_from(23)

# That fault needs ceil_mode, which this AveragePool refuses with or without a Pad.
_OPTIMISER = [limit for limit in ort_cpu.OPTIMISER if limit is not ort_cpu.UNEVEN_AVERAGE]

_LIMITS = (
    Limit(
        "wrap-gives-zeros",
        _PAD_ON_GPU & c.mode_is(Mode.WRAP),
        Effect.WRONG_VALUES,
        "onnxruntime-web returns zeros for wrap padding, with no error.",
        pad_case("wrap", "float[4]", "1,2"),
    ),
    Limit(
        "axes-mishandled",
        _PAD_ON_GPU & c.has(Trait.NEGATIVE_AXES),
        Effect.WRONG_VALUES,
        "onnxruntime-web ignores a negative entry of `axes`.",
        case(
            "(float[2,3] x) => (float[?,?] y) <int64[2] p = {1,1}, int64[1] a = {-1}>"
            '{ y = Pad (x, p, "", a) }'
        ),
    ),
    Limit(
        "wrong-backward-slice",
        c.BACKWARD_SLICE & c.dtype_in(*_WORDS),
        Effect.WRONG_VALUES,
        "onnxruntime-web gets a backward Slice wrong, even a whole flip.",
        slice_case("float", -1, -5, -1),
    ),
    Limit(
        "wrong-gather",
        c.op_is("Gather") & c.has(Trait.COMPUTED) & c.dtype_in(*_WORDS),
        Effect.WRONG_VALUES,
        "onnxruntime-web can read the wrong elements when Gather's indices are computed.",
        case(
            "(float[n] x) => (float[?] y) <int64[1] one = {1}>"
            "{ s = Shape (x) last = Sub (s, one) first = Sub (s, s)"
            "  a = Gather (x, last) b = Gather (x, first) y = Concat <axis = 0> (a, x, b) }"
        ),
    ),
    Limit(
        "empty-slice",
        c.SLICES_NOTHING & c.dtype_in(*_WORDS),
        Effect.REFUSED,
        "onnxruntime-web refuses a Slice that ends before it starts.",
        case(
            "(float[n] x) => (float[?] y) <int64[1] b = {1}, int64[1] e = {-1}>"
            "{ t = Slice (x, b, e) y = Concat <axis = 0> (x, t) }",
            length=1,
        ),
    ),
    Limit(
        "long-concat",
        c.inputs_above(7) & c.dtype_in(*_WORDS),
        Effect.WRONG_VALUES,
        "onnxruntime-web gets a Concat of 8 or more inputs wrong.",
        case(f"(float[2] x) => (float[?] y) {{ y = Concat <axis = 0> ({', '.join('x' * 12)}) }}"),
        fixed_in="1.31",
    ),
    Limit(
        "leaves-accelerator",
        c.PAD & ~_PAD_ON_GPU,
        Effect.LEAVES_ACCELERATOR,
        "onnxruntime-web pads only float32 and float16 on the GPU, and only to opset 22.",
        pad_case("edge", "int32[4]", "1,1"),
    ),
    Limit(
        "leaves-accelerator",
        c.MOVES_DATA & ~c.PAD & c.dtype_outside(*_WORDS),
        Effect.LEAVES_ACCELERATOR,
        "onnxruntime-web moves only float32, float16, int32 and uint32 on the GPU.",
        slice_case("uint8", 1, 3, 1),
    ),
)

RUNTIME = Runtime(
    "ort-web",
    "onnxruntime-web, default import, on WebGPU",
    "measured",
    (*_OPTIMISER, *_LIMITS),
    oldest="1.22",
    newest="1.31",
    fallback=ort_cpu.KERNELS,
)
