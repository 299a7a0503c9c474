from dataclasses import dataclass

from engine.options.chat import ChatOptions
from engine.options.command import CommandOptions
from engine.options.declare import Options, borrowed, option
from engine.options.input import InputOptions
from engine.options.kinds import boolean, integer, number, text


@dataclass(frozen=True, kw_only=True)
class PerplexityOptions(Options):
    """Which tokens of a text are scored, and after how much of it."""

    input: str | None = borrowed(CommandOptions, "input", "one text; - is standard input")
    encoding: str | None = borrowed(InputOptions, "encoding")
    limit: int | None = option(None, integer(2), "keep only this many tokens from the start")
    stride: int | None = option(
        None, integer(1), "tokens from one window's start to the next; if unset, half the context"
    )
    json: bool = option(False, boolean(), "print the result as one JSON object")


@dataclass(frozen=True, kw_only=True)
class CompareOptions(ChatOptions):
    """What two set-ups are run on, how they are reported, and how far they may differ."""

    input: str | None = borrowed(CommandOptions, "input", "a file of rows to run")
    chat: bool | None = borrowed(CommandOptions, "chat")
    system: str | None = borrowed(CommandOptions, "system")
    by: str | None = option(None, text("NAME"), "also report each value of this column apart")
    answer_column: str | None = option(
        None, text("NAME"), "report each set-up's accuracy against this column of right answers"
    )
    json: bool = borrowed(PerplexityOptions, "json")
    chart: str | None = option(None, text("FILE"), "draw the report into this .svg, .png or .pdf")
    min_identical: float | None = option(
        None, number(0, 1), "fail if a smaller share of the texts is identical"
    )
    max_perplexity_change: float | None = option(
        None, number(0), "fail if a perplexity moves by more than this share, either way"
    )
    min_speedup: float | None = option(
        None, number(0), "fail if B is less than this many times as fast as A"
    )
