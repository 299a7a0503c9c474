"""Runs a chat template, and learns from it which tokens mark turns."""

import datetime
import inspect
import json
import re
from contextlib import suppress
from typing import Any

from engine.errors import InputError, one_line
from engine.messages import Message, with_parsed_arguments
from engine.options.chat import ChatOptions

_USER, _REPLY = ({"role": role, "content": "x"} for role in ("user", "assistant"))
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "x", "arguments": "{}"}}
_CALLING = {"role": "assistant", "content": None, "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "x", "name": "x", "tool_call_id": _CALL["id"]}
# Templates write these too, but they belong to a turn's text: blanks, words, a thought's tags.
_NO_MARKER = re.compile(r"\s*\w*\s*|</?think>")

# Transformers' strftime_now reads the clock, and a template can be given no function but a macro.
_DATE_CODE = re.compile(r"%[-_0^]?[A-Za-z]")
_DATE_MACRO = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in tokenrace_date.items() %}"
    "{% set date.text = date.text.replace(code, value) %}"
    "{% endfor %}{{ date.text }}{% endmacro %}\n"
)


class ChatTemplate:
    """The one that these options choose, with its variables."""

    def __init__(self, tokenizer: Any, options: ChatOptions, date: datetime.date) -> None:
        self._tokenizer = tokenizer
        self.tools: list[Any] | None = json.loads(str(options.tools or "[]")) or None
        self.text = _choose(tokenizer, options.chat_template, self.tools)
        self.variables = options.variables
        taken = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        for name in sorted(self.variables.keys() & taken - {"documents"}):
            raise InputError(f"chat_template_kwargs cannot set {name}, which is no variable")
        self._source, self._dates = self.text, {}
        if self.reads("strftime_now"):
            codes = _DATE_CODE.findall(self.text + json.dumps(self.variables))
            self._source = _DATE_MACRO + self.text
            self._dates = {code: date.strftime(code) for code in codes}

    def reads(self, name: str) -> bool:
        return re.search(rf"\b{re.escape(name)}\b", self.text) is not None

    def render(self, messages: list[Message], **how: Any) -> str:
        """Templates differ on whether a call's arguments are text, so the second form is tried
        where the first fails."""
        parsed = [*map(with_parsed_arguments, messages)]
        try:
            return self._render_calls(parsed, how)
        except InputError:
            if parsed == messages:
                raise
            return self._render_calls(messages, how)

    def turn_markers(self, added_tokens: list[str]) -> set[str]:
        """Those that it writes around a message of any role, but not those within a tool call."""

        def written(*messages: Message) -> set[str]:
            with suppress(InputError):  # not every template takes every role
                text = self.render([*messages], add_generation_prompt=True, tools=None)
                return {token for token in added_tokens if token in text}
            return set()

        found = written(_USER) | written(_USER, _REPLY, _USER)
        found |= written({"role": "system", "content": "x"}, _USER)
        found |= written(_USER, _CALLING, _RESULT) - written(_USER, _CALLING)
        return {token for token in found if not _NO_MARKER.fullmatch(token)}

    def _render_calls(self, messages: list[Message], how: dict[str, Any]) -> str:
        """Some templates look for a turn's calls only if it has no content. Others then fail, or
        print "None"."""
        filled = [each | {"content": each["content"] or ""} for each in messages]
        if filled == messages:
            return self._apply(messages, how)
        try:
            text = self._apply(messages, how)
        except InputError:
            return self._apply(filled, how)
        with suppress(InputError):
            other = self._apply(filled, how)
            if len(other) < len(text) and other.replace("None", "") == text.replace("None", ""):
                return other
        return text

    def _apply(self, messages: list[Message], how: dict[str, Any]) -> str:
        given = {"tokenrace_date": self._dates, "tools": self.tools} | self.variables | how
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, chat_template=self._source, tokenize=False, **given
                )
            )
        except Exception as error:  # a template raises whatever it likes
            raise InputError(f"the chat template refused the messages: {one_line(error)}") from None


def _choose(tokenizer: Any, given: str | None, tools: list[Any] | None) -> str:
    if given is None and not tokenizer.chat_template:
        raise InputError(
            "the model has no chat template, so it takes only plain prompts; "
            "chat_template gives it one"
        )
    try:
        text = str(tokenizer.get_chat_template(given, tools))
    except ValueError as error:
        raise InputError(one_line(error)) from None
    if "{" not in text:
        raise InputError(
            f"chat_template must be Jinja text, or name one of the model's, not {text!r:.80}"
        )
    return text
