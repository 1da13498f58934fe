"""CUDA's rows against the kernel registries of the real wheels, which needs no GPU."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import runtimes
from graphs import ROOT

from onnxpad._meaning.op import Op
from onnxpad._meaning.pad import Axis, Mode, Pad
from onnxpad._targets import RUNTIMES, Target, objections
from onnxpad._targets.limit import Effect


@pytest.mark.parametrize("release", ["1.24", "1.25", "1.32"])
def test_the_cuda_rows_match_the_registry_of_the_real_wheel(release):
    wheel = runtimes.FOLDER / f"ort-cuda@{release}"
    if not wheel.is_dir():
        runtimes.missing(f"{wheel} does not exist")
    script = [sys.executable, ROOT / "tests/support/cuda_registry.py", wheel]
    kernels = json.loads(subprocess.check_output(script))
    target, wrong = Target(RUNTIMES["ort-cuda"], release, only=True), []
    dtypes = "float16 float32 float64 bfloat16 bool int8 int32 int64 uint8 uint32 object"
    for op_type in ("Pad", "Slice", "Concat", "Gather", "Expand"):
        for opset in (13, 18, 19, 21, 23, 24):
            for dtype in map(np.dtype, dtypes.split()):
                name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype))
                since = onnx.defs.get_schema(op_type, opset).since_version
                registered = any(
                    # A range with no end holds only for the version that it starts at.
                    (first == since or first <= since <= last < 2**31 - 1)
                    and f"tensor({name.lower()})" in types
                    for op, first, last, types in kernels
                    if op == op_type
                )
                pad = Pad(Mode.EDGE, dtype, (4,), (Axis(0, 4, 1, 1),)) if op_type == "Pad" else None
                found = objections(Op(op_type, opset, dtype.name, (4,), pad=pad), target)
                if registered == any(o.limit.effect is Effect.LEAVES_ACCELERATOR for o in found):
                    wrong.append((op_type, opset, dtype.name, registered))
    assert wrong == []
