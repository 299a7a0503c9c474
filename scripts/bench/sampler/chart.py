"""The README's chart. Importing this needs the `bench` extra."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from bench.sampler.settings import COMMON
from bench.sampler.suites import AMAX, LLAMA, OURS, TRANSFORMERS, Figures

COLOURS = {AMAX: "#b4b9c0", OURS: "#0b62d6", LLAMA: "#e8a33d", TRANSFORMERS: "#8c5a7c"}
STYLE = {
    "font.size": 10,
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "tokenrace",  # the same figures give the same file
}
BAR = 0.21  # of the distance between two settings


def draw(figures: Figures, subtitle: str, path: Path) -> None:
    """A panel for each kind of logits, with a group of bars for each setting."""
    every = [time for kind in figures.values() for name in COMMON for time in kind[name].values()]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9.6, 4.8), facecolor="white")
        panels = figure.subplots(1, len(figures), sharex=True, sharey=True)
        figure.subplots_adjust(left=0.105, right=0.985, top=0.75, bottom=0.07, wspace=0.08)
        for panel, (label, kind) in zip(panels, figures.items(), strict=True):
            for place, (contender, colour) in enumerate(COLOURS.items()):
                if contender not in kind["T 1"]:
                    continue
                times = [kind[name][contender] for name in COMMON]
                centres = [group + (place - 1.5) * BAR for group in range(len(COMMON))]
                legend = f"{AMAX} (one read of the logits)" if contender == AMAX else contender
                bars = panel.barh(centres, times, BAR * 0.9, color=colour, label=legend)
                texts = [f"{time:,.{int(time < 10)}f}" for time in times]
                weight = "bold" if contender == OURS else "normal"
                panel.bar_label(bars, texts, padding=3, fontsize=8.5, fontweight=weight)
            panel.set_title(f"{label} logits", loc="left", fontsize=10, fontweight="bold")
            panel.set_xscale("log")
            panel.set_xlim(min(1, min(every) / 2), max(every) * 12)
            panel.xaxis.set_major_locator(LogLocator(base=100))  # every power of 10 would overlap
            panel.xaxis.set_major_formatter("{x:,g}")
            panel.minorticks_off()
            panel.tick_params(axis="x", labelsize=8.5, colors="#555555")
            panel.tick_params(axis="y", length=0)
            panel.spines[["top", "right"]].set_visible(False)
        panels[0].set_yticks(range(len(COMMON)), [name.replace(", ", "\n") for name in COMMON])
        panels[0].invert_yaxis()

        title = "Microseconds to sample a token (log scale, shorter is better)"
        figure.text(0.015, 0.94, title, fontsize=13, fontweight="bold")
        figure.text(0.015, 0.893, subtitle, color="#555555")
        entries = panels[0].get_legend_handles_labels()
        figure.legend(
            *entries, loc="center left", bbox_to_anchor=(0.003, 0.845), ncols=4, frameon=False
        )
        figure.savefig(path, metadata={"Date": None})
