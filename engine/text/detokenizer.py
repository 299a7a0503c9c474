"""Turns tokens into text one at a time."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any

_BROKEN = "\ufffd"  # what a tokenizer decodes part of a character to
_MAX_PARTS = 3  # an unfinished character has three bytes at most
_TAIL_TOKENS = 16  # of the prompt, searched for the start of a character
_REMEMBERED = 16_384  # texts of one or two tokens, which are nearly all that get decoded

# Byte-level BPE writes a printable byte as itself, and numbers the others from U+0100.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_TO_LATIN_1 = dict(enumerate(_UNPRINTABLE, 0x100))


def _decode(tokenizer: Any, *token_ids: int) -> str:
    return str(tokenizer.decode(list(token_ids), clean_up_tokenization_spaces=False))


def _spell(decode: Callable[..., str] | None, token_id: int) -> str | None:
    """One token as it reads inside a text. SentencePiece drops a first token's space."""
    if decode is None:
        return None
    alone, twice = decode(token_id), decode(token_id, token_id)
    return twice[len(alone) :] if twice == f"{alone} {alone}" else alone


class Vocabulary:
    """A tokenizer's decoding side. With no tokenizer, every text is empty."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._decode = partial(_decode, tokenizer)
        self._remembered = lru_cache(_REMEMBERED)(self._decode)
        self.spell = lru_cache(_REMEMBERED)(
            partial(_spell, None if tokenizer is None else self._remembered)
        )
        decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
        # Byte-level BPE only joins its tokens' bytes, so a token reads the same in any context.
        self.is_bytewise = tokenizer is None or type(decoder).__name__ == "ByteLevel"
        self.has_text = tokenizer is not None
        self.special_ids: dict[str, int] = {}
        if self.has_text:
            added = tokenizer.added_tokens_decoder.items()
            self.special_ids = {token.content: number for number, token in added if token.special}
        self.specials = frozenset(self.special_ids.values())

    def decode(self, token_ids: list[int]) -> str:
        if not self.has_text:
            return ""
        return (self._remembered if len(token_ids) <= 2 else self._decode)(*token_ids)

    def token_bytes(self, token_id: int) -> bytes:
        """Its UTF-8, which may be part of a character."""
        text = self.spell(token_id) or ""
        if _BROKEN not in text:
            return text.encode()
        name: str = self._tokenizer.convert_ids_to_tokens(token_id)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        return text.encode() if _BROKEN in name else name.translate(_TO_LATIN_1).encode("latin-1")


class Detokenizer:
    """What each output token adds to the text so far.

    A token's text depends on what precedes it, so it is decoded after a short context that ends on
    a whole character, and the context's own text is taken off.
    """

    def __init__(self, vocabulary: Vocabulary, prompt_ids: Sequence[int], skip_special: bool):
        self._decode = vocabulary.decode
        self._spell = vocabulary.spell if vocabulary.is_bytewise else None
        self._skipped = vocabulary.specials if skip_special else frozenset()
        self._restart([])
        shown = (token for token in reversed(prompt_ids) if token not in self._skipped)
        tail = [*islice(shown, _TAIL_TOKENS)][::-1]
        for token in tail[self._last_character_start(tail) :]:
            self.push(token)
        self.flush()  # if the output completes the prompt's last character, it still adds that one

    def push(self, token_id: int) -> str:
        """The whole characters that this token completes."""
        if token_id in self._skipped:
            return ""
        if self._spell and not self._pending:
            piece = self._spell(token_id) or ""
            if not piece.endswith(_BROKEN):
                return piece
        self._pending.append(token_id)
        text = self._pending_text()
        if text.endswith(_BROKEN):
            piece = self._unseen(text[: max(len(text.rstrip(_BROKEN)), len(text) - _MAX_PARTS)])
            if len(self._pending) >= 2 * _TAIL_TOKENS:
                self._shorten(text)
            return piece
        piece = self._unseen(text)
        self._restart(self._pending)
        return piece

    def flush(self) -> str:
        """At the end of the text: what is left of a character that never became whole."""
        return self._unseen(self._pending_text())

    def _restart(self, context: list[int]) -> None:
        self._context, self._context_text = context, self._decode(context)
        self._pending: list[int] = []
        self._seen = ""  # of the pending tokens' text

    def _shorten(self, text: str) -> None:
        """A run of broken characters would otherwise be decoded again, whole, for each token.

        The rest must read the same alone, as it does from a character's start.
        """
        for start in range(_TAIL_TOKENS, _TAIL_TOKENS + _MAX_PARTS + 1):
            rest = self._decode(self._pending[start:])
            given = len(rest) - (len(text) - len(self._seen))  # of the rest's characters
            if text.endswith(rest) and given >= 0:
                self._context, self._context_text = [], ""
                self._pending, self._seen = self._pending[start:], rest[:given]
                return

    def _pending_text(self) -> str:
        whole = self._decode(self._context + self._pending)
        if whole.startswith(self._context_text):
            return whole[len(self._context_text) :]
        # Byte fallback breaks a whole run of byte tokens, the context's too, if one is unfinished.
        return self._decode(self._pending)

    def _unseen(self, text: str) -> str:
        shared = self._seen
        while not text.startswith(shared):
            shared = shared[:-1]
        piece = text[len(shared) :]
        if piece:
            self._seen = text
        return piece

    def _last_character_start(self, tail: list[int]) -> int:
        """Starting inside a character would break every byte token after it."""
        for start in reversed(range(len(tail))):
            runs = (tail[start : start + 1 + more] for more in range(_MAX_PARTS + 1))
            if any(not self._decode(run).startswith(_BROKEN) for run in runs):
                return start
        return 0
