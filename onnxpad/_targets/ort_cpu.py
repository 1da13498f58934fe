"""onnxruntime's CPU provider, and the graph optimiser that runs before every provider."""

from onnxpad._meaning.op import Trait
from onnxpad._meaning.pad import Mode
from onnxpad._targets import conditions as c
from onnxpad._targets.limit import Effect, Limit, Measured, Runtime, case, pad_case


def _zeros_then(node: str, inputs: str = "float[1,1,4,4] x") -> Measured:
    return case(
        f"({inputs}) => (float[?,?,?,?] y) <int64[8] p = {{0,0,1,1,0,0,1,1}}>"
        f"{{ t = Pad (x, p) y = {node} }}",
        opset=17,
    )


UNEVEN_AVERAGE = Limit(
    "miscompiled-fusion",
    c.FUSABLE_ZEROS & c.has(Trait.FEEDS_UNEVEN_AVERAGE),
    Effect.WRONG_VALUES,
    "onnxruntime folds a zero Pad into the AveragePool after it, and changes its windows.",
    _zeros_then("AveragePool <kernel_shape = [2,2], strides = [5,5], ceil_mode = 1> (t)"),
    fixed_in="1.32",
)

OPTIMISER = (
    Limit(
        "miscompiled-fusion",
        c.FUSABLE_ZEROS & c.has(Trait.FEEDS_MAX_POOL),
        Effect.WRONG_VALUES,
        "onnxruntime folds a zero Pad into the MaxPool after it, which then ignores the zeros.",
        _zeros_then("MaxPool <kernel_shape = [2,2]> (t)"),
        fixed_in="1.32",
    ),
    UNEVEN_AVERAGE,
    Limit(
        "fusion-fails-to-load",
        c.FUSABLE_ZEROS & c.has(Trait.COVERS_POOL_KERNEL),
        Effect.REFUSED,
        "onnxruntime folds a zero Pad into the pooling after it, then refuses a pad as large as "
        "the kernel.",
        _zeros_then("AveragePool <kernel_shape = [1,1]> (t)"),
        fixed_in="1.32",
    ),
    Limit(
        "fusion-fails-to-load",
        c.FUSABLE_ZEROS & c.has(Trait.FEEDS_CONV_WEIGHT),
        Effect.REFUSED,
        "onnxruntime takes a zero Pad of a Conv's weight for a Pad of its input.",
        _zeros_then("Conv (image, t)", "float[1,1,1,1] x, float[1,1,4,4] image"),
    ),
    Limit(
        "axes-mishandled",
        c.PAD & c.has(Trait.AXES) & c.has(Trait.BESIDE_TRANSPOSE),
        Effect.WRONG_VALUES,
        "onnxruntime moves a Transpose through a Pad without regard to its `axes`.",
        case(
            "(float[1,2,3,4] x) => (float[?,?,?,?] y)"
            "<int64[8] p = {3,2,1,0,0,1,2,3}, int64[4] a = {3,2,1,0}>"
            '{ u = Transpose <perm = [0,2,3,1]> (x) t = Pad (u, p, "", a)'
            "  y = Transpose <perm = [0,3,1,2]> (t) }"
        ),
    ),
)

PAD_TYPES = (
    *("float16", "float32", "float64", "bool"),
    *("int8", "int32", "int64", "uint8", "uint32", "uint64"),
)

# The providers share the code that handles an empty tensor.
EMPTY_WRAP = Limit(
    "empty-input",
    c.mode_is(Mode.WRAP) & c.EMPTY,
    Effect.REFUSED,
    "onnxruntime refuses to wrap an empty tensor.",
    pad_case("wrap", "float[0,3]", "0,1,0,1"),
)

KERNELS = (
    Limit(
        "unsupported-type",
        c.PAD & c.dtype_outside(*PAD_TYPES),
        Effect.REFUSED,
        "onnxruntime's CPU provider has no Pad for this element type.",
        pad_case("constant", "int16[4]", "1,1"),
    ),
    Limit(
        "unsupported-type",
        (c.op_is("Expand") & c.dtype_in("bfloat16"))
        | (
            c.op_is("Slice", "Concat", "Gather", "Expand")
            & c.dtype_outside(*PAD_TYPES, "int16", "uint16", "bfloat16", "object")
        ),
        Effect.REFUSED,
        "onnxruntime's CPU provider cannot move this element type.",
        case("(complex64[2] x) => (complex64[?] y) { y = Concat <axis = 0> (x, x) }"),
    ),
    Limit(
        "unsupported-rank",
        c.PAD & c.SCALAR,
        Effect.REFUSED,
        "onnxruntime refuses to pad a scalar.",
        pad_case("constant", "float", ""),
    ),
    Limit(
        "axes-mishandled",
        c.PAD & c.has(Trait.INT32_AXES),
        Effect.REFUSED,
        "onnxruntime refuses `axes` of type int32.",
        case(
            "(float[2,3] x) => (float[?,?] y) <int64[2] p = {1,1}, int32[1] a = {1}>"
            '{ y = Pad (x, p, "", a) }'
        ),
    ),
    EMPTY_WRAP,
    Limit(
        "oversize-reflect",
        c.OVERSIZE_REFLECT,
        Effect.WRONG_VALUES,
        "onnxruntime reads stray memory, or crashes, on reflecting by the axis's length or more.",
        pad_case("reflect", "float[2,3]", "0,5,0,4"),
        fixed_in="1.27",
    ),
    Limit(
        "oversize-reflect",
        c.OVERSIZE_REFLECT,
        Effect.REFUSED,
        "onnxruntime refuses to reflect by the axis's length or more.",
        pad_case("reflect", "float[2,3]", "0,5,0,4"),
        since="1.27",
    ),
    Limit(
        "oversize-wrap",
        c.OVERSIZE_WRAP_AT_BEGINNING,
        Effect.WRONG_VALUES,
        "onnxruntime reads stray memory on wrapping the beginning by more than the axis's length.",
        pad_case("wrap", "float[2,3]", "0,7,0,0"),
        fixed_in="1.31",
    ),
    Limit(
        "cropped-to-nothing",
        c.CROPPED_TO_NOTHING,
        Effect.WRONG_VALUES,
        "onnxruntime reads stray memory when an axis is cropped to nothing and then padded.",
        pad_case("edge", "float[4]", "-4,2"),
        fixed_in="1.24",
    ),
    Limit(
        "cropped-to-nothing",
        c.CROPPED_TO_NOTHING & c.mode_is(Mode.EDGE, Mode.REFLECT),
        Effect.REFUSED,
        "onnxruntime refuses an axis that is cropped to nothing and then padded.",
        pad_case("edge", "float[4]", "-4,2"),
        since="1.24",
    ),
    Limit(
        "cropped-to-nothing",
        c.EMPTY_OUTPUT & ~c.EMPTY & ~c.mode_is(Mode.CONSTANT),
        Effect.REFUSED,
        "onnxruntime refuses to crop an axis to nothing in any mode but constant.",
        pad_case("edge", "float[2,3]", "-2,1,0,1"),
        since="1.24",
    ),
    Limit(
        "wrong-gather",
        c.op_is("Gather") & c.dtype_in("object") & c.has(Trait.INNER_AXIS),
        Effect.WRONG_VALUES,
        "onnxruntime gathers strings wrongly on any axis but the last.",
        case("(string[3,2] x) => (string[?,?] y) <int64[4] i = {2,0,1,2}> { y = Gather (x, i) }"),
    ),
)

RUNTIME = Runtime(
    "ort-cpu",
    "onnxruntime, CPU provider",
    "measured",
    (*OPTIMISER, *KERNELS),
    oldest="1.20",
    newest="1.32",
    loads_custom_op=True,
)
