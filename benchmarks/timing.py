"""What the benchmarks share. Every figure is a ratio of times taken within one run."""

import math
import platform
import random
import re
import statistics
import time
from collections import defaultdict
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


def summarise(title, timings):
    """Prints every ratio, and returns their geometric means over the modes."""
    print(f"\n{title}")
    by_case, by_contender = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for case, mode, times in timings:
        ratios = {who: time / times["base"] for who, time in times.items() if who != "base"}
        print(f"{case:22}{mode:9}", *(f"{who} {r:5.2f} " for who, r in ratios.items()), flush=True)
        for who, ratio in ratios.items():
            by_case[case][who].append(ratio)
            by_contender[who].append(ratio)
    mean = statistics.geometric_mean
    for who, ratios in by_contender.items():
        print(f"{who}: geometric mean {mean(ratios):.2f}, worst {max(ratios):.2f}")
    return title, {case: {who: mean(r) for who, r in row.items()} for case, row in by_case.items()}
