"""Runs two set-ups on the same rows, and has their texts scored."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import chain

from tqdm import tqdm

from engine.batch.input.columns import name_key
from engine.batch.input.rows import RowReader
from engine.batch.row import InputRow
from engine.batch.worker import request_for
from engine.console import MISSED_THRESHOLD, SOME_FAILED, say
from engine.errors import InputError, warn
from engine.evaluate import report, table
from engine.evaluate.runs import SIDES, Run, RunPair
from engine.evaluate.scoring import Passage, Score, attempted_scores
from engine.evaluate.setups import differences, with_model_defaults
from engine.options.call import Call
from engine.options.evaluate import CompareOptions
from engine.options.sampling import SamplingParams
from engine.outputs import Result
from engine.runtime.config import EngineConfig, require_one_tokenizer
from engine.runtime.engine import Engine
from engine.system.streams import write_line

TURN_BATCHES = 4  # the set-ups take turns, so that a change in the machine's load reaches both
WARM_UP = SamplingParams(max_tokens=8, ignore_eos=True, seed=0)

RowTwice = tuple[InputRow, ...]  # a row as each set-up reads it


def run(calls: list[Call], options: CompareOptions) -> int:
    both_rows = list(zip(*map(_read, calls), strict=True))
    if not both_rows:
        raise InputError(f"{options.input}: there are no rows to compare")
    groups = _grouped(both_rows, _column(both_rows, "--by", options.by))
    answer_column = _column(both_rows, "--answer-column", options.answer_column)
    configs = [_config(call) for call in calls]
    require_one_tokenizer(configs[0].target, configs[1].target)
    engines = [Engine(config) for config in configs]

    turn = TURN_BATCHES * max(config.step_size.sequences for config in configs)
    pairs = list(
        tqdm(
            _generate(engines, groups, turn, answer_column),
            "generating",
            len(both_rows),
            disable=None,
        )
    )
    _score(engines, [pair for pair in pairs if not pair.error])
    if all(pair.error for pair in pairs):
        raise InputError(f"every row failed; the first: {pairs[0].error}")

    meant = [
        *map(with_model_defaults, calls, (config.target.sampling_defaults for config in configs))
    ]
    found = report.of(pairs, differences(meant), engines, is_grouped=bool(options.by))
    write_line(json.dumps(asdict(found)) if options.json else "\n".join(table.lines(found)))
    if options.chart:
        from engine.evaluate import chart

        chart.draw(found, options.chart)
    for side, config, acceptance in zip(SIDES, configs, found.overall.acceptance, strict=True):
        if config.options.draft != "none" and acceptance is None:
            may_draft = config.options.has_draft or config.is_exact
            remedy = "give --draft-tokens a number" if may_draft else "name one in place of auto"
            warn(f"{side} drafted nothing, so its draft was not tried; {remedy}")
    for miss in (misses := report.misses(found, options)):
        say(f"failed: {miss}")
    return MISSED_THRESHOLD if misses else SOME_FAILED if found.failed else 0


def _read(call: Call) -> list[InputRow]:
    with RowReader(call) as rows:
        return list(rows)


def _column(both_rows: list[RowTwice], flag: str, name: str | None) -> str | None:
    """As the rows spell it."""
    columns = dict.fromkeys(column for row, _ in both_rows for column in row.extra)
    if name is None or name in columns:
        return name
    if len(alike := [each for each in columns if name_key(each) == name_key(name)]) != 1:
        shown = ", ".join(map(repr, columns)) or "none"
        raise InputError(f"{flag} {name} is not among the rows' other columns: {shown:.300}")
    return alike[0]


def _grouped(both_rows: list[RowTwice], by: str | None) -> dict[str, list[RowTwice]]:
    groups = defaultdict(list)
    for both in both_rows:
        value = both[0].extra.get(by) if by else None
        groups["" if value is None else str(value)].append(both)
    return groups


def _config(call: Call) -> EngineConfig:
    config = EngineConfig(call.engine, sharers=2)
    config.check_call(call)
    return config


def _generate(
    engines: list[Engine], groups: dict[str, list[RowTwice]], turn: int, answer_column: str | None
) -> Iterator[RunPair]:
    for engine in engines:
        list(engine.results([engine.requests.build([0], WARM_UP)]))
    order = [0, 1]
    for group, both_rows in groups.items():
        for start in range(0, len(both_rows), turn):
            rows = list(zip(*both_rows[start : start + turn], strict=True))
            runs = {side: _timed(engines[side], rows[side]) for side in order}
            order.reverse()
            for row, a, b in zip(rows[0], runs[0], runs[1], strict=True):
                yield RunPair(
                    row.id, group, (a, b), row.extra.get(answer_column) if answer_column else None
                )


def _timed(engine: Engine, rows: Iterable[InputRow]) -> list[Run]:
    """The rows run as a batch, and share its time evenly."""
    start = time.perf_counter()
    results = list(engine.results(request_for(row, engine.requests) for row in rows))
    each = (time.perf_counter() - start) / max(1, sum(not result.error for result in results))
    return [Run(result, each) for result in results]


def _score(engines: list[Engine], pairs: list[RunPair]) -> None:
    """Each set-up scores the prompts, and A scores the replies of both."""
    for side, engine in enumerate(engines):
        prompts = {pair.runs[side]: [_prompt(pair.runs[side].result)] for pair in pairs}
        for run, found in _scored(engine, prompts):
            run.prompt_scores = found
    judge = engines[0]
    longest = min(judge.requests.capacity.context, judge.requests.capacity.cache_tokens)
    replies = {run: _replies(run.result, longest) for pair in pairs for run in pair.runs}
    for run, found in _scored(judge, replies):
        run.reply_scores = found


def _prompt(result: Result) -> Passage:
    return Passage(tuple(result.prompt_token_ids), len(result.prompt_token_ids) - 1)


def _replies(result: Result, longest: int) -> list[Passage]:
    prompt = result.prompt_token_ids
    texts = ((*prompt, *output.token_ids)[:longest] for output in result.outputs)
    return [Passage(text, max(0, len(text) - len(prompt))) for text in texts]


def _scored(engine: Engine, wanted: dict[Run, list[Passage]]) -> Iterator[tuple[Run, list[Score]]]:
    """Equal passages are scored once, so identical texts get one score on any device."""
    distinct = dict.fromkeys(chain.from_iterable(wanted.values()))
    found = tqdm(
        attempted_scores(engine, distinct), "scoring", len(distinct), leave=False, disable=None
    )
    known = dict(zip(distinct, found, strict=True))
    return ((run, [known[each] for each in passages]) for run, passages in wanted.items())
