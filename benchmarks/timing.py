"""What the benchmarks share. Every figure is a ratio of times taken within one run."""

import math
import platform
import random
import re
import time
from pathlib import Path


def best_times(calls, rounds=25, repeats=1):
    """The least time of each call. They take turns in a random order, so that none is favoured."""
    best, rng = dict.fromkeys(calls, math.inf), random.Random(0)
    for _ in range(rounds):
        for name, call in rng.sample(list(calls.items()), len(calls)):
            for _ in range(3):  # so that each starts with its own data in the cache
                call()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            best[name] = min(best[name], (time.perf_counter() - start) / repeats)
    return best


def cpu():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.processor()
