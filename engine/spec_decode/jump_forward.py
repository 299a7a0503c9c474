"""Proposes the tokens about which a sequence's masks leave no choice.

Where a grammar fixes the text, as in a key or the rest of a choice, its mask has a single token.
"""

from engine.scheduling.sequence import Sequence
from engine.spec_decode.proposer import Offer, Proposer


class JumpForward(Proposer):
    def offer(self, sequence: Sequence, most: int) -> Offer:
        forced: list[int] = []
        while sequence.masks and len(forced) < most:
            masks = sequence.masks.along(forced)
            if len(masks) == len(forced):  # the last one ends the text, so no row follows it
                forced.pop()
                break
            if masks[-1] < 0 or masks[-1].bit_count() != 1:
                break
            forced.append(masks[-1].bit_length() - 1)
        return Offer(forced, [1.0] * len(forced))
