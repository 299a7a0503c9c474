import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from engine.errors import InputError
from engine.options.declare import Options, option
from engine.options.json_kinds import MAX_CHARACTERS, json_object, tool_list
from engine.options.kinds import boolean, text

# What a row or an OpenAI body may set for itself. Whom to trust is not a row's choice.
ROW_CHAT_OPTIONS = (
    "chat_template",
    "chat_template_kwargs",
    "tools",
    "continue_final_message",
    "add_generation_prompt",
)


def _is_path(template: str) -> bool:
    """A plain word may be the name of one of the model's templates."""
    return "{" not in template and (os.path.exists(template) or not template.isidentifier())


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Options):
    """How messages become a prompt."""

    chat_template: str | None = option(
        None,
        replace(text("{FILE,JINJA}", longest=MAX_CHARACTERS), names_file=_is_path),
        "a chat template in place of the model's, or the name of one of the model's several",
    )
    chat_template_kwargs: Mapping[str, Any] | str | None = option(
        None, json_object(), 'variables for the chat template, such as {"enable_thinking": false}'
    )
    tools: Sequence[Any] | str | None = option(
        None, tool_list(), "the functions that the chat template offers the model"
    )
    continue_final_message: bool | None = option(
        None, boolean(), "write the rest of the last message, and not a new one"
    )
    add_generation_prompt: bool | None = option(
        None, boolean(), "open the assistant's turn; if unset, unless a message is continued"
    )
    special_tokens_in_messages: bool = option(
        False, boolean(), "a message may write special tokens, but for those that mark turns"
    )

    def _check_together(self) -> None:
        if self.continue_final_message and self.add_generation_prompt:
            raise InputError("continue_final_message and add_generation_prompt are both true")

    @property
    def variables(self) -> dict[str, Any]:
        return dict(json.loads(str(self.chat_template_kwargs or "{}")))

    @property
    def offered_tools(self) -> list[Any] | None:
        return json.loads(str(self.tools or "[]")) or None

    def overridden(self, changes: Mapping[str, Any]) -> Self:
        """With a call's or a row's settings over these. The template's variables merge."""
        changes = {name: value for name, value in changes.items() if value is not None}
        if changes.keys() & (endings := {"continue_final_message", "add_generation_prompt"}):
            changes = dict.fromkeys(endings) | changes
        other = self.changed(changes)
        if self.variables and "chat_template_kwargs" in changes:
            return other.changed({"chat_template_kwargs": self.variables | other.variables})
        return other
