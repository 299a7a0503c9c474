"""A comparison's report as plain text."""

from collections.abc import Iterable, Iterator

from engine.console import counted, printable
from engine.evaluate.paired import CONFIDENCE, Change
from engine.evaluate.report import AROUND, Difference, Figures, Report
from engine.evaluate.runs import SIDES

LISTED = 5  # differences, and failures; --json has all


def lines(report: Report) -> Iterator[str]:
    backends = {"model backend": report.model_backend, "sampler backend": report.sampler_backend}
    settings = [[name, *map(label, pair)] for name, pair in (report.settings | backends).items()]
    yield from _aligned([["set-up", "A", "B"], *settings])
    if not report.settings:
        yield "The two set-ups have the same options."

    head = ["rows", "identical", "first difference", "tokens/s A", "B", "speed-up"]
    head += ["accepted A", "B"]
    yield ""
    yield from _aligned([head, *([name, *_cells(each)] for name, each in named_figures(report))])
    if any(cut := report.overall.cut):
        yield f"Texts that were cut before their end: {cut[0]} in A, {cut[1]} in B."

    if report.overall.graded:
        head = ["accuracy", "texts", "A", "B", "right in A alone", "in B alone"]
        yield ""
        yield from _aligned([head, *([name, *_grades(x)] for name, x in named_figures(report))])

    head = ["perplexity of", "A", "B", "change", f"{CONFIDENCE:.0%} interval"]
    yield ""
    yield from _aligned([head, *([name, *_change(each)] for name, each in named_changes(report))])

    yield from _first("differing text", list(map(_difference, report.differences)))
    failures = [f"id {label(each.id)}: {printable(each.error)}" for each in report.failed]
    yield from _first("failed row", failures)


def named_figures(report: Report) -> list[tuple[str, Figures]]:
    groups = [(label(name or "(no value)"), each) for name, each in report.groups.items()]
    return [*groups, ("all", report.overall)]


def named_changes(report: Report) -> list[tuple[str, Change]]:
    both = {"the prompts": report.prompts, "the replies, under A": report.replies}
    return [(name, each) for name, each in both.items() if each]


def label(value: object) -> str:
    """A user's value on one short line."""
    text = "none" if value is None else " ".join(printable(str(value)).split())
    return text if len(text) <= 48 else f"{text[:22]}...{text[-23:]}"


def _cells(figures: Figures) -> list[str]:
    def shown(number: float | None, form: str) -> str:
        return "-" if number is None else format(number, form)

    return [
        f"{figures.identical} of {figures.texts}",
        shown(figures.median_first_difference, "g"),
        *(f"{rate:.1f}" for rate in figures.tokens_per_second),
        shown(figures.speedup, ".2f"),
        *(shown(share, ".0%") for share in figures.acceptance),
    ]


def _grades(figures: Figures) -> list[str]:
    shares = [f"{share:.1%}" for share in figures.accuracy or ()] or ["-", "-"]
    return [str(figures.graded), *shares, *map(str, figures.right_alone)]


def _change(change: Change) -> list[str]:
    interval = " to ".join(f"{end:+.2%}" for end in change.interval or ()) or "-"
    return [*(f"{each:.3f}" for each in change.perplexity), f"{change.change:+.2%}", interval]


def _difference(found: Difference) -> str:
    a, b = (
        "its end" if token is None else f"token {token}" if text is None else repr(text)
        for token, text in zip(found.token_ids, found.tokens, strict=True)
    )
    sample = f", sample {found.sample}" if found.sample else ""
    lines = [f"id {label(found.id)}{sample}, token {found.position}: A has {a}, B has {b}"]
    lead = "..." * (found.position > AROUND) + found.before.rstrip("\ufffd")
    if lead or any(found.after):
        lines += [f"{side}: {lead + text!r}" for side, text in zip(SIDES, found.after, strict=True)]
    return "\n    ".join(lines)


def _first(noun: str, entries: list[str]) -> Iterator[str]:
    if entries:
        yield ""
        yield counted(len(entries), noun) + (f"; the first {LISTED}:" if entries[LISTED:] else ":")
        yield from (f"  {entry}" for entry in entries[:LISTED])


def _aligned(rows: list[list[str]]) -> Iterable[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
