"""A race's table, and the verdicts on the targets."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bench.common import table
from bench.engine.contenders import SAME_TEXT
from bench.engine.race import Record, contender, ranking

HEADINGS = {
    "speed": "tokens a second",
    "decoding_speed": "decoding alone",
    "prompt_speed": "prompt tokens a second",
}


class Verdict(NamedTuple):
    what: str
    measured: str
    target: str
    result: str


def judged(what: str, measured: str, target: str, met: bool) -> Verdict:
    return Verdict(what, measured, target, "met" if met else "missed")


def unmeasured(what: str, target: str) -> Verdict:
    return Verdict(what, "", target, "not measured")


def print_verdicts(caption: str, verdicts: Sequence[Verdict]) -> None:
    if verdicts:
        table.begin(caption, "what", "measured", "target", "result")
        for verdict in verdicts:
            table.line(*verdict)


def print_race(caption: str, records: Mapping[str, Record], figures: Sequence[str]) -> None:
    """`figures` are those that count, for which llama.cpp's setting was chosen."""
    first_token = any(lap.first_token_seconds for each in records.values() for lap in each.laps)
    usual = ["speed"] + ["decoding_speed"] * first_token
    shown = figures if "prompt_speed" in figures else usual
    headings = [HEADINGS[figure] for figure in shown] + ["first token, ms"] * first_token
    drafts = any(lap.answer.drafted for record in records.values() for lap in record.laps)
    columns = ["rounds", *headings] + ["drafted tokens accepted"] * drafts
    table.begin(caption, "contender", *columns)
    for name, record in records.items():
        if record.failure:
            table.line(name, record.failure, *[""] * (len(columns) - 1))
            continue
        cells = [record.median(figure) for figure in shown]
        if first_token:
            cells.append(1e3 * record.median("first_token_seconds"))
        drafted = sum(lap.answer.drafted for lap in record.laps)
        accepted = sum(lap.answer.accepted for lap in record.laps)
        share = f"{accepted / drafted:.0%} of {drafted:,}" if drafted else ""
        table.line(name, str(len(record.laps)), *cells, *[share] * drafts)
    for name in sorted({contender(label) for label in records} - set(records)):
        for figure in figures:
            for best in ranking(records, [name], figure)[:1]:
                print(f"\nThe best setting for {HEADINGS[figure]}: {best}.")


def same_text(work: str, records: Mapping[str, Record]) -> list[Verdict]:
    """A draft or a prefix hit may not change a token of any round that "ours" also ran."""
    plain = records.get("ours", Record()).laps
    names = [name for name in SAME_TEXT if name in records and records[name].laps]
    if not (plain and names):
        return []
    changed = [
        name
        for name in names
        if any(
            lap.answer.token_ids != wanted.answer.token_ids
            for lap, wanted in zip(records[name].laps, plain, strict=False)
        )
    ]
    measured = f"changed by {', '.join(changed)}" if changed else "the same"
    return [judged(f"{work}: the text of {', '.join(names)}", measured, "as ours", not changed)]


class Target(NamedTuple):
    """`name` is to be `times` as fast as the fastest of `rivals`."""

    name: str
    times: float
    rivals: Sequence[str]

    def verdict(self, work: str, records: Mapping[str, Record], figure: str) -> Verdict:
        """From the ratio within each round, in which both had the same prompts."""
        target = f"at least {self.times:g}"
        if not all(ranking(records, [name], figure) for name in (self.name, *self.rivals)):
            return unmeasured(f"{work}: {self.name} / {', '.join(self.rivals)}", target)
        rival = ranking(records, self.rivals, figure)[0]
        pairs = zip(records[self.name].laps, records[rival].laps, strict=False)
        ratios = [getattr(ours, figure) / getattr(theirs, figure) for ours, theirs in pairs]
        ratio = statistics.median(ratios)
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
        what = f"{work}: {self.name} / {rival}" + (", its best" if len(self.rivals) > 1 else "")
        return judged(what, f"{ratio:.2f}{spread}", target, ratio >= self.times)
