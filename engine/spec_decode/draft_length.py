"""draft_tokens: auto. Each step drafts as much as promises the most tokens a second.

Times are of whole steps by the host's clock, so nothing here waits for a device.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.scheduling.scheduler import ScheduledSequence
from engine.spec_decode.acceptance import Acceptance
from engine.spec_decode.early_stop import EarlyStop
from engine.spec_decode.proposal import Proposer
from engine.spec_decode.step_costs import SAMPLES, StepCosts, size_class

LENGTHS = (1, 2, 3, 4, 5, 7, 11, 15, 23)  # few, since each must be timed
FIRST_LENGTH = 3  # at most, until one has been timed
SURE_LENGTH = 7  # at least, for a draft that ends itself when in doubt
LEAST_CHANCE = 0.1  # that a drafted token is reached and accepted
LEAST_GAIN = 1.02  # of a longer draft over a shorter, which risks less
MOST_TOKEN_COST = 1 / 8  # in plain steps: a short prompt's time overstates it
HORIZON = 256  # a text may stop long before max_tokens, so an outlay must pay within these
FIRST_PERIOD, LAST_PERIOD = 128, 4096  # in steps
TRIALS = SAMPLES + 1  # steps: in the first, the draft catches up
RETRY_SHARE = 0.04  # of a period's time, at most


@dataclass
class _Period:
    """All that is known of one batch size. It starts anew now and then."""

    length: int = FIRST_PERIOD
    trials: int = 0  # steps that are still to draft, whatever the estimates say
    steps: int = 0
    drafting_steps: int = 0
    costs: StepCosts = field(default_factory=StepCosts)


class _Choice(NamedTuple):
    lengths: dict[int, int]  # for each match that gets a draft
    least_chance: float = 0  # of a lone draft so far, for one more token to pay


class _Step(NamedTuple):
    start: float
    tokens: int  # fed, besides drafted ones
    matches: list[int]
    is_timed: bool


class AutoDraftLength:
    """`share` is the draft's size as a part of the target's: a guess until steps are timed."""

    def __init__(self, proposer: Proposer, share: float, early_stop: EarlyStop | None) -> None:
        self.clock: Callable[[], float] = time.perf_counter
        self._proposer, self._share, self._early_stop = proposer, share, early_stop
        self._acceptance = Acceptance(proposer.guesses)
        self._periods: defaultdict[int, _Period] = defaultdict(_Period)
        self._token_seconds = math.inf  # the least that a fed token has taken
        self._step = _Step(0, 0, [], False)

    def trim(self, batch: list[ScheduledSequence]) -> list[ScheduledSequence]:
        """Lowers each lookahead to what pays, and starts the step's clock."""
        start, tokens = (
            self.clock(),
            sum(scheduled.end - scheduled.sequence.cached for scheduled in batch),
        )
        # A step that reads a prompt has no time to spare, and its own says nothing of the others.
        decodes = tokens == len(batch) and all(scheduled.samples for scheduled in batch)
        matches = [
            self._proposer.match(scheduled) if decodes and scheduled.lookahead else 0
            for scheduled in batch
        ]
        offers = [scheduled for scheduled, match in zip(batch, matches, strict=True) if match]
        lag = self._proposer.lag(offers)
        lengths, least_chance = self._choose(offers, matches, lag) if offers else _Choice({})
        if self._early_stop:
            self._early_stop.begin(least_chance if len(batch) == 1 else 0)
            if least_chance and len(batch) == 1 and self._early_stop.is_trusted:
                lengths = {match: max(length, SURE_LENGTH) for match, length in lengths.items()}
        catches_up = bool(lengths) and lag > 2 * len(offers)
        self._step = _Step(start, tokens, matches, decodes and not catches_up)
        return [
            ScheduledSequence(sequence, end, min(most, lengths.get(match, 0)), blocks)
            for (sequence, end, most, blocks), match in zip(batch, matches, strict=True)
        ]

    def observe(self, batch: list[ScheduledSequence]) -> None:
        """Learns from the step that `trim` began, once its sequences have their new tokens."""
        step = self._step
        seconds = self.clock() - step.start
        self._token_seconds = min(self._token_seconds, seconds / step.tokens)
        if self._early_stop and self._early_stop.doubts:
            batch = [batch[0]._replace(lookahead=len(self._early_stop.doubts))]
        depth = sum(scheduled.lookahead for scheduled in batch) / len(batch)
        period = self._periods[size_class(len(batch))]
        period.trials -= bool(depth and period.trials)
        if step.is_timed:
            period.costs.record(depth, seconds)
        for scheduled, match in zip(batch, step.matches, strict=True):
            if match and scheduled.lookahead:
                accepted = scheduled.sequence.cached - scheduled.end
                emitted = len(scheduled.sequence.token_ids) - scheduled.end
                for offset in range(min(emitted, scheduled.lookahead)):
                    self._acceptance.record(match, offset, offset < accepted)
                    if self._early_stop:
                        self._early_stop.record(offset, offset < accepted)

    def _choose(self, offers: list[ScheduledSequence], matches: list[int], lag: int) -> _Choice:
        """Costs are counted in plain steps."""
        size = len(matches)
        period = self._periods[size_class(size)]
        if not (plain := period.costs.plain):
            return _Choice({})
        token_cost = min(self._token_seconds / plain, MOST_TOKEN_COST)
        # Small weights save on reading memory, and less on arithmetic.
        draft_token_cost = min(2 * self._share, 1) * token_cost
        guess = size * token_cost + max(self._share, size * draft_token_cost)
        outlay = lag * draft_token_cost

        period.steps += 1
        if period.steps >= period.length and self._renew(size, outlay + TRIALS * guess):
            return _Choice({})
        to_come = sum(min(scheduled.sequence.room, HORIZON) for scheduled in offers)
        choice = self._best(matches, period.costs, guess, outlay / to_come)
        period.drafting_steps += bool(choice.lengths)
        if period.trials and not choice.lengths:
            return _Choice({match: 1 for match in matches if match})
        return choice

    def _renew(self, size: int, trial_cost: float) -> bool:
        """Starts a new period. If drafting did not pay, that one is longer and begins by trying."""
        old = self._periods[size_class(size)]
        if 2 * old.drafting_steps > old.steps:
            new = _Period()
        elif trial_cost <= RETRY_SHARE * old.steps:
            new = _Period(min(2 * old.steps, LAST_PERIOD), trials=TRIALS)
        else:
            return False
        self._periods[size_class(size)] = new
        self._acceptance.fade()
        return True

    def _best(
        self, matches: list[int], costs: StepCosts, guess: float, outlay_a_token: float
    ) -> _Choice:
        """Lengthens the drafts, likeliest tokens first, and keeps the best that it passes."""
        size, counts = len(matches), Counter(matches)
        most = LENGTHS[-1] if costs.slope(1) else FIRST_LENGTH
        rungs = [rung for each in counts if each for rung in self._rungs(each, most)]
        lengths: dict[int, int] = {}
        best, least = _Choice({}), 1 / size / LEAST_GAIN
        tokens, depth = float(size), 0.0
        for _, match, length, gain in sorted(rungs):
            tokens += counts[match] * gain
            depth += counts[match] * (length - lengths.get(match, 0)) / size
            lengths = lengths | {match: length}
            slope = costs.slope(depth) or guess
            cost = (1 + depth * slope) / tokens + outlay_a_token
            if cost < least:
                # One more token pays if its chance, times a token's cost, covers its slope.
                best = _Choice(lengths, slope / cost / self._acceptance.chance(match, length))
                least = cost / LEAST_GAIN
        return best

    def _rungs(self, match: int, most: int) -> list[tuple[float, int, int, float]]:
        """For each length: the risk of its last token, the match, itself, and the tokens gained."""
        rungs, chance, gain = [], 1.0, 0.0
        for length in range(1, most + 1):
            chance *= self._acceptance.chance(match, length - 1)
            if chance < LEAST_CHANCE:
                break
            gain += chance
            if length in LENGTHS:
                rungs.append((1 - chance, match, length, gain))
                gain = 0.0
        return rungs
