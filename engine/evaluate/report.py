"""A comparison's figures. `--json` prints these classes, so their fields are a stored format."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from engine.batch.row import RowId
from engine.evaluate.paired import Change, paired_change
from engine.evaluate.runs import Run, RunPair
from engine.options.evaluate import CompareOptions
from engine.runtime.engine import Engine
from engine.text.detokenizer import Vocabulary

AROUND = 10  # tokens that are shown on either side of a difference


@dataclass(frozen=True)
class Figures:
    """A list has A's figure, then B's."""

    texts: int
    identical: int
    median_first_difference: float | None  # among the texts that differ
    tokens: list[int]
    tokens_per_second: list[float]
    speedup: float | None
    acceptance: list[float | None]  # None where nothing was drafted
    cut: list[int]  # texts that did not reach their own end
    graded: int  # texts whose row has a right answer
    accuracy: list[float] | None
    right_alone: list[int]  # texts that this set-up got right, and the other wrong


@dataclass(frozen=True)
class Difference:
    id: RowId
    sample: int
    position: int  # in the output, from 0
    token_ids: list[int | None]  # None where a text had ended
    tokens: list[str | None]
    before: str  # the text that both have, as far as it is shown
    after: list[str]  # and each one's from there


@dataclass(frozen=True)
class Failure:
    id: RowId
    error: str


@dataclass(frozen=True)
class Report:
    settings: dict[str, list[Any]]  # those that differ
    model_backend: list[str]
    sampler_backend: list[str]
    overall: Figures
    groups: dict[str, Figures]
    prompts: Change | None  # the same tokens, scored by each set-up
    replies: Change | None  # each set-up's own, scored by A
    differences: list[Difference]  # the earliest first
    failed: list[Failure]  # rows that are in no figure


def of(
    pairs: list[RunPair], settings: dict[str, list[Any]], engines: list[Engine], is_grouped: bool
) -> Report:
    sound = [pair for pair in pairs if not pair.error]
    groups = defaultdict(list)
    for pair in sound if is_grouped else ():
        groups[pair.group].append(pair)
    differences = _differences(sound, engines[0].requests.vocabulary)
    return Report(
        settings,
        [engine.stats.model_backend for engine in engines],
        [engine.stats.sampler_backend for engine in engines],
        _figures(sound),
        {name: _figures(own) for name, own in groups.items()},
        paired_change([[run.prompt_scores for run in pair.runs] for pair in sound]),
        paired_change([[run.reply_scores for run in pair.runs] for pair in sound]),
        sorted(differences, key=lambda each: each.position),
        [Failure(pair.id, error) for pair in pairs if (error := pair.error)],
    )


def misses(report: Report, options: CompareOptions) -> list[str]:
    """The thresholds that were not met. One that could not be measured is not met."""
    found, overall = [], report.overall
    if (least := options.min_identical) is not None and overall.identical / overall.texts < least:
        found.append(
            f"{overall.identical} of {overall.texts} texts are identical, "
            f"and --min-identical is {least:g}"
        )
    if (least := options.min_speedup) is not None and (overall.speedup or 0) < least:
        found.append(f"the speed-up is {overall.speedup or 0:.3f}, and --min-speedup is {least:g}")
    if (most := options.max_perplexity_change) is not None:
        for name, each in {"prompts": report.prompts, "replies": report.replies}.items():
            if each and abs(each.change) > most:
                found.append(
                    f"the perplexity of the {name} moved by {each.change:+.3g}, "
                    f"and --max-perplexity-change is {most:g}"
                )
        if not report.replies and (any(overall.tokens) or not report.prompts):
            found.append(
                "a set-up has no token to score, so --max-perplexity-change cannot be judged"
            )
    return found


def _figures(pairs: list[RunPair]) -> Figures:
    partings = [parting for pair in pairs for parting in pair.partings()]
    firsts = [parting for parting in partings if parting is not None]
    sides = [[pair.runs[side] for pair in pairs] for side in (0, 1)]
    tokens, rates, acceptance = map(list, zip(*map(_speed, sides), strict=True))
    grades = [both for pair in pairs for both in pair.grades()]
    return Figures(
        len(partings),
        len(partings) - len(firsts),
        statistics.median(firsts) if firsts else None,
        tokens,
        rates,
        rates[1] / rates[0] if all(rates) else None,
        acceptance,
        [sum(each.is_cut for run in runs for each in run.result.outputs) for runs in sides],
        len(grades),
        [*map(statistics.fmean, zip(*grades, strict=True))] or None,
        [grades.count([True, False]), grades.count([False, True])],
    )


def _speed(runs: list[Run]) -> tuple[int, float, float | None]:
    outputs = [output for run in runs for output in run.result.outputs]
    tokens = sum(len(output.token_ids) for output in outputs)
    drafted = sum(output.drafted_tokens for output in outputs)
    accepted = sum(output.accepted_tokens for output in outputs)
    return (
        tokens,
        tokens / sum(run.seconds for run in runs),
        accepted / drafted if drafted else None,
    )


def _differences(pairs: list[RunPair], vocabulary: Vocabulary) -> Iterator[Difference]:
    for pair in pairs:
        for sample, at in enumerate(pair.partings()):
            if at is not None:
                texts = [run.result.outputs[sample].token_ids for run in pair.runs]
                ids = [text[at] if at < len(text) else None for text in texts]
                spelled = [None if each is None else vocabulary.spell(each) for each in ids]
                before = vocabulary.decode(texts[0][max(0, at - AROUND) : at])
                after = [_after(text, at, before, vocabulary) for text in texts]
                yield Difference(pair.id, sample, at, ids, spelled, before, after)


def _after(token_ids: list[int], at: int, before: str, vocabulary: Vocabulary) -> str:
    """Decoded with what precedes it, or its first space might be lost."""
    both = vocabulary.decode(token_ids[max(0, at - AROUND) : at + AROUND])
    return both.removeprefix(before.rstrip("\ufffd"))
