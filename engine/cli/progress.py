"""What the person who waits is told."""

import math
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress

from tqdm import tqdm

from engine.batch.output.records import Record

TERMINAL_SECONDS = 0.5
LOG_SECONDS = 30  # between the bars in a log, where each one stays


def with_bar(
    records: Iterable[Record], kept: int, total: int | None, tokens: Callable[[], int]
) -> Generator[Record, None, None]:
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
        for record in records:
            yield record
            bar.update()
    finally:
        is_over.set()
        clock.join()
        set_rate()
        bar.close()
