"""A machine whose time is made of forward passes, so that no test reads a real clock."""

from tests import tiny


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
            tiny.after_each_pass(llm, lambda batch: self._spend(batch, self.share), "draft")

    def _target_ran(self, batch):
        self._spend(batch, 1)
        self.fed.append(len(batch.token_ids))

    def _spend(self, batch, share):
        self.now += share * max(1, len(batch.token_ids) / self.free) * self.delay(len(self.fed))
