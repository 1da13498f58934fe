"""onnxpad.torch.pad against F.pad, where F.pad gives an answer."""

import functools
import statistics

import torch
from timing import best_times, cpu

from onnxpad.torch import pad

CASES = {
    "tiny": ((1, 3, 8, 8), (1, 1, 1, 1)),
    "features": ((1, 64, 56, 56), (1, 1, 1, 1)),
    "audio": ((1, 64, 48000), (3, 3)),
    "volume": ((1, 16, 32, 32, 32), (1,) * 6),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"{cpu()}, torch {torch.__version__}, one thread. Time as a ratio to F.pad:")
    ratios = []
    for name, (shape, amounts) in CASES.items():
        x = torch.randn(shape)
        for mode in ("constant", "reflect", "replicate", "circular"):
            functions = {"ours": pad, "stock": torch.nn.functional.pad}
            calls = {who: functools.partial(f, x, amounts, mode) for who, f in functions.items()}
            assert torch.equal(calls["ours"](), calls["stock"]())
            times = best_times(calls, rounds=60, repeats=max(1, 50_000 // x.numel()))
            ratios.append(times["ours"] / times["stock"])
            print(f"{name:10}{mode:11}{ratios[-1]:.2f}")
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")
