"""Turns text, a conversation or a list of ids into a prompt's token ids."""

import functools
import numbers
import reprlib
from collections.abc import Sequence
from typing import Any

from engine.chat import ChatEncoder, Conversation
from engine.errors import InputError

_NO_TOKENIZER = "the model has no tokenizer, so it takes only token ids"


class PromptEncoder:
    def __init__(self, tokenizer: Any, bos_token_id: int | None, context: int) -> None:
        self._tokenizer = tokenizer
        self._bos_token_id = bos_token_id
        self._context = context

    def encode(self, prompt: object) -> list[int]:
        """At least one id, or an InputError. Their range is for the gate to check."""
        if isinstance(prompt, Conversation):
            self.require_chat_template()
            text = self._chat.render(prompt)
            self._check_text(text)
            token_ids = self._chat.encode(text)
        elif isinstance(prompt, str):
            self._check_text(prompt)
            token_ids = self._tokenizer.encode(prompt, verbose=False)
        else:
            token_ids = _listed_ids(prompt)
        if token_ids:
            return token_ids
        if self._bos_token_id is None:
            raise InputError("the prompt is empty, and the model has no BOS token to start from")
        return [self._bos_token_id]

    def require_chat_template(self) -> None:
        if self._tokenizer is None:
            raise InputError(_NO_TOKENIZER)
        if not self._tokenizer.chat_template:
            raise InputError("the model has no chat template, so it takes only plain prompts")

    def _check_text(self, text: str) -> None:
        if self._tokenizer is None:
            raise InputError(_NO_TOKENIZER)
        # Tokenizing megabytes only to refuse them would take a minute.
        if len(text) > 64 * self._context and len(text) > self._longest_token * self._context:
            raise InputError(
                f"the prompt is too long: {len(text):,} characters cannot fit "
                f"the context of {self._context:,} tokens"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the prompt is not valid Unicode: it has the lone surrogate {text[error.start]!a}"
            ) from None

    @functools.cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer)

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))


def _listed_ids(prompt: Any) -> list[int]:
    listed = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(listed, Sequence) or isinstance(listed, bytes | bytearray):
        raise InputError(
            f"a prompt must be text or a list of token ids, not {reprlib.repr(prompt)}"
        )
    for token in listed:
        if not isinstance(token, numbers.Integral) or isinstance(token, bool):
            raise InputError(f"a token id must be a whole number, not {reprlib.repr(token)}")
    return [int(token) for token in listed]
