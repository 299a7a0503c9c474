"""A model's tokens as llguidance reads them."""

import copy
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper
from llguidance.hf import from_tokenizer

from engine.errors import InputError, one_line


class TokenTable:
    """The ids that the sampler can draw, and one more, `size`, that stands for "the text is whole".

    So a grammar is the same whichever tokens a model or a request ends on.
    """

    def __init__(self, tokenizer: Any, size: int) -> None:
        try:
            self._own = own = from_tokenizer(tokenizer, eos_token=0, slices=[])
        except ValueError as error:
            raise InputError(f"cannot read the model's tokenizer: {one_line(error)}") from None
        self.size = size
        # What TokenizerWrapper reads.
        self.tokens = [*(own.decode_bytes([token]) for token in range(size)), b"<whole>"]
        self.special_token_ids = [*filter(own.is_special_token, range(size)), size]
        self.bos_token_id, self.eos_token_id = None, size

        self._specials = frozenset(self.special_token_ids)
        # A copy, since the collector cannot free a cycle that runs through llguidance.
        self.for_matcher = LLTokenizer(TokenizerWrapper(copy.copy(self)))

    def is_text(self, token: int) -> bool:
        return token < self.size and token not in self._specials

    def __call__(self, text: bytes) -> list[int]:
        """The tokens to force where a grammar leaves no choice about the text.

        They are the tokenizer's own, unless it normalizes the text or finds a special token in it.
        """
        tokens: list[int] = self._own.tokenize_bytes(text)
        if all(map(self.is_text, tokens)) and self._own.decode_bytes(tokens) == text:
            return tokens
        return [token for each in text.decode() for token in self._own.greedy_tokenize(each)]
