"""The table against the real runtimes, row by row."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import runtimes
from graphs import ROOT, command

from onnxpad._api.probe import ops_of_case, probe
from onnxpad._meaning.op import Op
from onnxpad._meaning.pad import Axis, Mode, Pad
from onnxpad._targets import RUNTIMES, Target, objections
from onnxpad._targets.limit import Effect, Limit, Measured, pad_case

MEASURED = [runtime for runtime in RUNTIMES.values() if runtime.evidence == "measured"]


@pytest.mark.parametrize("name", runtimes.MEASURED + runtimes.PHONES)
def test_every_measured_row_is_true(runtime, name):
    rows = probe(runtime(name)).limits
    assert len(rows) > 5
    assert [row for row in rows if not row.agrees] == []


@pytest.mark.parametrize("table", MEASURED, ids=lambda table: table.name)
def test_every_row_has_a_case_that_meets_its_condition(table):
    assert table.name in runtimes.MEASURED + runtimes.PHONES
    for limit in table.limits:
        assert isinstance(limit.evidence, Measured)
        assert any(map(limit.when, ops_of_case(limit.evidence))), limit.cause


def test_a_wrong_row_shows_in_either_direction(runtime, monkeypatch):
    table = RUNTIMES["ort-cpu"]
    [real] = [limit for limit in table.limits if limit.code == "unsupported-rank"]
    invented = Limit("x", ~real.when, Effect.REFUSED, "", pad_case("edge", "float[4]", "1,1"))
    limits = (invented, replace(real, fixed_in="1.0"))
    monkeypatch.setitem(RUNTIMES, "ort-cpu", replace(table, limits=limits))
    assert [(r.expected, r.observed, r.agrees) for r in probe(runtime("ort-cpu")).limits] == [
        ("refused", "right", False),
        ("right", "refused", False),
    ]


def test_the_command_probes_what_is_installed_and_names_what_is_not(runtime):
    worker = runtime("ort-cpu")
    result = command("targets", "--probe", "--json")
    probes = {probe["target"]: probe for probe in json.loads(result.stdout)["probes"]}
    assert result.returncode == 0
    assert probes["ort-cpu"]["version"] == worker.version
    assert all(bool(probe["limits"]) != bool(probe["reason"]) for probe in probes.values())


def test_targets_from_source_are_labelled_wherever_they_are_shown():
    shown = command("targets").stdout.splitlines()
    for name in ("ort-cuda", "tensorrt", "ort-coreml", "ort-directml", "ort-nnapi"):
        assert any(line.startswith(name) and "from source, not run" in line for line in shown)
    assert any(line.startswith("ort-qnn") and "in simulation" in line for line in shown)


@pytest.mark.parametrize("release", ["1.24", "1.25", "1.32"])
def test_the_cuda_rows_match_the_registry_of_the_real_wheel(release):
    wheel = runtimes.FOLDER / f"ort-cuda@{release}"
    if not wheel.is_dir():
        runtimes.missing(f"{wheel} does not exist")
    script = [sys.executable, ROOT / "tests/cuda_registry.py", wheel]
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
