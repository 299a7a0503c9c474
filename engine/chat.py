"""Turns a conversation into token ids."""

import datetime
import functools
from collections.abc import Callable, Iterable
from typing import Any

from engine.chat_template import ChatTemplate
from engine.errors import InputError, warn
from engine.messages import Conversation, Message, checked_messages, map_texts
from engine.options.chat import ChatOptions
from engine.token_guard import TokenGuard


class ChatEncoder:
    def __init__(self, tokenizer: Any, date: datetime.date) -> None:
        self._tokenizer, self._date = tokenizer, date
        self.said: set[str] = set()  # warnings that are not given again
        self._guards = functools.lru_cache(4)(functools.partial(TokenGuard, tokenizer))
        self._prepared: dict[ChatOptions, tuple[ChatTemplate, TokenGuard]] = {}

    def template(self, options: ChatOptions) -> ChatTemplate:
        return self._prepare(options)[0]

    def encode(self, conversation: Conversation, check: Callable[[str], None]) -> list[int]:
        """Up to where the reply starts. `check` sees the text before it is tokenized."""
        options = conversation.options
        template, guard = self._prepare(options)
        try:
            messages = checked_messages(conversation)
        except RecursionError:
            raise InputError("the messages are nested too deeply") from None
        self._say(_doubts(template, messages, options))
        continues, opens = bool(options.continue_final_message), options.add_generation_prompt

        def render(change: Callable[[str], str]) -> str:
            return template.render(
                map_texts(change, messages),
                tools=map_texts(change, template.tools),
                documents=map_texts(change, template.variables.get("documents")),
                continue_final_message=continues,
                add_generation_prompt=not continues if opens is None else opens,
            )

        return guard.encode(render, check)

    def _prepare(self, options: ChatOptions) -> tuple[ChatTemplate, TokenGuard]:
        if options not in self._prepared:
            template = ChatTemplate(self._tokenizer, options, self._date)
            added = self._tokenizer.added_tokens_decoder.values()
            guarded = template.turn_markers([token.content for token in added])
            if not options.special_tokens_in_messages:
                guarded |= {token.content for token in added if token.special}
            self._prepared = {options: (template, self._guards(frozenset(guarded)))}
        return self._prepared[options]

    def _say(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self.said:
                self.said.add(message)
                warn(message)


def _doubts(template: ChatTemplate, messages: list[Message], options: ChatOptions) -> list[str]:
    given = [*template.variables, *["tools"] * bool(template.tools)]
    given += ["tool_calls"] * any("tool_calls" in each for each in messages)
    doubts = [
        f"the chat template does not read {name:.80}, so the model does not see it"
        for name in given
        if not template.reads(name)
    ]
    is_unsaid = options.continue_final_message is None and options.add_generation_prompt is None
    if is_unsaid and messages[-1]["role"] == "assistant":
        doubts.append(
            "a chat ends with the assistant, whose message is closed before another begins; "
            "set continue_final_message to continue it"
        )
    return doubts
