"""What drafting adds to the time of a step, for batches of about one size.

A step's `depth` is its drafted tokens per sequence. It takes `1 + depth * slope` plain steps, with
a slope that is measured for each depth. Slopes are ratios, so they outlast a change in the
machine's load or the texts' length. A busy machine or a new shape only ever adds time, so a plain
step's is the least of a few. A ratio can err either way, so a slope is their median.
"""

import math
from collections import deque
from statistics import median

SAMPLES = 3
LEAST_DEPTH = 0.25  # below this, what drafting adds is lost in the noise
LEAST_SLOPE = 0.01
FASTER = 0.8  # than expected: more than a wrong slope is likely to explain
OPTIMISM = 0.95  # so that a depth beside a measured one gets its turn


def size_class(size: float) -> int:
    """Two to each doubling."""
    return round(2 * math.log2(size))


class StepCosts:
    def __init__(self) -> None:
        self._plain: deque[float] = deque(maxlen=SAMPLES)
        self._samples: dict[int, list[float]] = {}
        self._slopes: dict[int, float] = {}

    @property
    def plain(self) -> float | None:
        """The seconds that a step with no draft would take now, once that is known."""
        return min(self._plain) if len(self._plain) == SAMPLES else None

    def slope(self, depth: float) -> float | None:
        """That of the nearest measured depth, if there is any."""
        if not self._slopes:
            return None
        own = size_class(depth)
        if own in self._slopes:
            return self._slopes[own]
        return OPTIMISM * self._slopes[min(self._slopes, key=lambda other: abs(other - own))]

    def record(self, depth: float, seconds: float) -> None:
        slope = self.slope(depth) if depth else None
        as_plain = seconds / (1 + depth * (slope or 0))
        if depth < LEAST_DEPTH or size_class(depth) in self._slopes:
            self._plain.append(as_plain)
        elif (plain := self.plain) and as_plain < FASTER * plain:
            # The machine has sped up. With no slope to say how much, time plain steps again.
            if slope:
                self._plain.append(as_plain)
            else:
                self._plain.clear()
        elif plain:
            samples = self._samples.setdefault(size_class(depth), [])
            samples.append((seconds / plain - 1) / depth)
            if len(samples) >= SAMPLES:
                self._slopes[size_class(depth)] = max(median(samples), LEAST_SLOPE)
