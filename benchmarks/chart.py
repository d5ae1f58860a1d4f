"""Draw the reports of `python -m benchmarks`, one dot for each shape: `python -m benchmarks.chart OUT.svg < REPORT`."""

import re
import sys

import matplotlib as mpl
from matplotlib.figure import Figure

_TITLE = re.compile(r"(\S+) (listed|fresh) +floor")
_RATIO = re.compile(r" (\d+\.\d{3})  \S")
_STYLES = {"listed": (-0.16, "#1f5fa8"), "fresh": (0.16, "#d9822b")}


def read_ratios(lines):
    """The peer's time over ours, by family and then by set of shapes."""
    families = {}
    for line in lines:
        if title := _TITLE.match(line):
            ratios = families.setdefault(title[1], {})[title[2]] = []
        elif ratio := _RATIO.search(line):
            ratios.append(float(ratio[1]))
    return families


def draw(families):
    figure = Figure((8, 1.2 + 0.32 * len(families)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="The fastest peer's time over tl_mma's. In the red, tl_mma loses.")
    for shapes, (offset, colour) in _STYLES.items():
        dots = [(ratio, row + offset) for row, sets in enumerate(families.values()) for ratio in sets.get(shapes, ())]
        axes.scatter(*zip(*dots, strict=True), s=16, color=colour, alpha=0.75, lw=0, label=f"{shapes} shapes", zorder=2)
    axes.axvspan(0.7, 1, color="#c0392b", alpha=0.08, lw=0)
    axes.set_xlim(0.7, 5)
    axes.set_xticks((0.75, 1, 1.25, 1.5, 2, 3, 4), ("0.75", "1", "1.25", "1.5", "2", "3", "4"))
    axes.minorticks_off()
    axes.set_yticks(range(len(families)), families)
    axes.invert_yaxis()
    axes.grid(color="0.88")
    axes.legend(loc="upper right")
    return figure


if __name__ == "__main__":
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        draw(read_ratios(sys.stdin)).savefig(sys.argv[1], metadata={"Date": None})
