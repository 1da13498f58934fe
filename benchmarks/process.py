"""Times a command in a process of its own, imports included."""

import subprocess
import sys

# On Linux a child's peak starts from its parent's, so a small process is put in between.
_WATCH = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure(*arguments, rounds=1):
    """The least seconds, and the peak MiB of that run, of Python with these arguments."""
    line = [sys.executable, "-c", _WATCH, sys.executable, *map(str, arguments)]
    seconds, peak = min(
        tuple(map(float, subprocess.check_output(line).split())) for _ in range(rounds)
    )
    return seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)


def fix(model, output, *flags, rounds=1):
    return measure("-m", "onnxpad", "fix", model, "-o", output, *flags, rounds=rounds)
