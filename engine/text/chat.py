"""Turns a conversation into token ids."""

import datetime
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from engine.errors import InputError, warn
from engine.options.chat import ChatOptions
from engine.text.chat_template import ChatTemplate, choose_template
from engine.text.messages import Conversation, Message, checked_messages, map_texts
from engine.text.reasoning_parser import ReasoningFormat, find_format
from engine.text.token_guard import TokenGuard
from engine.text.turn_end import TurnEnd, closing_tokens, find_turn_end


class ReplyFormat(NamedTuple):
    """What a template shows of how the model replies."""

    lead: str
    reasoning: ReasoningFormat | None
    closing_ids: list[int]
    turn_end: TurnEnd | None


class _Prepared(NamedTuple):
    template: ChatTemplate
    guarded: frozenset[str]
    reply: ReplyFormat


class ChatEncoder:
    def __init__(self, tokenizer: Any, date: datetime.date, end_token_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.said: set[str] = set()  # warnings that are not given again
        self._guards = functools.lru_cache(4)(functools.partial(TokenGuard, tokenizer))
        self._probed = functools.lru_cache(4)(
            functools.partial(_probe, tokenizer, date, end_token_ids)
        )

    def template(self, options: ChatOptions) -> ChatTemplate:
        return self._prepare(options).template

    def reply_format(self, options: ChatOptions) -> ReplyFormat:
        return self._prepare(options).reply

    def encode(self, conversation: Conversation, check: Callable[[str], None]) -> list[int]:
        """Up to where the reply starts. `check` sees the text before it is tokenized."""
        options = conversation.options
        template, guarded, _ = self._prepare(options)
        try:
            messages = checked_messages(conversation)
        except RecursionError:
            raise InputError("the messages are nested too deeply") from None
        for message in messages:
            if message["role"] == "developer" and not template.reads("developer"):
                message["role"] = "system"  # OpenAI's newer name for it
        self._say(_warnings(template, messages, options))
        continues, opens = bool(options.continue_final_message), options.add_generation_prompt

        def render(change: Callable[[str], str]) -> str:
            return template.render(
                map_texts(change, messages),
                tools=map_texts(change, options.offered_tools),
                documents=map_texts(change, template.variables.get("documents")),
                continue_final_message=continues,
                add_generation_prompt=not continues if opens is None else opens,
            )

        return self._guards(guarded, template.text).encode(render, check)

    def _prepare(self, options: ChatOptions) -> _Prepared:
        text = choose_template(self._tokenizer, options.chat_template, options.offered_tools)
        variables = str(options.chat_template_kwargs or "{}")
        return self._probed(text, variables, options.special_tokens_in_messages)

    def _say(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self.said:
                self.said.add(message)
                warn(message)


def _probe(
    tokenizer: Any,
    date: datetime.date,
    end_token_ids: Sequence[int],
    text: str,
    variables: str,
    allows_special_tokens: bool,
) -> _Prepared:
    """It renders many chats. The variables come as JSON, so that a cache can keep the result."""
    template = ChatTemplate(tokenizer, text, json.loads(variables), date)
    added = tokenizer.added_tokens_decoder
    guarded = template.turn_markers([token.content for token in added.values()])
    guarded |= {added[end].content for end in end_token_ids if end in added}
    if not allows_special_tokens:
        guarded |= {token.content for token in added.values() if token.special}
    markers = {number for number, token in added.items() if token.content in guarded}
    after_reply = template.between_turns()
    reply = ReplyFormat(
        template.reply_lead(),
        find_format(text, {token.content for token in added.values()}),
        closing_tokens(tokenizer, after_reply, markers, end_token_ids),
        find_turn_end(tokenizer, after_reply, markers, end_token_ids),
    )
    return _Prepared(template, frozenset(guarded), reply)


def _warnings(template: ChatTemplate, messages: list[Message], options: ChatOptions) -> list[str]:
    given = [*template.variables, *["tools"] * bool(options.offered_tools)]
    given += ["tool_calls"] * any("tool_calls" in each for each in messages)
    warnings = [
        f"the chat template does not read {name:.80}, so the model does not see it"
        for name in given
        if not template.reads(name)
    ]
    warnings += [
        f"the chat template drops messages of the role {role!r:.80}, so the model does not see them"
        for role in dict.fromkeys(each["role"] for each in messages)
        if not template.shows(role)
    ]
    is_unsaid = options.continue_final_message is None and options.add_generation_prompt is None
    if is_unsaid and messages[-1]["role"] == "assistant":
        warnings.append(
            "a chat ends with the assistant, whose message is closed before another begins; "
            "set continue_final_message to continue it"
        )
    return warnings
