"""What the benchmarks share. Every figure is a ratio of times taken within one run."""

import math
import platform
import re
import time
from pathlib import Path


def best_times(calls, rounds=25, repeats=1):
    """The least time of each call. They take turns, so that noise falls on all alike."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            call()  # so that each starts with its own data in the cache
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            best[name] = min(best[name], (time.perf_counter() - start) / repeats)
    return best


def cpu():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.processor()
