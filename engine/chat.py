"""Renders a conversation with the model's chat template."""

import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from engine.detokenizer import Vocabulary
from engine.errors import InputError, one_line


@dataclass(frozen=True)
class Conversation:
    messages: object  # as the user gave them
    system: str | None = None  # goes first, unless the messages have their own


def encode_chat(
    conversation: Conversation, tokenizer: Any, check_text: Callable[[str], None]
) -> list[int]:
    """The ids up to where the assistant's reply starts.

    Only the template writes special tokens, BOS among them. One that a message spells out stays
    text, so that a message cannot end its own turn.
    """
    specials = sorted(Vocabulary(tokenizer).special_ids, key=len, reverse=True)
    special = re.compile("(" + ("|".join(map(re.escape, specials)) or "(?!)") + ")")
    mark = secrets.token_hex(16)
    messages = _checked_messages(conversation)
    for message in messages:
        message["content"] = special.sub(
            lambda found: f"{mark}{specials.index(found[0])}.", message["content"]
        )
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except Exception as error:  # a template raises whatever it likes
        raise InputError(f"the chat template refused the messages: {one_line(error)}") from None

    def restore(part: str) -> str:
        return re.sub(rf"{mark}(\d+)\.", lambda found: specials[int(found[1])], part)

    check_text(restore(text))
    token_ids: list[int] = []
    for part in special.split(text) if mark in text else [text]:
        token_ids += tokenizer.encode(
            restore(part),
            add_special_tokens=False,
            split_special_tokens=mark in part,
            verbose=False,
        )
    return token_ids


def _checked_messages(conversation: Conversation) -> list[dict[str, Any]]:
    """Copies, each with plain text as its content."""
    if not isinstance(conversation.messages, list | tuple) or not conversation.messages:
        raise InputError("messages must be a list of at least one message")
    messages = []
    for number, message in enumerate(conversation.messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f"message {number} must have a role and a content")
        messages.append({**message, "content": _plain_text(message.get("content"), number)})
    if conversation.system is not None and all(each["role"] != "system" for each in messages):
        messages.insert(0, {"role": "system", "content": conversation.system})
    return messages


def _plain_text(content: object, number: int) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    raise InputError(f"the content of message {number} must be text, or a list of text parts")


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )
