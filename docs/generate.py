"""Writes the tables of targets.md from onnxpad's own. Run it after changing a target."""

from pathlib import Path

import numpy as np
from onnxpad._forms.choice import Goal, choose, objections_to

from onnxpad._meaning.op import Op, Trait
from onnxpad._meaning.pad import LONGEST, ONNX_MODES, Axis, Mode, Pad, RunTime
from onnxpad._targets import RUNTIMES, Target
from onnxpad._targets.limit import Effect
from onnxpad._targets.listing import table

PAGE = Path(__file__).with_name("targets.md")
MARK = "<!-- generate.py writes all that follows. -->\n"
WORDS = {Effect.WRONG_VALUES: "**wrong**", Effect.CRASH: "**crash**", Effect.REFUSED: "refused"}
WORDS |= {Effect.NOT_PORTABLE: "unsure", Effect.LEAVES_ACCELERATOR: "CPU"}


def pad(mode, amounts=(1, 1), dtype="float32", opset=19):
    return Pad(Mode(mode), np.dtype(dtype), (1, 3, 8, 8), (Axis(3, 8, *amounts),)), opset


KINDS = {
    **{mode.value: pad(mode) for mode in ONNX_MODES},
    "crop": pad("constant", (-1, -1)),
    "crop and wrap": pad("wrap", (-1, 2)),
    "oversize reflect": pad("reflect", (9, 9)),
    "amounts as input": pad("constant", [RunTime(-LONGEST, LONGEST, key) for key in (0, 1)]),
    "int32": pad("constant", dtype="int32"),
    "uint8": pad("constant", dtype="uint8"),
    "opset 24": pad("constant", opset=24),
}


def verdict(ops, target):
    effects = {found.limit.effect for found in objections_to(ops, [target])}
    return next((word for effect, word in WORDS.items() if effect in effects), "ok")


def cell(pad, opset, target):
    traits = frozenset() if pad.is_fixed else frozenset([Trait.FROM_DATA])
    before = verdict([Op("Pad", opset, pad.dtype.name, pad.shape, traits, pad=pad)], target)
    after = verdict(choose(pad, opset, frozenset(), Goal((target,))).ops, target)
    return before if before == after else f"{before} → {after}"


def markdown(*rows):
    lines = (rows[0], ["---"] * len(rows[0]), *rows[1:])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def generated():
    parts = []
    for title, kind in (("Measured", "measured"), ("From source, not run", "source")):
        names = [name for name, runtime in RUNTIMES.items() if runtime.evidence == kind]
        rows = ([k, *(cell(*KINDS[k], Target(name)) for name in names)] for k in KINDS)
        parts.append(f"### {title}\n\n{markdown(['', *names], *rows)}")
    parts.append("## Every limit\n")
    runtimes = table()
    shared = [limit["cause"] for limit in runtimes[0]["limits"]]
    for runtime in runtimes:
        span = " to ".join(dict.fromkeys(filter(None, (runtime["oldest"], runtime["newest"]))))
        how = {"source": "from source, not run", "definition": "by definition"}
        about = [runtime["title"], span, how.get(runtime["evidence"], "measured")]
        is_first = runtime is runtimes[0]
        own = [limit for limit in runtime["limits"] if is_first or limit["cause"] not in shared]
        also = (
            "" if own == runtime["limits"] else " The limits of onnxruntime's optimiser apply too."
        )
        rows = ([f"`{r['code']}`", r["effect"], r["releases"], r["cause"]] for r in own)
        limits = markdown(["Code", "Effect", "Releases", "Cause"], *rows)
        sources = "; ".join(dict.fromkeys(limit["source"] for limit in own if limit["source"]))
        parts.append(
            f"### {runtime['name']}\n\n{'; '.join(filter(None, about))}.{also}\n\n{limits}"
        )
        if sources:
            parts.append(f"Read in: {sources}.\n")
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "\n" + "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(generated(), "utf-8")
