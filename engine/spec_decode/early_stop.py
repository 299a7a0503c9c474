"""Ends a lone sequence's draft once the draft's own confidence makes its next token a poor bet.

A token's uncertainty is 1 less the probability that the draft gave it. Its risk of rejection is in
proportion, at a rate that is learned. This reads the draft's logits, so it is for a CPU.
"""

from torch import Tensor

from engine.spec_decode.estimates import RunningRatio
from engine.structured.bitmask import masked


class EarlyStop:
    def __init__(self) -> None:
        self._misses = RunningRatio(0.5, 0.5)  # over the uncertainties
        self.begin(0)

    @property
    def is_trusted(self) -> bool:
        """Whether its uncertainty has covered its misses, so that a sure draft may run longer."""
        return self._misses.part < self._misses.whole

    def begin(self, min_chance: float) -> None:
        """This step's draft goes on while it is this likely to be right so far. 0 never looks."""
        self._min_chance, self._chance = min_chance, 1.0
        self._uncertainties: list[float] = []

    def ends_draft(self, logits: Tensor, token_ids: Tensor, bitmask: Tensor | None = None) -> bool:
        if not self._min_chance:
            return False
        probability = float(masked(logits, bitmask)[0].softmax(0)[token_ids[0]])
        self._uncertainties.append(1 - probability if probability >= 0 else 1)  # or it is NaN
        self._chance *= max(0, 1 - self._misses.value * self._uncertainties[-1])
        return self._chance < self._min_chance

    def end(self, accepted: int) -> None:
        """Learns from the step's draft."""
        for offset, uncertainty in enumerate(self._uncertainties[: accepted + 1]):
            self._misses.add(offset == accepted, uncertainty)
