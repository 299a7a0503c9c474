"""The tables and verdicts of a work's runs."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bench.common import table
from bench.drafts.contest import PLAIN, Run
from bench.engine.race import Lap
from bench.engine.report import Verdict, judged

LLAMA = "llama.cpp with the draft"

Speed = Callable[[Sequence[Lap]], float]


def speed(laps: Sequence[Lap]) -> float:
    """Generated tokens a second, with the prompts' time included."""
    tokens = sum(len(each) for lap in laps for each in lap.answer.token_ids)
    return tokens / sum(lap.seconds for lap in laps)


def decoding_speed(laps: Sequence[Lap]) -> float:
    tokens = sum(len(each) - 1 for lap in laps for each in lap.answer.token_ids)
    return tokens / sum(lap.seconds - (lap.first_token_seconds or 0) for lap in laps)


def accepted_share(laps: Sequence[Lap]) -> str:
    drafted = sum(lap.answer.drafted for lap in laps)
    accepted = sum(lap.answer.accepted for lap in laps)
    return f"{accepted / drafted:.0%} of {drafted:,}" if drafted else "none drafted"


def ratios(runs: Sequence[Run], name: str, rival: str, figure: Speed = speed) -> list[float]:
    return [figure(run[name]) / figure(run[rival]) for run in runs]


def shown(values: Sequence[float]) -> str:
    spread = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
    return f"{statistics.median(values):.2f}{spread}"


def changed(runs: Sequence[Run]) -> list[str]:
    """Those whose text is not the plain engine's. llama.cpp draws with its own noise."""

    def texts(name: str) -> list[list[list[int]]]:
        return [lap.answer.token_ids for run in runs for lap in run[name]]

    return [name for name in runs[0] if name != LLAMA and texts(name) != texts(PLAIN)]


def print_runs(caption: str, runs: Sequence[Run]) -> None:
    figures: dict[str, Speed] = {"tokens a second": speed}
    if runs[0][PLAIN][0].first_token_seconds:
        figures["decoding alone"] = decoding_speed
    columns = [column for name in figures for column in (name, f"{name} / {PLAIN}")]
    table.begin(caption, "contender", *columns, "drafts accepted", "text")
    for name in runs[0]:
        cells: list[str | float] = []
        for figure in figures.values():
            cells.append(statistics.median(figure(run[name]) for run in runs))
            cells.append(shown(ratios(runs, name, PLAIN, figure)))
        text = "its own" if name == LLAMA else "CHANGED" if name in changed(runs) else "the same"
        table.line(name, *cells, accepted_share([x for run in runs for x in run[name]]), text)
    print()


def print_categories(runs: Sequence[Run], categories: Sequence[str]) -> None:
    """`categories` has one for each job, run after run."""
    laps = {name: [lap for run in runs for lap in run[name]] for name in runs[0]}
    others = [name for name in laps if name != PLAIN]
    columns = ["prompts", f"{PLAIN}, tokens a second", *(f"{name} / {PLAIN}" for name in others)]
    table.begin("By category, over all runs.", "category", *columns)
    for category in sorted(set(categories)):
        places = [at for at, each in enumerate(categories) if each == category]
        speeds = {name: speed([each[at] for at in places]) for name, each in laps.items()}
        gains = [speeds[name] / speeds[PLAIN] for name in others]
        table.line(category, str(len(places)), speeds[PLAIN], *gains)
    print()


class Target(NamedTuple):
    name: str
    times: float
    rival: str = PLAIN

    def verdicts(self, work: str, runs: Sequence[Run]) -> list[Verdict]:
        figures: dict[str, Speed] = {work: speed}
        if runs[0][PLAIN][0].first_token_seconds:
            figures[f"{work}, decoding alone"] = decoding_speed
        found = []
        for label, figure in figures.items():
            values = ratios(runs, self.name, self.rival, figure)
            what, met = (
                f"{label}: {self.name} / {self.rival}",
                statistics.median(values) >= self.times,
            )
            found.append(judged(what, shown(values), f"at least {self.times:g}", met))
        return found
