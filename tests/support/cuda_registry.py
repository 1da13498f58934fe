"""Prints, as JSON, the CUDA kernels that an onnxruntime-gpu wheel registers. Needs no GPU.

The provider library links to NVIDIA's libraries but lists its kernels without calling them,
so empty stand-ins are enough to load it.

Usage: python cuda_registry.py FOLDER_THAT_HOLDS_THE_WHEEL
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

OPERATORS = """Pad Slice Concat Gather Expand Conv ConvInteger QLinearConv ConvTranspose MaxPool
    AveragePool LpPool""".split()


def build_stand_ins(wheel, folder):
    def readelf(*flags):
        providers = [*wheel.rglob("*_providers_cuda.so"), *wheel.rglob("*_providers_tensorrt.so")]
        return subprocess.check_output(["readelf", "-W", *flags, *providers], text=True)

    nvidia = r"UND (_*cu\w+|create\w+|get\w*Version|get\w*Registry|initLib\w+)(?:@(\S+))?"
    symbols = set(re.findall(nvidia, readelf("--dyn-syms")))
    for library in set(re.findall(r"NEEDED.*\[(lib(?:cu|nv).*)\]", readelf("-d"))):
        mine = {name for name, version in symbols if version in (library, "")}
        (folder / "stub.c").write_text("".join(f"long {n}() {{ return 0; }}\n" for n in mine))
        flags = [f"-Wl,-soname,{library}", "-Wl,--default-symver"]
        command = ["gcc", "-shared", "-fPIC", "stub.c", *flags, "-o", library]
        subprocess.run(command, cwd=folder, check=True)


def print_kernels():
    from onnxruntime.capi import _pybind_state

    kernels = [
        [k.op_name, *k.version_range, k.type_constraints.get("T") or k.type_constraints.get("T1")]
        for k in _pybind_state.get_all_opkernel_def()
        if k.provider == "CUDAExecutionProvider" and not k.domain and k.op_name in OPERATORS
    ]
    print("[" + ",\n".join(sorted(map(json.dumps, kernels))) + "]")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print_kernels()
    else:
        wheel = Path(sys.argv[1])
        with tempfile.TemporaryDirectory() as stubs:
            build_stand_ins(wheel, Path(stubs))
            env = dict(os.environ, PYTHONPATH=str(wheel), LD_LIBRARY_PATH=stubs)
            subprocess.run([sys.executable, __file__], env=env, check=True)
