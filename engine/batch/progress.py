"""What the person who waits is told."""

import math
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from tqdm import tqdm

from engine.batch.output.records import Outline, outline
from engine.console import counted

TERMINAL_SECONDS = 0.5
LOG_SECONDS = 30  # between the bars in a log, where each one stays


@dataclass
class Tally:
    """Of all the results, those of earlier runs too."""

    context: int
    rows: int = 0
    failed: int = 0
    cut: Counter[str] = field(default_factory=lambda: Counter({"by max_tokens": 0}))

    def add(self, found: Outline) -> None:
        self.rows += 1
        self.failed += found.failed
        # A row that only scores its prompt has no text to cut.
        if found.output_tokens and (limit := found.is_cut_by(self.context)):
            self.cut[f"by {limit}"] += 1
        if "repetition" in found.finish_reasons:
            self.cut["in a loop"] += 1

    def add_line(self, line: bytes) -> None:
        self.add(outline(line))

    def __str__(self) -> str:
        cut = (f"{count} cut {how}" for how, count in self.cut.items())
        return ", ".join([counted(self.rows, "row"), f"{self.failed} failed", *cut])


def with_bar(
    lines: Iterable[bytes], kept: int, total: int | None, tokens: Callable[[], int]
) -> Generator[bytes, None, None]:
    """Records come in bursts, so a clock draws the bar, and the mean rate tells the time left."""
    bar = tqdm(initial=kept, total=total, unit="row", miniters=1, mininterval=math.inf, smoothing=0)
    start, is_over = time.perf_counter(), threading.Event()

    def set_rate() -> None:
        bar.set_postfix_str(f"{tokens() / (time.perf_counter() - start):.0f} tokens/s", False)

    def draw() -> None:
        with suppress(OSError):  # a log on a full disk
            while not is_over.wait(TERMINAL_SECONDS if sys.stderr.isatty() else LOG_SECONDS):
                set_rate()
                bar.display()

    clock = threading.Thread(target=draw, daemon=True)
    clock.start()
    try:
        for line in lines:
            yield line
            bar.update()
    finally:
        is_over.set()
        clock.join()
        set_rate()
        bar.close()
