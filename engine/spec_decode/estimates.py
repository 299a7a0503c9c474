"""What the choice of a draft's length measures as it runs."""

import math
from collections import deque
from statistics import median

MEMORY = 64  # terms of a running ratio
SAMPLES = 3  # steps that make one timing


class RunningRatio:
    """Of two sums whose old terms fade. Its first guess counts for `weight`."""

    def __init__(self, guess: float, weight: float) -> None:
        self._guess, self._weight = guess, weight
        self.part = self.whole = 0.0

    @property
    def value(self) -> float:
        return (self.part + self._weight * self._guess) / (self.whole + self._weight)

    def add(self, part: float, whole: float, kept: float = 1 - 1 / MEMORY) -> None:
        self.part, self.whole = self.part * kept + part, self.whole * kept + whole


def size_class(size: float) -> int:
    """Two to each doubling."""
    return round(2 * math.log2(size))


class StepCosts:
    """A step that drafts `depth` tokens a sequence takes `1 + depth * slope` plain steps.

    Slopes are ratios, so they outlast a change in the machine's load. Noise only adds time, so a
    plain step's is the least of a few. A ratio can err either way, so a slope is their median.
    """

    def __init__(self) -> None:
        self._plain: deque[float] = deque(maxlen=SAMPLES)
        self._samples: dict[int, list[float]] = {}
        self._slopes: dict[int, float] = {}

    @property
    def plain(self) -> float | None:
        """The seconds that a step with no draft would take now, once that is known."""
        return min(self._plain) if len(self._plain) == SAMPLES else None

    def slope(self, depth: float) -> float | None:
        """A depth that was not timed gets a little less than the nearest, so that it is tried."""
        if not self._slopes:
            return None
        own = size_class(depth)
        nearest = min(self._slopes, key=lambda other: abs(other - own))
        return self._slopes[nearest] * (1 if nearest == own else 0.95)

    def record(self, depth: float, seconds: float) -> None:
        as_plain = seconds / (1 + depth * (self.slope(depth) or 0)) if depth else seconds
        if depth < 0.25 or size_class(depth) in self._slopes:  # a smaller depth is lost in noise
            self._plain.append(as_plain)
        elif (plain := self.plain) and as_plain < 0.8 * plain:
            self._plain.clear()  # the machine has sped up, so time plain steps again
        elif plain:
            samples = self._samples.setdefault(size_class(depth), [])
            samples.append((seconds / plain - 1) / depth)
            if len(samples) == SAMPLES:
                self._slopes[size_class(depth)] = max(median(samples), 0.01)
