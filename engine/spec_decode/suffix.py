"""Proposes what most often followed the last few tokens, in all prompts and outputs so far."""

from weakref import WeakKeyDictionary

from engine.scheduling.sequence import Sequence
from engine.spec_decode.proposer import Offer, Proposer
from engine.spec_decode.suffix_index import SuffixIndex, Text


class SuffixProposer(Proposer):
    def __init__(self) -> None:
        self._index = SuffixIndex()
        self._texts: WeakKeyDictionary[Sequence, Text] = WeakKeyDictionary()

    def offer(self, sequence: Sequence, most: int) -> Offer:
        return Offer(*self._index.draft(self._indexed(sequence), most))

    def finish(self, sequence: Sequence) -> None:
        if sequence.generated > 1:  # a job that only scores or classifies has no use for an index
            self._indexed(sequence)
        self._texts.pop(sequence, None)

    def _indexed(self, sequence: Sequence) -> Text:
        if (text := self._texts.get(sequence)) is None:
            text = self._texts[sequence] = self._index.text()
        self._index.extend(text, sequence.token_ids)
        return text
