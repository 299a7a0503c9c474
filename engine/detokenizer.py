"""Turns tokens into text one at a time."""

from collections.abc import Sequence
from typing import Any

_BROKEN = "\ufffd"  # what a tokenizer decodes part of a character to
_MAX_PARTS = 3  # an unfinished character has three bytes at most
_CONTEXT_TOKENS = 16


class Vocabulary:
    """A tokenizer's decoding side. With no tokenizer, every text is empty."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.has_text = tokenizer is not None
        self.special_ids: dict[str, int] = {}
        if self.has_text:
            added = tokenizer.added_tokens_decoder.items()
            self.special_ids = {token.content: number for number, token in added if token.special}
        self.specials = frozenset(self.special_ids.values())

    def decode(self, token_ids: list[int]) -> str:
        if not self.has_text:
            return ""
        return str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def spell(self, token_id: int) -> str | None:
        """One token as it reads inside a text. SentencePiece drops a first token's space."""
        if not self.has_text:
            return None
        alone, twice = self.decode([token_id]), self.decode([token_id, token_id])
        return twice[len(alone) :] if twice == f"{alone} {alone}" else alone


class Detokenizer:
    """What each output token adds to the text so far.

    A token's text depends on what precedes it, so it is decoded after a short context that ends on
    a whole character, and the context's own text is taken off.
    """

    def __init__(self, vocabulary: Vocabulary, prompt_ids: Sequence[int], skip_special: bool):
        self._decode = vocabulary.decode
        self._skipped = vocabulary.specials if skip_special else frozenset()
        context = [token for token in prompt_ids if token not in self._skipped][-_CONTEXT_TOKENS:]
        # A context that starts inside a character can spoil every byte token after it.
        for _ in range(min(_MAX_PARTS, len(context) - 1)):
            if self._decode(context).startswith(_BROKEN):
                del context[0]
        self._restart(context)

    def push(self, token_id: int) -> str:
        """The whole characters that this token completes."""
        if token_id in self._skipped:
            return ""
        self._pending.append(token_id)
        whole = self._decode(self._context + self._pending)
        added = self._added(whole)
        if whole.endswith(_BROKEN):
            complete = max(len(added.rstrip(_BROKEN)), len(added) - _MAX_PARTS)
            piece = added[self._returned : complete]
            self._returned += len(piece)
        else:
            piece = added[self._returned :]
            self._restart(self._pending)
        return piece

    def flush(self) -> str:
        """At the end of the text: what is left of a character that never became whole."""
        return self._added(self._decode(self._context + self._pending))[self._returned :]

    def _restart(self, context: list[int]) -> None:
        self._context, self._context_text = context, self._decode(context)
        self._pending: list[int] = []
        self._returned = 0  # characters of the pending tokens' text

    def _added(self, whole: str) -> str:
        # The second form is for a prompt that ends inside a character, which the output completes.
        for known in (self._context_text, self._context_text.rstrip(_BROKEN)):
            if whole.startswith(known):
                return whole[len(known) :]
        # Byte fallback breaks a whole run of byte tokens, the context's too, if one is unfinished.
        return self._decode(self._pending)
