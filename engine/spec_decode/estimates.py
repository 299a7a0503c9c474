"""What the choice of a draft measures as it runs. Costs are in plain steps, which draft nothing."""

import math
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable
from statistics import median_high, median_low

LENGTHS = (1, 2, 3, 5, 7, 11, 15, 23)  # the ends of the spans that are timed as one
LEAST_DEPTH = 0.75  # a smaller one is lost in noise, or fits in a kernel's spare rows
SAMPLES = 6  # of one cost
FORGET_STEPS = 128  # each cost loses a sample this often, so that one put too high is tried again
MAX_TOKEN_COST = 1 / 8  # a short prompt's time overstates it
ALLOWANCE = 1 / 128  # of the time, which one kind of draft may lose
MOST_SAVED = 8  # steps


class RunningRatio:
    """Of two sums whose old terms fade. Its first guess counts for `weight`."""

    def __init__(self, guess: float, weight: float, memory: int = 64) -> None:
        self._guess, self._weight, self._kept = guess, weight, 1 - 1 / memory
        self.part = self.whole = 0.0

    @property
    def value(self) -> float:
        return (self.part + self._weight * self._guess) / (self.whole + self._weight)

    def add(self, part: float, whole: float) -> None:
        self.part, self.whole = self.part * self._kept + part, self.whole * self._kept + whole


class Budget:
    """The steps that a kind of draft has saved, less those that it has cost."""

    def __init__(self, steps: float) -> None:
        self.steps = steps

    def add(self, saved: float) -> None:
        """Call it once a step. Old gains must not hide a new loss for long."""
        self.steps = min(self.steps + saved, max(self.steps, MOST_SAVED)) + ALLOWANCE


def size_class(size: int) -> int:
    """Two to each doubling."""
    return round(2 * math.log2(size))


class StepCosts:
    """At one batch size. A step's depth is the tokens that it drafts for a sequence, on average.

    A machine's pace changes, so a time is only ever compared with that of the step just before.
    The deeper of the two is measured by the shallower, so that no error feeds on itself.
    """

    def __init__(self) -> None:
        self.plain = 0.0  # the seconds that a plain step took last, or would have
        self.token_cost = MAX_TOKEN_COST  # a guess at one more token in a pass
        self._size, self._steps, self._next_plain = 1, 0, 0
        self._idle = 0  # of those steps, the plain ones that it did not ask for
        self._last: tuple[float, float] | None = None  # its depth and seconds
        self._samples: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=SAMPLES))
        self._passes: deque[float] = deque(maxlen=SAMPLES)
        self._slopes: dict[int, float] = {}

    @property
    def needs_plain_step(self) -> bool:
        """All else is measured against those."""
        return self._steps >= self._next_plain

    def of_depth(self, depth: float) -> float:
        """What verifying it adds to a step."""
        span = bisect_left(LENGTHS, depth)
        if (slope := self._slopes.get(span)) is None:
            slope = self._slopes[span] = self._slope(span)
        return depth * slope

    def of_pass(self, guess: float) -> float:
        """A draft model's."""
        return self._median(guess, self._passes)

    def record(self, size: int, depth: float, seconds: float, token_seconds: float) -> None:
        """`seconds` leaves out the drafting. `token_seconds` is the least for a token."""
        self._idle += depth < LEAST_DEPTH and not self.needs_plain_step
        if self._last and size == self._size:
            (low, before), (high, after) = sorted([self._last, (depth, seconds)])
            span = bisect_left(LENGTHS, high)
            if low < LEAST_DEPTH <= high or bisect_left(LENGTHS, low) < span:
                added = (1 + self.of_depth(low)) * after / before - 1
                self._samples[span].append(max(added / high, 0.001))
                self._slopes.clear()
        self._size, self._last, self._steps = size, (depth, seconds), self._steps + 1
        self.plain = seconds / (1 + self.of_depth(depth))
        if depth < LEAST_DEPTH:
            # Soon while little has been drafted, since one slow step may be what starts a draft.
            self._next_plain = self._steps + min(3 * (self._steps - self._idle), FORGET_STEPS)
            self.token_cost = min(token_seconds / self.plain, MAX_TOKEN_COST)
            self._slopes.clear()
        if self._steps % FORGET_STEPS == 0:
            for samples in filter(None, [self._passes, *self._samples.values()]):
                samples.popleft()
            self._slopes.clear()

    def record_pass(self, seconds: float) -> None:
        self._passes.append(seconds / self.plain)

    def interrupt(self) -> None:
        """The next step is not like the last."""
        self._last = None

    def _slope(self, span: int) -> float:
        """The guess is one of the samples. It is never above a neighbour's, so that it is tried."""
        guess = self._size * self.token_cost
        guess = min(guess, *(self._median(guess, self._samples[x]) for x in (span - 1, span + 1)))
        return self._median(guess, self._samples[span])

    def _median(self, guess: float, samples: Iterable[float]) -> float:
        """A tie goes to hope for a lone sequence. A batch has less to gain and more to lose."""
        return (median_low if self._size == 1 else median_high)([guess, *samples])
