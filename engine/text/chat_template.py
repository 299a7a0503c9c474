"""Runs a chat template, and learns from it which tokens mark turns."""

import datetime
import inspect
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jinja2

from engine.errors import InputError, one_line
from engine.text.messages import Message, called_names, with_parsed_arguments

_USER: Message = {"role": "user", "content": "x"}
_REPLY: Message = {"role": "assistant", "content": "x"}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "x", "arguments": "{}"}}
_CALLING: Message = {"role": "assistant", "content": None, "tool_calls": [_CALL]}
_RESULT: Message = {"role": "tool", "content": "x", "name": "x", "tool_call_id": _CALL["id"]}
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
# Some releases of Transformers drop a message's None, which a variable keeps.
_OWN_MESSAGES = "{% set messages = tokenrace_messages %}\n"
_PROBE = "probe-text"


class ChatTemplate:
    """With its variables. Tools come with each rendering, as messages do."""

    def __init__(
        self, tokenizer: Any, text: str, variables: dict[str, Any], date: datetime.date
    ) -> None:
        self._tokenizer, self.text, self.variables = tokenizer, text, variables
        taken = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        for name in sorted(self.variables.keys() & taken - {"documents"}):
            raise InputError(f"chat_template_kwargs cannot set {name}, which is no variable")
        self._source, self._dates = self.text, {}
        if self.reads("strftime_now"):
            codes = _DATE_CODE.findall(self.text + json.dumps(self.variables))
            self._source = _DATE_MACRO + self.text
            self._dates = {code: date.strftime(code) for code in codes}
        self._shown = {"user": True, "assistant": True}
        try:
            self._apply([_USER], {})
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"the chat template is not valid Jinja: {error.message}") from None
        except Exception:  # it need not take this chat
            pass

    def reads(self, name: str) -> bool:
        return re.search(rf"\b{re.escape(name)}\b", self.text) is not None

    def shows(self, role: str) -> bool:
        """False if it takes a message of this role, and writes nothing of it."""
        if role not in self._shown:
            own = _RESULT | {"role": role, "content": _PROBE}
            texts = [self._try(each) for each in ([own, _USER], [_USER, _CALLING, own])]
            self._shown[role] = not any(texts) or any(_PROBE in text for text in texts)
        return self._shown[role]

    def render(self, messages: list[Message], **how: Any) -> str:
        """Templates differ on the form of a turn of tool calls. Given another, one fails, drops the
        calls or prints "None", so the form that shows the most calls and the fewest Nones wins."""
        texts, errors = [], dict[str, None]()
        for form, keeps_none in _forms(messages, bool(how.get("continue_final_message"))):
            try:
                texts.append(self._apply(form, how, keeps_none))
            except Exception as error:  # a template raises whatever it likes
                errors[one_line(error)] = None
        if not texts:
            raise InputError(f"the chat template refused the messages: {'; or: '.join(errors)}")
        names = called_names(messages)
        return max(texts, key=lambda text: (sum(map(text.count, names)), -text.count("None")))

    def between_turns(self) -> tuple[str, str]:
        """What it writes after the assistant's last message, and before the user's next one."""
        reply = {"role": "assistant", "content": _PROBE}
        last = self._try([_USER, reply])
        before_next = self._try([_USER, reply, {"role": "user", "content": _PROBE}])
        return last.partition(_PROBE)[2], before_next.partition(_PROBE)[2].partition(_PROBE)[0]

    def reply_lead(self) -> str:
        """The space that it puts between its generation prompt and a reply, as Llama 2's does."""
        prompt = self._try([_USER], add_generation_prompt=True)
        whole = self._try([_USER, {"role": "assistant", "content": _PROBE}])
        return " " * whole.startswith(f"{prompt} {_PROBE}")

    def turn_markers(self, added_tokens: list[str]) -> set[str]:
        """Those that it writes around a message of any role, but not those within a tool call."""

        def written(*messages: Message) -> set[str]:
            text = self._try([*messages], add_generation_prompt=True)
            return {token for token in added_tokens if token in text}

        found = written(_USER) | written(_USER, _REPLY, _USER)
        found |= written({"role": "system", "content": "x"}, _USER)
        found |= written(_USER, _CALLING, _RESULT) - written(_USER, _CALLING)
        return {token for token in found if not _NO_MARKER.fullmatch(token)}

    def _try(self, messages: list[Message], **how: Any) -> str:
        """Nothing if it refuses them: not every template takes every role."""
        with suppress(InputError):
            return self.render(messages, **how)
        return ""

    def _apply(self, messages: list[Message], how: dict[str, Any], keeps_none: bool = False) -> str:
        given = {"tokenrace_date": self._dates} | self.variables | how
        if keeps_none:
            given["tokenrace_messages"] = messages
        source = _OWN_MESSAGES * keeps_none + self._source
        apply = self._tokenizer.apply_chat_template
        return str(apply(messages, chat_template=source, tokenize=False, **given))


def _forms(messages: list[Message], continues: bool) -> Iterator[tuple[list[Message], bool]]:
    """With a call's arguments parsed or as given, and with no content, an empty one, or None."""
    parsed = [*map(with_parsed_arguments, messages)]
    for form in [parsed] if parsed == messages else [parsed, messages]:
        yield form, False
        if any(each["content"] is None for each in form):
            yield [x | {"content": ""} if x["content"] is None else x for x in form], False
            if not continues:  # Transformers marks the end in its own copy
                yield form, True


def choose_template(tokenizer: Any, given: str | None, tools: list[Any] | None) -> str:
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
