"""draft_tokens: auto. Each sequence drafts the length that promises the least time a token.

Costs are in plain steps. Times are of whole steps, so nothing here waits for a device.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from engine.scheduling.scheduler import ScheduledSequence
from engine.spec_decode.early_stop import EarlyStop
from engine.spec_decode.estimates import RunningRatio, StepCosts, size_class
from engine.spec_decode.proposal import Proposer

LENGTHS = (1, 2, 3, 4, 5, 7, 11, 15, 23)  # few, since each must be timed
FIRST_LENGTH = 3  # at most, until one has been timed
SURE_LENGTH = 7  # at least, for a draft that stops early when it is unsure
MIN_GAIN = 1.02  # of a longer draft over a shorter, which risks less
MAX_TOKEN_COST = 1 / 8  # a short prompt's time overstates it
HORIZON = 256  # tokens: a text may stop long before max_tokens
FIRST_PERIOD, LAST_PERIOD = 128, 4096  # in steps


@dataclass
class _Period:
    """What is known of one batch size, until it is measured anew."""

    length: int = FIRST_PERIOD
    steps: int = 0
    drafting_steps: int = 0
    costs: StepCosts = field(default_factory=StepCosts)


class AutoDraftLength:
    """`share` is the draft's size as a part of the target's: a guess until steps are timed."""

    def __init__(self, proposer: Proposer, share: float, early_stop: EarlyStop | None) -> None:
        self.clock: Callable[[], float] = time.perf_counter
        self._proposer, self._share, self._early_stop = proposer, share, early_stop
        self._rates = [RunningRatio(guess, 4) for guess in proposer.guesses]
        self._periods: defaultdict[int, _Period] = defaultdict(_Period)
        self._token_seconds = math.inf  # the least that a computed token has taken

    def trim(self, batch: list[ScheduledSequence]) -> None:
        """Lowers each lookahead to what pays, and starts the step's clock."""
        self._start = self.clock()
        if self._early_stop:
            self._early_stop.begin(0)
        self._tokens = sum(each.end - each.sequence.cached for each in batch)
        # A prefill has no time to spare, and its own says nothing of the other steps.
        decodes = self._tokens == len(batch) and all(each.samples for each in batch)
        self._matches = [self._proposer.match(x) if decodes and x.lookahead else 0 for x in batch]
        offers = [each for each, match in zip(batch, self._matches, strict=True) if match]
        lag = self._proposer.lag(offers)
        lengths = self._choose(offers, lag) if offers else {}
        self._is_timed = decodes and not (any(lengths.values()) and lag > 2 * len(offers))
        for each, match in zip(batch, self._matches, strict=True):
            each.lookahead = min(each.lookahead, lengths.get(match, 0))

    def observe(self, batch: list[ScheduledSequence], accepted: list[int]) -> None:
        """Learns from the step that `trim` began."""
        seconds, lengths = self.clock() - self._start, [each.lookahead for each in batch]
        self._token_seconds = min(self._token_seconds, seconds / self._tokens)
        if self._early_stop and (length := self._early_stop.end(accepted[0])):
            lengths = [length]
        if self._is_timed:
            self._periods[size_class(len(batch))].costs.record(sum(lengths) / len(batch), seconds)
        for each, match, length, hits in zip(batch, self._matches, lengths, accepted, strict=True):
            for offset in range(min(length, hits + (not each.sequence.finish_reason))):
                self._rate(match, offset).add(offset < hits, 1)

    def _rate(self, match: int, offset: int) -> RunningRatio:
        """Of acceptance, after a match of 1 token, of 2, of 4 and so on. Each hit lengthens it."""
        return self._rates[min((match + offset).bit_length(), len(self._rates)) - 1]

    def _choose(self, offers: list[ScheduledSequence], lag: int) -> dict[int, int]:
        """A length for each match."""
        size = len(self._matches)
        period = self._periods[size_class(size)]
        if period.steps == period.length:  # while drafting does not pay, retries grow rarer
            paid = 2 * period.drafting_steps > period.steps
            period = _Period(FIRST_PERIOD if paid else min(2 * period.length, LAST_PERIOD))
            self._periods[size_class(size)] = period
            for rate in self._rates:
                rate.add(0, 0, kept=0.25)
        if not (plain := period.costs.plain):
            return {}
        token_cost = min(self._token_seconds / plain, MAX_TOKEN_COST)
        # Small weights save on reading memory, and less on arithmetic.
        draft_token_cost = min(2 * self._share, 1) * token_cost
        guess = size * token_cost + max(self._share, size * draft_token_cost)
        to_come = sum(min(each.sequence.room, HORIZON) for each in offers)
        catching_up = size * lag * draft_token_cost / to_come

        lengths = {}
        for match in {*self._matches} - {0}:
            lengths[match], min_chance = self._best(match, period.costs, guess, catching_up)
            if self._early_stop and size == 1 and lengths[match]:
                self._early_stop.begin(min_chance)
                lengths[match] = max(lengths[match], SURE_LENGTH * self._early_stop.is_trusted)
        period.steps += 1
        period.drafting_steps += any(lengths.values())
        return lengths

    def _best(self, match: int, costs: StepCosts, guess: float, extra: float) -> tuple[int, float]:
        """The length, and how likely a draft must be right so far for one more token to pay."""
        best, least = (0, 0.0), 1.0
        chance = tokens = 1.0
        for length in range(1, 1 + (LENGTHS[-1] if costs.slope(1) else FIRST_LENGTH)):
            chance *= self._rate(match, length - 1).value
            tokens += chance
            if length in LENGTHS:
                slope = costs.slope(length) or guess
                if (cost := (1 + length * slope) / tokens + extra) * MIN_GAIN < least:
                    best, least = (length, slope / cost / self._rate(match, length).value), cost
        return best
