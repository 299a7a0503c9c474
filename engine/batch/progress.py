"""What the person who waits is told."""

import math
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass

from tqdm import tqdm

from engine.batch.records import Outline, outline
from engine.console import counted

TERMINAL_SECONDS = 0.5
LOG_SECONDS = 30  # between the bars in a log, where each one stays


@dataclass
class Tally:
    """Of all the results, those of earlier runs too."""

    rows: int = 0
    failed: int = 0
    cut: int = 0  # by max_tokens or the context
    looped: int = 0

    def add(self, found: Outline) -> None:
        self.rows += 1
        self.failed += found.failed
        self.cut += found.has_tokens and "length" in found.finish_reasons
        self.looped += "repetition" in found.finish_reasons

    def add_line(self, line: bytes) -> None:
        self.add(outline(line))

    def __str__(self) -> str:
        counts = f"{counted(self.rows, 'row')}, {self.failed} failed, {self.cut} cut by max_tokens"
        return counts + f", {self.looped} cut in a loop" * bool(self.looped)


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
