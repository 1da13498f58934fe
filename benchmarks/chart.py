"""Draws ratios as a dot plot."""

import matplotlib.pyplot as plt

_STYLES = {
    "onnxpad": ("#0b7285", "o"),
    "onnxruntime": ("#d9480f", "s"),
    "onnxpad.session, standard Pad": ("#66b8c7", "D"),
    "a blocked file": ("#5f3dc4", "^"),
    "Slice/Concat": ("#868e96", "|"),
    "torch": ("#868e96", "x"),
    "NumPy": ("#868e96", "+"),
}


def draw(panels, caption, path):
    """Each panel is a title, and ratios by case and contender."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "onnxpad", "font.size": 9})
    heights = [len(cases) + 1 for _, cases in panels]
    figure, plots = plt.subplots(
        len(panels), figsize=(8.5, 0.36 * sum(heights)), height_ratios=heights, layout="constrained"
    )
    for plot, (title, cases) in zip(plots, panels, strict=True):
        for who, (colour, marker) in _STYLES.items():
            if points := [(row[who], case) for case, row in cases.items() if who in row]:
                plot.scatter(
                    *zip(*points, strict=True), c=colour, marker=marker, label=who, zorder=2
                )
        if max(ratio for row in cases.values() for ratio in row.values()) > 4:
            plot.set_xscale("log")
            plot.set_xticks([1, 2, 5, 10, 20, 50])
        plot.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
        plot.axvline(1, color="#495057", linewidth=0.8)
        plot.set_ylim(len(cases) - 0.5, -0.5)
        plot.grid(color="#e9ecef")
        plot.set_title(title, loc="left")
        plot.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        plot.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Less is better. Geometric mean over the modes. {caption}.", fontsize=8)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {})
