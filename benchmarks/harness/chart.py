"""A bar chart of ratios, as an SVG that reads on light pages and on dark ones."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# Nothing is drawn behind, so each colour has to stand out from both white and near black.
INK, COLOURS = "#768390", ("#2f81f7", "#d18616")
STYLE = {
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "text.color": INK,
    "axes.labelcolor": INK,
    "xtick.color": INK,
    "ytick.color": INK,
    "svg.fonttype": "none",  # Text stays text, which keeps the file small.
    "svg.hashsalt": "",  # Equal figures give an equal file.
}
BAR = 0.36


def draw(
    path: Path, bars: Mapping[str, Sequence[float]], series: Sequence[str], title: str
) -> None:
    """Each label has a ratio for each series. The last sums the others up, and is set apart.

    The scale is logarithmic and bars grow from 1, so half as fast is as long as twice as fast.
    """
    places = [*range(len(bars) - 1), len(bars) - 0.6]
    every = [ratio for ratios in bars.values() for ratio in ratios]
    low, high = min(*every, 1) / 1.5, max(*every, 2) * 1.5
    ticks = [2.0**power for power in range(-8, 9) if low <= 2.0**power <= high]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 1.1 + 0.4 * len(bars)), layout="constrained")
        axes = figure.subplots()
        for index, (name, colour) in enumerate(zip(series, COLOURS, strict=True)):
            ratios = [both[index] for both in bars.values()]
            heights = [place + (index - 0.5) * BAR for place in places]
            drawn = axes.barh(
                heights, [r - 1 for r in ratios], BAR * 0.9, 1, color=colour, label=name
            )
            axes.bar_label(drawn, [f"{r:.2f}" for r in ratios], padding=3, color=colour, size=8.5)
        axes.set(xscale="log", xlim=(low, high), ylim=(places[-1] + 0.6, -0.6), axisbelow=True)
        axes.set_xticks(ticks, [f"{tick:g}x" if tick >= 1 else f"1/{1 / tick:g}" for tick in ticks])
        axes.set_yticks(places, list(bars))
        axes.get_yticklabels()[-1].set_fontweight("bold")
        axes.minorticks_off()
        axes.tick_params(length=0, pad=6)
        axes.spines[:].set_visible(False)
        axes.grid(axis="x", color=INK, alpha=0.2)
        axes.axvline(1, color=INK, linewidth=1)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, borderpad=0)
        figure.suptitle(title, x=0.01, ha="left", size=13, weight="bold")
        figure.savefig(path, transparent=True, metadata={"Date": None})
