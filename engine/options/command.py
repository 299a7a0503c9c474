from dataclasses import dataclass
from functools import cached_property

from engine.options.chat import ChatOptions
from engine.options.declare import option
from engine.options.kinds import boolean, text


@dataclass(frozen=True, kw_only=True)
class CommandOptions(ChatOptions):
    """What the command reads and writes."""

    prompt: str | None = option(
        None,
        text(may_be_empty=True),
        "continue this text, streaming to standard output; - is standard input, as is a pipe",
    )
    input: str | None = option(None, text("FILE"), "a file of rows to run; - is standard input")
    output: str = option("-", text("FILE"), "where the results of --input go; - is standard output")
    chat: bool | None = option(
        None,
        boolean(),
        "wrap a plain prompt in the chat template; "
        "if unset, only with --system, --tools or a --chat-template option",
    )
    system: str | None = option(
        None, text(may_be_empty=True), "the system message of chats that have none"
    )

    @property
    def wants_chat(self) -> bool:
        implying = self.system, self.tools, self.chat_template, self.chat_template_kwargs
        return any(each is not None for each in implying) if self.chat is None else self.chat

    @cached_property
    def chat_options(self) -> ChatOptions:
        return ChatOptions.pick(vars(self))
