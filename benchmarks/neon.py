"""Counts the instructions of the aarch64 kernel, with NEON and without.

It runs under qemu, where time means nothing. Needs qemu-aarch64 and aarch64-linux-gnu-g++.
"""

import subprocess
import tempfile
from pathlib import Path

NATIVE = Path(__file__).parents[1] / "native"
PROGRAM = """
#include <cstdlib>
#include "plan.h"
using namespace onnxpad;
int main(int, char** v) {
  const int64_t rows = std::atoi(v[1]), columns = std::atoi(v[2]), bytes = std::atoi(v[3]);
  const Geometry geometry(Mode::kReflect, {16, rows, columns}, {0, 1, 1, 0, 1, 1}, bytes);
  const Plan plan(geometry, std::atoi(v[4]) ? Isa::kBase : Isa::kPortable);
  std::vector<char> x(geometry.input_elements * bytes), y(geometry.output_elements * bytes);
  for (int i = std::atoi(v[5]); i > 0; --i) plan.write(x.data(), y.data(), nullptr, 0, 1);
}"""
CASES = {"float32 14x14": (14, 14, 4), "float32 56x56": (56, 56, 4), "float32 70x2": (70, 2, 4)}
CASES |= {"float16 28x28": (28, 28, 2), "uint8 32x32": (32, 32, 1)}


def instructions(program, *arguments):
    line = ["qemu-aarch64", "-singlestep", "-d", "exec,nochain", program, *map(str, arguments)]
    with subprocess.Popen(line, stderr=subprocess.PIPE) as process:
        return sum(1 for _ in process.stderr)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "main.cc").write_text(PROGRAM)
        sources = [
            NATIVE / f"{name}.cc" for name in ("geometry", "plan", "program", "program_neon")
        ]
        line = ["aarch64-linux-gnu-g++", "-O3", "-static", f"-I{NATIVE}", "main.cc", *sources]
        subprocess.run(line, cwd=folder, check=True)
        for name, case in CASES.items():
            portable, neon = (
                instructions(f"{folder}/a.out", *case, on, 2)
                - instructions(f"{folder}/a.out", *case, on, 1)
                for on in (0, 1)
            )
            print(f"{name}: NEON takes {neon / portable:.2f} of the portable path's instructions")
