"""A comparison's report as a picture. Importing this needs the `chart` extra."""

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from engine.evaluate.paired import CONFIDENCE
from engine.evaluate.report import Report
from engine.evaluate.table import label, named_changes, named_figures

MOST_GROUPS = 20
COLOURS = {"A": "#9aa1aa", "B": "#0b62d6"}
STYLE = {
    "svg.fonttype": "none",  # text stays text
    "text.parse_math": False,  # a user's $ is no markup
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
}


def draw(report: Report, path: str) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(13, 4.8), facecolor="white", layout="constrained")
        panels = figure.subplots(1, 3)
        for paint, panel in zip((_speed, _identical, _perplexity), panels, strict=True):
            paint(report, panel)
        changes = [f"{name} {label(a)} → {label(b)}" for name, (a, b) in report.settings.items()]
        figure.suptitle("A → B: " + (", ".join(changes) or "the same options"), wrap=True)
        figure.savefig(path)


def _speed(report: Report, panel: Axes) -> None:
    *groups, overall = named_figures(report)
    names, figures = zip(*groups[:MOST_GROUPS], overall, strict=True)
    for side, (name, colour) in enumerate(COLOURS.items()):
        places = [place + 0.4 * side - 0.2 for place in range(len(names))]
        rates = [each.tokens_per_second[side] for each in figures]
        bars = panel.barh(places, rates, 0.38, color=colour, label=name)
    panel.bar_label(bars, [f" {each.speedup:.2f}x" if each.speedup else "" for each in figures])
    panel.set_yticks(range(len(names)), names)
    panel.invert_yaxis()
    panel.margins(x=0.18)
    panel.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderpad=0)
    left_out = f"the first {MOST_GROUPS} of {len(groups)} groups" if groups[MOST_GROUPS:] else ""
    panel.set(title="Tokens a second", xlabel=left_out)


def _identical(report: Report, panel: Axes) -> None:
    overall = report.overall
    steps = [0, *(each.position + 1 for each in report.differences)]
    shares = [1 - count / overall.texts for count in range(len(steps))]
    end = max(steps[-1] + 1, max(overall.tokens) / overall.texts)
    panel.step([*steps, end], [*shares, shares[-1]], where="post", color=COLOURS["B"])
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    title = f"Texts still identical: {overall.identical} of {overall.texts}"
    panel.set(title=title, xlabel="tokens generated", xlim=(0, end), ylim=(0, 1.03))


def _perplexity(report: Report, panel: Axes) -> None:
    changes = named_changes(report)
    for place, (_, each) in enumerate(changes):
        panel.vlines(place, *(each.interval or [each.change] * 2), color=COLOURS["B"])
        panel.plot(place, each.change, "o", color=COLOURS["B"])
        panel.annotate(f"  {each.change:+.2%}", (place, each.change))
    panel.axhline(0, color=COLOURS["A"], linewidth=1)
    panel.set_xticks(range(len(changes)), [name for name, _ in changes])
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    panel.set(title=f"Change in perplexity, {CONFIDENCE:.0%} interval", xlim=(-0.6, 1.6))
