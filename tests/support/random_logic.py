"""Seeded random functions that pad and crop by Python's logic on sizes, as source text."""

import random

HEADER = "import math\nimport numpy as np\nimport torch\nimport torch.nn.functional as F\n\n"


def random_function(seed):
    """Returns the source of `f(x)` for x of shape [1, h, w], and whether h is dynamic too."""
    rng = random.Random(seed)
    has_two = rng.random() < 0.4

    def size():
        axis = rng.choice([1, 2]) if has_two else 2
        length = "len(x[0])" if axis == 1 else "len(x[0, 0])"
        return rng.choice(
            [f"x.shape[{axis}]"] * 4 + [f"x.size({axis})", f"int(x.shape[{axis}])", length]
        )

    def number():
        n, k, far = size(), rng.randint(2, 9), rng.choice([12, 40, 90, 200, 300])
        return rng.choice(
            [
                *(n, n, f"{n} % {rng.choice([k, 32])}", f"{n} // {k}", f"({far} - {n}) // {k}"),
                *(f"({k} - {n}) % {k + 1}", f"min({n}, {size()})", f"max({n}, {far})"),
                *(f"int({n} * {rng.choice([0.7, 0.35, 1.1])})", f"math.ceil({n} / {k})"),
                *(f"round({n} * 0.3)", f"int(np.ceil({n} / {k}))", f"abs({n} - {far})"),
                *("np.prod(x.shape)", "x.numel()", "x.shape.numel()"),
            ]
        )

    def condition(depth=0):
        if depth < 2 and rng.random() < 0.3:
            return f"({condition(depth + 1)} {rng.choice(['and', 'or'])} {condition(depth + 1)})"
        if rng.random() < 0.25:
            return f"{size()} % {rng.choice([2, 3, 4, 32])}" + rng.choice(["", " == 1", " != 0"])
        limit = rng.choice([1, 3, 5, 29, 60, 90, 200, 400])
        return f"{number()} {rng.choice(['<', '<=', '>', '>', '>=', '=='])} {limit}"

    def amount():
        return rng.choice([*"123", f"({number()}) % 5", f"min(max({number()}, 0), 6)"])

    def border():
        return rng.choice(
            [
                f"x = F.pad(x, ({amount()}, {amount()}))",
                f"x = F.pad(x, (0, {amount()}), 'replicate')",
                f"x = F.pad(x, (0, 0, {amount()}, 0), value=2.0)",
                f"x = x[..., : {rng.choice([20, 100, 200])}]",
                f"x = torch.cat([x, x.new_zeros(1, x.shape[1], {amount()})], -1)",
            ]
        )

    def statement():
        kind = rng.random()
        if kind < 0.15:
            return [
                f"d = {rng.choice([30, 150])} - {size().replace('[1]', '[2]')}",
                "x = F.pad(x, (d // 2, max(d - d // 2, -d // 2)))",
            ]
        if kind < 0.3:
            return [border()]
        otherwise = ["else:", f"    {border()}"] * (kind > 0.75)
        return [f"if {condition()}:", f"    {border()}", *otherwise]

    lines = [line for _ in range(rng.choice([1, 1, 2])) for line in statement()]
    return HEADER + "def f(x):\n" + "".join(
        f"    {line}\n" for line in [*lines, "return x + 1"]
    ), has_two
