"""Turns text, a conversation or a list of ids into a prompt's token ids."""

import datetime
import functools
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from engine.errors import InputError
from engine.text.chat import ChatEncoder
from engine.text.messages import Conversation, is_message

_NO_TOKENIZER = (
    "the model has no tokenizer, so it takes only token ids; the option tokenizer names one"
)
_FIELDS = {"prompt", "prompt_token_ids"}
_PIECE = 2**16  # characters
_SEAM = 64  # more tokens than a cut can add


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Any,
        bos_token_id: int | None,
        context: int,
        date: datetime.date | None = None,
        end_token_ids: Sequence[int] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._bos_token_id = bos_token_id
        self._context = context
        self._chat = ChatEncoder(tokenizer, date or datetime.date.today(), end_token_ids)

    @property
    def chat(self) -> ChatEncoder:
        if self._tokenizer is None:
            raise InputError(_NO_TOKENIZER)
        return self._chat

    @property
    def has_chat_template(self) -> bool:
        return self._tokenizer is not None and bool(self._tokenizer.chat_template)

    def begin_call(self) -> None:
        """Each call hears each warning once."""
        self._chat.said.clear()

    def encode(self, prompt: object) -> list[int]:
        """At least one id, or an InputError. Their range is for the gate to check."""
        prompt = _unwrapped(prompt)
        if isinstance(prompt, Conversation):
            token_ids = self.chat.encode(prompt, self._check_text)
        elif isinstance(prompt, str):
            self._check_text(prompt)
            token_ids = self._tokenizer.encode(prompt, add_special_tokens=False, verbose=False)
            if token_ids[: len(self._lead)] != self._lead:  # a chat template may have written it
                token_ids = self._lead + token_ids
        else:
            token_ids = _listed_ids(prompt)
        if token_ids:
            return token_ids
        if self._bos_token_id is None:
            raise InputError("the prompt is empty, and the model has no BOS token to start from")
        return [self._bos_token_id]

    def _check_text(self, text: str) -> None:
        if self._tokenizer is None:
            raise InputError(_NO_TOKENIZER)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the prompt is not valid Unicode: it has the lone surrogate {text[error.start]!a}"
            ) from None
        if len(text) > _PIECE and self._clearly_overflows(text):
            raise InputError(
                f"the prompt is too long: {len(text):,} characters cannot fit "
                f"the context of {self._context:,} tokens"
            )

    def _clearly_overflows(self, text: str) -> bool:
        """In pieces: tokenizing megabytes at once, only to refuse them, takes gigabytes."""
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        counts = (len(self._tokenizer.encode(each, verbose=False)) - _SEAM for each in pieces)
        return any(total > self._context for total in accumulate(counts))

    @functools.cached_property
    def _lead(self) -> list[int]:
        """What the tokenizer puts before a text, such as BOS. What it puts after would end it."""
        encoded = self._tokenizer("a", return_special_tokens_mask=True)
        return list(encoded["input_ids"][: [*encoded["special_tokens_mask"], 0].index(0)])


def _unwrapped(prompt: object) -> object:
    """What vLLM's form of a prompt holds. Its token ids win over its text."""
    if not (isinstance(prompt, Mapping) and prompt.keys() & _FIELDS):
        return prompt
    for name, value in prompt.items():
        if name not in _FIELDS and value is not None:
            raise InputError(f"a prompt must be text or a list of token ids, with no {name!s:.80}")
    token_ids = prompt.get("prompt_token_ids")
    return prompt.get("prompt") if token_ids is None else token_ids


def _listed_ids(prompt: Any) -> list[int]:
    listed = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if is_message(listed[0] if isinstance(listed, list) and listed else listed):
        raise InputError("a prompt must be text or a list of token ids; messages go to chat")
    if not isinstance(listed, Sequence) or isinstance(listed, bytes | bytearray):
        raise InputError(
            f"a prompt must be text or a list of token ids, not {reprlib.repr(prompt)}"
        )
    for token in listed:
        if not isinstance(token, numbers.Integral) or isinstance(token, bool):
            raise InputError(f"a token id must be a whole number, not {reprlib.repr(token)}")
    return [int(token) for token in listed]
