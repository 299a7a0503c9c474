"""A chat's messages, from the forms in which datasets, dataframes and SDKs hold them."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from engine.errors import InputError
from engine.options.chat import ChatOptions

Message = dict[str, Any]

_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "observation": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Conversation:
    messages: object  # as the user gave them
    system: str | None = None  # goes first, unless the messages have their own
    options: ChatOptions = field(default_factory=ChatOptions)


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "model_dump")


def checked_messages(conversation: Conversation) -> list[Message]:
    """Copies of plain types. Content is None only beside `tool_calls`."""
    given = _plain(conversation.messages)
    if not isinstance(given, list) or not given:
        raise InputError("messages must be a list of at least one message")
    messages = [_message(each, number) for number, each in enumerate(given, 1)]
    if conversation.system is not None and all(each["role"] != "system" for each in messages):
        messages.insert(0, {"role": "system", "content": conversation.system})
    return messages


def with_parsed_arguments(message: Message) -> Message:
    """OpenAI holds a call's arguments as JSON text, which most templates would quote again."""

    def parsed(call: Any) -> Any:
        with suppress(LookupError, TypeError, ValueError):
            function = call["function"]
            arguments = json.loads(function["arguments"] or "{}")
            return call | {"function": function | {"arguments": arguments}}
        return call

    calls = message.get("tool_calls")
    return message | {"tool_calls": [*map(parsed, calls)]} if isinstance(calls, list) else message


def called_names(messages: list[Message]) -> set[str]:
    names = set()
    for message in messages:
        with suppress(LookupError, TypeError, AttributeError):
            names |= {str(x.get("function", x)["name"]) for x in message.get("tool_calls", ())}
    return names


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """A copy with each text in it changed, keys too."""
    if isinstance(value, dict):
        return {map_texts(change, key): map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [*map(_plain, value)] if isinstance(value, list | tuple) else value


def _message(given: object, number: int) -> Message:
    # A table gives each message the keys of all, and templates test whether a key is there.
    fields = given.items() if isinstance(given, dict) else ()
    message = {key: value for key, value in fields if not _is_absent(value)}
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
        message.setdefault("content", message.pop("value", None))
    if message.get("role") == "function_call":  # ShareGPT has the call as JSON, for its text
        with suppress(TypeError, ValueError):
            call = {"type": "function", "function": dict(json.loads(message.get("content", "")))}
            message = {"role": "assistant", "tool_calls": [call]}
    if not isinstance(message.get("role"), str):
        raise InputError(f"message {number} must have a role and a content")
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    is_result = message["role"] == "tool" and isinstance(content, dict | list | int | float)
    if not (isinstance(content, str) or is_result or (content is None and "tool_calls" in message)):
        raise InputError(f"the content of message {number} must be text, or a list of text parts")
    return message | {"content": content}


def _is_absent(value: object) -> bool:
    try:
        return bool(value != value or value in (None, []))
    except TypeError:  # pandas' NA is neither equal nor unequal
        return True


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, dict)
        and part.get("type") in _TEXT_PARTS
        and isinstance(part.get("text"), str)
    )
