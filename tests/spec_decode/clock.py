"""Machines whose time is made of forward passes, so that no test reads a real clock."""

import numpy as np

from tests import tiny
from tests.spec_decode import timings


class Machine:
    """A target's pass takes 1 for up to `free` tokens, and grows in proportion beyond that.

    A draft's takes `share` of it. `delay(step)` multiplies the time of the step with that number.
    """

    def __init__(self, llm, free=6, share=0.2, delay=lambda step: 1):
        self.free, self.share, self.delay = free, share, delay
        self.now = 0.0
        self.fed = []  # the tokens of each of the target's passes
        drafter = llm._engine.loop.drafter
        if rule := drafter and drafter.rule:
            rule.clock = lambda: self.now
            rule._share = rule._share and 0.2  # as if a draft model were of that size
        tiny.after_each_pass(llm, self._target_ran)
        if drafter and drafter.model:
            tiny.after_each_pass(llm, self._draft_ran, "draft")

    def time(self, tokens, is_draft=False):
        share = self.share if is_draft else 1
        return share * max(1, tokens / self.free) * self.delay(len(self.fed))

    def _target_ran(self, batch):
        self.now += self.time(len(batch.token_ids))
        self.fed.append(len(batch.token_ids))

    def _draft_ran(self, batch):
        self.now += self.time(len(batch.token_ids), is_draft=True)


class RecordedMachine(Machine):
    """Each step takes what a real one of its size took, in the next round of a recording."""

    def __init__(self, llm, name, first=0):
        super().__init__(llm)
        self.rounds = np.roll(timings.read(name), -first, axis=0)

    def time(self, tokens, is_draft=False):
        *steps, draft_pass = self.rounds[len(self.fed) % len(self.rounds)]
        beyond = max(1, tokens / (timings.DEPTHS[-1] + 1))
        time = np.interp(tokens - 1, timings.DEPTHS, steps) * beyond
        return draft_pass * time / steps[0] if is_draft else time


def without_lookups(llm):
    """So that a draft model is on its own."""
    llm._engine.loop.drafter.proposers.clear()
    return llm
