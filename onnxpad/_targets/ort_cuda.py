"""onnxruntime's CUDA provider, from its kernel registry and source. Never run on a GPU."""

from onnxpad._meaning.pad import Mode
from onnxpad._targets import conditions as c
from onnxpad._targets import ort_cpu
from onnxpad._targets import windows as w
from onnxpad._targets.limit import Effect, Limit, Read, Runtime

_REGISTRY = Read("the kernel registry of the onnxruntime-gpu 1.24.4, 1.25.0 and 1.32.0 wheels")
_KERNEL = Read("onnxruntime/core/providers/cuda/tensor/pad.cc")

_PAD_TYPES = ("float16", "float32", "float64", "bool", "bfloat16")
_ON_GPU = c.PAD & c.dtype_in(*_PAD_TYPES)

_LIMITS = (
    Limit(
        "leaves-accelerator",
        c.PAD & c.dtype_outside(*_PAD_TYPES),
        Effect.LEAVES_ACCELERATOR,
        "CUDA pads only floats and bool.",
        _REGISTRY,
    ),
    Limit(
        "leaves-accelerator",
        c.PAD & c.opset_from(19),
        Effect.LEAVES_ACCELERATOR,
        "CUDA has no Pad for opset 19 and later.",
        _REGISTRY,
        fixed_in="1.25",
    ),
    Limit(
        "leaves-accelerator",
        c.PAD & c.dtype_in("bfloat16"),
        Effect.LEAVES_ACCELERATOR,
        "CUDA has no Pad for bfloat16.",
        _REGISTRY,
        fixed_in="1.32",
    ),
    Limit(
        "leaves-accelerator",
        c.op_is("Slice", "Concat", "Gather", "Expand", "Tile") & c.dtype_in("object"),
        Effect.LEAVES_ACCELERATOR,
        "CUDA does not hold strings.",
        _REGISTRY,
    ),
    Limit(
        "unsupported-rank",
        (_ON_GPU | c.op_is("Slice", "Expand")) & c.rank_above(8),
        Effect.REFUSED,
        "CUDA pads and slices at most 8 axes.",
        _KERNEL,
    ),
    Limit(
        "wrap-never-written",
        _ON_GPU & c.mode_is(Mode.WRAP) & ~c.opset_from(19),
        Effect.WRONG_VALUES,
        "CUDA launches no kernel for wrap below opset 19, so the output is never written.",
        _KERNEL,
        fixed_in="1.25",
    ),
    Limit(
        "oversize-reflect",
        _ON_GPU & c.OVERSIZE_REFLECT,
        Effect.WRONG_VALUES,
        "CUDA reads outside the tensor when it reflects by the axis's length or more.",
        _KERNEL,
        fixed_in="1.25",
    ),
    Limit(
        "oversize-reflect",
        _ON_GPU & c.OVERSIZE_REFLECT,
        Effect.REFUSED,
        "CUDA refuses to reflect by the axis's length or more.",
        _KERNEL,
        since="1.25",
    ),
    Limit(
        "cropped-to-nothing",
        _ON_GPU & c.CROPPED_TO_NOTHING,
        Effect.WRONG_VALUES,
        "CUDA's Pad does not provide for an axis that is cropped to nothing and then padded.",
        _KERNEL,
    ),
    Limit(
        "average-divisor",
        w.AVERAGE & (w.UNEVEN | w.OVERHANG),
        Effect.WRONG_VALUES,
        "CUDA's AveragePool pads each end as it does the beginning.",
        Read("onnxruntime's pull request 29631, whose kernel is in the 1.32 wheel"),
        fixed_in="1.32",
    ),
)

RUNTIME = Runtime(
    "ort-cuda",
    "onnxruntime, CUDA provider",
    "source",
    (*ort_cpu.OPTIMISER, ort_cpu.EMPTY_WRAP, *ort_cpu.WINDOWS, *_LIMITS),
    oldest="1.20",
    newest="1.32",
    fallback=ort_cpu.KERNELS,
    loads_custom_op=True,
)
