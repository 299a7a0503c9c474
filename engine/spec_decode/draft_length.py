"""draft_tokens: auto. One rule chooses each sequence's proposer and the length of its draft.

A draft is worth the tokens that it promises, less those that its time would have given at the
present pace. The best is taken, if it is worth anything. Nothing here waits for a device.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from engine.scheduling.scheduler import ScheduledSequence
from engine.spec_decode.draft_model import DraftModel
from engine.spec_decode.estimates import Budget, RunningRatio, StepCosts, size_class
from engine.spec_decode.proposer import Proposer
from engine.spec_decode.verify import Verified

SURE_LENGTH = 7  # at least, for a draft that stops early when it is unsure
# A batch lasts as long as its least lucky text, so a draft that just breaks even there loses.
BATCH_POWER = 4  # of an offer's chances
BATCH_PACE = 1.3  # the least by which its time is priced
LONG_LAG = 8  # tokens a sequence, beyond which a model's first pass is a prefill


@dataclass
class _BatchSize:
    costs: StepCosts = field(default_factory=StepCosts)
    # A sequence's tokens in the time of a plain step.
    pace: RunningRatio = field(default_factory=lambda: RunningRatio(1, 2, memory=16))
    lookups: Budget = field(default_factory=lambda: Budget(0.5))  # spent, none are made
    retries: Budget = field(default_factory=lambda: Budget(0))  # spent, a failed model rests


@dataclass
class _Step:
    began: float = 0  # these three are the clock's readings
    chosen: float = 0
    drafted: float = 0
    tokens: int = 0  # that it computes, beside drafts
    decodes: bool = False  # and has no prefill
    lag: int = 0  # the tokens that the model has to catch up on


@dataclass
class _Tally:
    drafted: int = 0
    accepted: int = 0


class AutoDraftLength:
    """`share` is the model's size as a part of the target's: a guess until its passes are timed."""

    def __init__(self, model: DraftModel | None, share: float) -> None:
        self.clock: Callable[[], float] = time.perf_counter
        self._model, self._share = model, share
        self._early_stop = model.early_stop if model else None
        self._acceptance = RunningRatio(model.guess if model else 0, 2)
        self._output_tokens = RunningRatio(256, 1, memory=8)
        self._sizes: defaultdict[int, _BatchSize] = defaultdict(_BatchSize)
        self._now, self._step = _BatchSize(), _Step()
        self._token_seconds = math.inf  # the least that a computed token has taken

    def begin(self, batch: list[ScheduledSequence]) -> bool:
        """Starts the step's clock, and says whether it may draft."""
        tokens = sum([each.end - each.sequence.cached for each in batch])
        # A prefill has no time to spare, and its own says nothing of the other steps.
        decodes = tokens == len(batch) and all(each.samples for each in batch)
        self._step = _Step(began := self.clock(), began, began, tokens, decodes)
        if (now := self._sizes[size_class(len(batch))]) is not self._now or not decodes:
            now.costs.interrupt()
        self._now = now
        if self._early_stop:
            self._early_stop.begin(0)
        return decodes and not now.costs.needs_plain_step

    def choose(self, batch: list[ScheduledSequence], most: int, proposers: list[Proposer]) -> None:
        worths, can_look = [0.0] * len(batch), self._now.lookups.steps >= 0
        power = BATCH_POWER if len(batch) > 1 else 1
        for place, each in enumerate(batch):
            if not (can_look or each.sequence.masks):  # a grammar's tokens are sure to pay
                continue
            for proposer in proposers:
                # A step yields one token more than it drafts.
                offer = proposer.offer(each.sequence, min(most, each.sequence.room - 1))
                for length, worth in enumerate(self._worths(x**power for x in offer.chances), 1):
                    if worth > worths[place]:
                        worths[place], each.lookahead, each.draft = worth, length, offer.token_ids
        if self._model:
            self._consider(self._model, batch, most, worths)
        self._step.chosen = self._step.drafted = self.clock()

    def model_has_drafted(self) -> None:
        """On a GPU it has only queued its passes, whose time then counts as the target's."""
        self._step.drafted = self.clock()

    def observe(self, batch: list[ScheduledSequence], outputs: list[Verified]) -> None:
        """Learns from the step that `begin` began."""
        seconds = max(self.clock() - self._step.drafted, 1e-9)
        self._token_seconds = min(self._token_seconds, seconds / self._step.tokens)
        offered, modelled, passes = _Tally(), _Tally(), 0
        for each, output in zip(batch, outputs, strict=True):
            if self._model and each.sequence.finish_reason:
                self._output_tokens.add(each.sequence.generated, 1)
            if not each.lookahead:
                continue
            tally = offered if each.draft else modelled
            tally.drafted += each.lookahead
            tally.accepted += output.accepted
            if tally is modelled:
                passes = max(passes, each.lookahead)
                for offset in range(min(output.drafted, output.accepted + 1)):
                    self._acceptance.add(offset < output.accepted, 1)
        if self._early_stop:
            self._early_stop.end(outputs[0].accepted)
        if self._step.decodes:
            self._account(seconds, offered, modelled, passes)

    def _account(self, seconds: float, offered: _Tally, modelled: _Tally, passes: int) -> None:
        now, step, costs, size = self._now, self._step, self._now.costs, self._step.tokens
        depth = (offered.drafted + modelled.drafted) / size
        costs.record(size, depth, seconds, self._token_seconds)
        if passes and step.lag <= LONG_LAG * size:
            costs.record_pass((step.drafted - step.chosen) / passes)
        slope = costs.of_depth(depth) / depth if depth else 0

        def saved(tally: _Tally) -> float:
            return (tally.accepted - tally.drafted * slope) / size

        # A miss is no debt: it lowers the chances of the lookup's like offers.
        now.lookups.add(max(0, saved(offered)) - (step.chosen - step.began) / costs.plain)
        now.retries.add(saved(modelled) - (step.drafted - step.chosen) / costs.plain)
        cost = 1 + depth * slope + passes * self._pass_cost(size)
        now.pace.add(1 + (offered.accepted + modelled.accepted) / size, cost)
        if not passes and now.retries.steps >= 0:
            self._acceptance.add(0, 0)  # back toward its guess, until it is tried again

    @property
    def _pace(self) -> float:
        return max(BATCH_PACE if self._step.tokens > 1 else 1, self._now.pace.value)

    def _worths(self, chances: Iterable[float]) -> Iterable[float]:
        """Of a draft's first token, its first two and so on, but for the time to draft them."""
        tokens, pace = 0.0, self._pace
        for length, chance in enumerate(chances, 1):
            tokens += chance
            yield tokens - pace * self._now.costs.of_depth(length)

    def _consider(
        self, model: DraftModel, batch: list[ScheduledSequence], most: int, offered: list[float]
    ) -> None:
        """Gives it the sequences whose offers are worth less, if they repay its passes."""
        size, rate = len(batch), self._acceptance.value
        limits = [min(most, each.sequence.room - 1, model.most(each)) for each in batch]
        price = self._pace * self._pass_cost(size)
        best, length, places = 0.0, 0, list[int]()
        chances = (rate**count for count in range(1, max(limits) + 1) if rate**count > price)
        for count, worth in enumerate(self._worths(chances), 1):
            gaining = [place for place in range(size) if limits[place] and worth > offered[place]]
            if (gain := sum(worth - offered[x] for x in gaining) / size - count * price) > best:
                best, length, places = gain, count, gaining
        if not places:
            return
        self._step.lag = lag = model.lag([batch[place] for place in places])
        to_come = sum(min(batch[x].sequence.room, self._output_tokens.value) for x in places)
        steps = max(1, to_come / len(places) / sum(rate**count for count in range(length + 1)))
        prefill = lag * self._draft_token_cost()
        is_retry = self._acceptance.part < price * self._acceptance.whole
        is_unaffordable = lag > LONG_LAG * size and prefill > self._now.retries.steps
        if best * steps < self._pace * prefill or (is_retry and is_unaffordable):
            return
        if self._early_stop and size == 1:
            self._early_stop.begin((price + self._pace * self._now.costs.of_depth(5) / 5) / rate)
            length = max(length, SURE_LENGTH * self._early_stop.is_trusted)
        for place in places:
            batch[place].draft, batch[place].lookahead = None, min(length, limits[place])

    def _draft_token_cost(self) -> float:
        """Small weights save on reading memory, and less on arithmetic."""
        return min(2 * self._share, 1) * self._now.costs.token_cost

    def _pass_cost(self, size: int) -> float:
        return self._now.costs.of_pass(max(self._share, size * self._draft_token_cost()))
