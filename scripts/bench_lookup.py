"""Feeds a long job through the lookup's index, and prints its memory and its time a token.

.venv/bin/python scripts/bench_lookup.py [--rows N] [--batch N]
"""

import argparse
import itertools
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path

from bench.common import table

from engine.spec_decode.suffix_index import SuffixIndex

REPORTS = (0.1, 0.25, 0.5, 1)  # shares of the rows
VOCABULARY, PHRASES = 50_000, 20_000
SYSTEM_TOKENS, OWN_TOKENS, OUTPUT_TOKENS = 100, 200, 100
DRAFT_TOKENS = 23


class Writer:
    """Makes up rows from phrases of 1 to 8 tokens. Both are drawn by Zipf's law, as in prose."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._zipf = list(itertools.accumulate(1 / rank for rank in range(1, VOCABULARY + 1)))
        self._phrases = [
            self._ranks(VOCABULARY, self._random.randint(1, 8)) for _ in range(PHRASES)
        ]
        self._system = self._tokens(SYSTEM_TOKENS)

    def row(self) -> list[int]:
        """A shared system prompt, a prompt of its own, and an output that starts with a quote."""
        own = self._tokens(OWN_TOKENS)
        return self._system + own + (own[50:70] + self._tokens(OUTPUT_TOKENS))[:OUTPUT_TOKENS]

    def _ranks(self, choices: int, count: int) -> list[int]:
        return self._random.choices(range(choices), cum_weights=self._zipf[:choices], k=count)

    def _tokens(self, count: int) -> list[int]:
        phrases = (self._phrases[rank] for rank in self._ranks(PHRASES, count))
        return list(itertools.islice(itertools.chain.from_iterable(phrases), count))


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def run(index: SuffixIndex, rows: list[list[int]]) -> tuple[float, float]:
    """The seconds that a batch's prompts take, and its steps: a token and a draft for each row."""
    texts = [(index.text(), row[:-OUTPUT_TOKENS], row) for row in rows]
    start = time.thread_time()
    for text, token_ids, _ in texts:
        index.extend(text, token_ids)
    prefilled = time.thread_time()
    for _ in range(OUTPUT_TOKENS):
        for text, token_ids, row in texts:
            token_ids.append(row[len(token_ids)])
            index.extend(text, token_ids)
            index.draft(text, DRAFT_TOKENS)
    return prefilled - start, time.thread_time() - prefilled


def batches(writer: Writer, rows: int, size: int) -> Iterator[list[list[int]]]:
    for start in range(0, rows, size):
        yield [writer.row() for _ in range(min(size, rows - start))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--batch", type=int, default=16)
    args = parser.parse_args()
    writer, index, done = Writer(), SuffixIndex(), 0
    prompt_tokens = SYSTEM_TOKENS + OWN_TOKENS
    table.begin(
        f"Rows of {prompt_tokens} + {OUTPUT_TOKENS} tokens, {args.batch} at a time",
        *("rows", "resident MB", "ns a prompt token", "µs a new token and its draft"),
    )
    table.line("0", resident_mb(), "", "")
    for share in REPORTS:
        if not (rows := round(share * args.rows) - done):
            continue
        prompts = steps = 0.0
        for batch in batches(writer, rows, args.batch):
            seconds = run(index, batch)
            prompts, steps = prompts + seconds[0], steps + seconds[1]
        done += rows
        times = 1e9 * prompts / (rows * prompt_tokens), 1e6 * steps / (rows * OUTPUT_TOKENS)
        table.line(f"{done:,}", resident_mb(), *times)


if __name__ == "__main__":
    main()
