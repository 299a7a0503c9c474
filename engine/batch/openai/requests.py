"""Turns a line of an OpenAI batch file into a row. What cannot be honoured fails the row."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from engine.batch.openai import responses_api
from engine.batch.row import InputRow
from engine.batch.strict_json import plain
from engine.errors import InputError
from engine.options.chat import ROW_CHAT_OPTIONS
from engine.options.command import CommandOptions
from engine.options.declare import unknown_option
from engine.options.kinds import Kind, boolean, integer, text
from engine.options.sampling import CONSTRAINTS, SamplingParams
from engine.text.messages import Conversation

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
DEFAULT_ENDPOINT = CHAT

_ENVELOPE = ("custom_id", "method", "url", "body")
_SETTINGS = SamplingParams.declared()
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGE_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id"}
_MESSAGE_FIELDS |= {"reasoning", "reasoning_content"}

# These have no bearing on the answer.
_HARMLESS = {"model", "user", "safety_identifier", "metadata", "store", "service_tier"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction"}
_HARMLESS |= {"parallel_tool_calls", "stream_options"}
# What cannot be honoured, to the values that ask for nothing.
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    "stream": (False,),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "suffix": ("",),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
}
# What only another endpoint reads, likewise.
_MISPLACED: Mapping[str, Mapping[str, tuple[object, ...]]] = {
    CHAT: {"prompt": (), "echo": (False,)},
    COMPLETIONS: {
        **dict.fromkeys(("messages", *ROW_CHAT_OPTIONS), ()),
        "reasoning_effort": ("none",),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "top_logprobs": (0,),
    },
    RESPONSES: responses_api.UNSUPPORTED,
}


def is_request(fields: Mapping[str, Any]) -> bool:
    """A table of tickets may have a custom_id and a body too, but that body is text."""
    has_body = isinstance(fields.get("body"), dict)
    return "custom_id" in fields and (has_body or str(fields.get("url")).startswith("/v1/"))


def fill(row: InputRow, fields: Mapping[str, Any], command: CommandOptions) -> None:
    """Each field is taken out of the body as it is read, so what is left at the end is unknown."""
    body = _open_envelope(row, fields)
    _drop_unused(body, str(row.endpoint))
    if row.endpoint == RESPONSES:
        body = _set_fields(responses_api.as_chat(body))
        _drop_unused(body, CHAT)
    settings = _take_seed(body) | _take_max_tokens(body) | _take_format(body)
    if row.endpoint != COMPLETIONS:
        messages = _messages(body.pop("messages", None))
        options = command.chat_options.overridden(_take_effort(body))
        options = options.overridden(_take_chat_options(body))
        row.prompt = Conversation(messages, command.system, options)
        settings |= _take_chat_logprobs(body, row.params.logprobs)
    else:
        row.prompt = _one_prompt(body.pop("prompt", None))
        row.echo = _take(body, "echo", boolean()) or False
        if body.get("logprobs") is False:
            body["logprobs"] = None
    best_of = _take(body, "best_of", integer(1))
    for name in body:
        if name not in _SETTINGS:
            raise InputError(
                unknown_option(name[:80], [*_SETTINGS, *ROW_CHAT_OPTIONS, "response_format"])
            )

    params = row.params.overridden(settings | body)
    if best_of and best_of > params.n:
        raise InputError("best_of above n is not supported")
    if params.prompt_logprobs is not None:
        raise InputError(
            f"prompt_logprobs is not supported; use echo and logprobs on {COMPLETIONS}"
        )
    row.params = params.changed({"prompt_logprobs": params.logprobs}) if row.echo else params


def _open_envelope(row: InputRow, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Sets what a failed row's record needs too, and returns the body's fields that are set."""
    custom_id, method, url, body = map(fields.get, _ENVELOPE)
    if url is None:
        given = _set_fields(body) if isinstance(body, dict) else {}
        url = COMPLETIONS if "prompt" in given else RESPONSES if "input" in given else CHAT
    # Azure's files leave the version out.
    endpoint = next((each for each in _MISPLACED if url in (each, each.removeprefix("/v1"))), None)
    row.endpoint = endpoint or DEFAULT_ENDPOINT
    row.extra = plain({name: fields[name] for name in fields if name not in _ENVELOPE})
    if not isinstance(custom_id, str | int) or isinstance(custom_id, bool):
        raise _wrong("custom_id", "text or a whole number", custom_id)
    row.id = custom_id
    if endpoint is None:
        raise _wrong("url", f"{CHAT}, {COMPLETIONS} or {RESPONSES}", url)
    if method is not None and str(method).upper() != "POST":
        raise _wrong("method", "POST", method)
    if not isinstance(body, dict):
        raise _wrong("body", "an object", body)
    return _set_fields(body)


def _drop_unused(body: dict[str, Any], endpoint: str) -> None:
    for name in _HARMLESS:
        body.pop(name, None)
    for name, idle in {**_UNSUPPORTED, **_MISPLACED[endpoint]}.items():
        if name in body and body.pop(name) not in idle:
            where = f" on {endpoint}" if name in _MISPLACED[endpoint] else ""
            unless = f", except as {' or '.join(map(json.dumps, idle))}" if idle else ""
            raise InputError(f"{name} is not supported{where}{unless}")


def _take_seed(body: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's seeds are signed, and ours are the same 64 bits."""
    seed = _take(body, "seed", integer(-(2**63), 2**64 - 1))
    return {} if seed is None else {"seed": seed % 2**64}


def _take_max_tokens(body: dict[str, Any]) -> dict[str, Any]:
    """The newer name wins."""
    count = _take(body, "max_completion_tokens", _SETTINGS["max_tokens"].kind)
    if count is None:
        return {}
    body.pop("max_tokens", None)
    return {"max_tokens": count}


def _take_format(body: dict[str, Any]) -> dict[str, Any]:
    schema: object
    match body.pop("response_format", None):
        case None:
            return {}
        case {"type": "text"}:
            return dict.fromkeys(CONSTRAINTS)
        case {"type": "json_object"}:
            schema = None
        case {"type": "json_schema", "json_schema": dict(wrapper)}:
            for name in _set_fields(wrapper):  # a schema that lacks its wrapper would go unseen
                if name not in ("name", "description", "schema", "strict"):
                    raise InputError(
                        f"response_format.json_schema has the unknown field {name[:80]}; "
                        "the schema itself goes under response_format.json_schema.schema"
                    )
            schema = wrapper.get("schema")
        case other:
            expected = (
                "an object whose type is text, json_object, or json_schema with a json_schema"
            )
            raise _wrong("response_format", expected, other)
    for name in CONSTRAINTS:
        if name in body:
            raise InputError(f"response_format and {name} are set; a request takes one of them")
    return {"json_schema": {"type": "object"} if schema is None else schema}


def _take_effort(body: dict[str, Any]) -> dict[str, Any]:
    """As the variable that templates read."""
    if (effort := _take(body, "reasoning_effort", text())) is None:
        return {}
    variables = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
    return {"chat_template_kwargs": variables}


def _take_chat_options(body: dict[str, Any]) -> dict[str, Any]:
    """Nothing makes a model call a tool. To keep it from one, it is shown none."""
    options = {name: body.pop(name) for name in ROW_CHAT_OPTIONS if name in body}
    if (choice := body.pop("tool_choice", "auto")) not in ("none", "auto"):
        raise InputError('tool_choice is not supported, except as "none" or "auto"')
    return options | {"tools": []} if choice == "none" else options


def _take_chat_logprobs(body: dict[str, Any], default: int | None) -> dict[str, Any]:
    wanted = _take(body, "logprobs", boolean())
    count = _take(body, "top_logprobs", _SETTINGS["logprobs"].kind)
    if wanted or (wanted is None and default is not None):
        return {"logprobs": (default or 0) if count is None else count}
    if count:
        raise InputError("top_logprobs needs logprobs to be true")
    return {"logprobs": None}


def _messages(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, list):
        raise _wrong("messages", "a list", messages)
    return [_message(each, f"message {number}") for number, each in enumerate(messages, 1)]


def _message(given: object, place: str) -> dict[str, Any]:
    """A chat template would drop what it does not know, such as audio, without a word."""
    if not isinstance(given, dict):
        raise _wrong(place, "an object", given)
    message = {name: value for name, value in _set_fields(given).items() if value != []}
    role, content = message.get("role"), message.get("content")
    if role not in _ROLES:
        raise _wrong(f"the role of {place}", "one of " + ", ".join(_ROLES), role)
    for name in message:
        if name not in _MESSAGE_FIELDS:
            raise InputError(f"{name[:80]} in {place} is not supported")
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and part.get("type") != "text":
            raise _wrong(f"the type of each part of {place}", "text", part.get("type"))
    if "reasoning" in message:  # as our own responses have it, and by the name that templates read
        message.setdefault("reasoning_content", message["reasoning"])
    return message | {"role": "system"} if role == "developer" else message


def _one_prompt(prompt: object) -> object:
    if isinstance(prompt, list) and prompt and all(isinstance(each, str | list) for each in prompt):
        if len(prompt) > 1:
            raise InputError("a list of prompts is not supported; give each prompt its own line")
        return prompt[0]
    if not isinstance(prompt, str | list):
        raise _wrong("prompt", "text or a list of token ids", prompt)
    return prompt


def _set_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _take(body: dict[str, Any], name: str, kind: Kind) -> Any:
    """Removes a field and checks it. None if it is not set."""
    return None if (value := body.pop(name, None)) is None else kind.check(value, name)


def _wrong(name: str, expected: str, value: object) -> InputError:
    if value is None:
        return InputError(f"{name} is missing")
    return InputError(f"{name} must be {expected}, not {reprlib.repr(value)}")
