from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from engine.errors import InputError
from engine.options.declare import Options, UnsetFloat, UnsetInt, option
from engine.options.json_kinds import schema
from engine.options.kinds import boolean, id_map, integer, label_list, list_of, number, text
from engine.options.vllm import as_in_vllm

CONSTRAINTS = ("json_schema", "regex", "choices", "labels")  # a request has one at most
DRAW_OPTIONS = ("temperature", "top_k", "top_p", "min_p")  # tuned together, so set as a whole
MODEL_DEFAULTS = (*DRAW_OPTIONS, "repetition_penalty")  # what a generation config may give
TRANSFORMERS_TOP_K = 50  # what Transformers takes if neither the call nor the model sets one
_TOKEN_ID = integer(0)
_SHIFT = number(-1e6, 1e6)


@as_in_vllm
@dataclass(frozen=True, kw_only=True)
class SamplingParams(Options):
    """How one request draws its tokens and when it stops. A bad setting raises ValueError."""

    temperature: float = option(
        UnsetFloat(1), number(0), "divides the logits; 0 takes the likeliest token"
    )
    top_k: int = option(
        UnsetInt(0), integer(-1), "keep exactly this many tokens; 0 or -1 keeps all"
    )
    top_p: float = option(
        UnsetFloat(1),
        number(0, 1),
        "keep the fewest tokens that hold this share of what top_k kept",
    )
    min_p: float = option(
        UnsetFloat(0),
        number(0, 1),
        "drop tokens below this fraction of the likeliest one's probability",
    )
    repetition_penalty: float = option(
        UnsetFloat(1),
        number(1e-6, 1e6),
        "above 1, discourages every token of the prompt and output",
    )
    frequency_penalty: float = option(
        0.0, _SHIFT, "taken from a logit for each time that its token is in the output"
    )
    presence_penalty: float = option(
        0.0, _SHIFT, "taken from a logit once if its token is in the output"
    )
    logit_bias: Mapping[int, float] | None = option(
        None, id_map(_TOKEN_ID, _SHIFT), "added to the logits of these token ids"
    )
    allowed_token_ids: Sequence[int] | None = option(
        None, list_of(_TOKEN_ID, may_be_empty=False), "draw only these tokens"
    )
    banned_token_ids: Sequence[int] = option((), list_of(_TOKEN_ID), "never draw these tokens")
    bad_words: Sequence[str] = option(
        (), list_of(text(longest=4096), most=10_000), "never draw the tokens of one of these"
    )
    seed: int | None = option(
        None,
        integer(0, 2**64 - 1),
        "makes the text reproducible; if unset, random, or 0 for an input file",
    )
    n: int = option(1, integer(1, 65536), "samples for each prompt")
    max_tokens: int | None = option(
        UnsetInt(128),
        integer(0),
        "most tokens to generate; none is no limit but the context, "
        "as is the default for a chat or a constrained text",
        nullable=True,
    )
    min_tokens: int = option(0, integer(0), "tokens to generate before anything can stop the text")
    stop: Sequence[str] = option(
        (), list_of(text(longest=4096), most=1024), "end the text just before one of these"
    )
    stop_token_ids: Sequence[int] = option((), list_of(_TOKEN_ID), "end on one of these tokens")
    include_stop_str_in_output: bool = option(False, boolean(), "keep the stop string in the text")
    stop_loops: bool | None = option(
        None, boolean(), "end a text that repeats one pattern; if unset, where it has no max_tokens"
    )
    ignore_eos: bool = option(False, boolean(), "treat the model's end tokens as ordinary ones")
    skip_special_tokens: bool = option(True, boolean(), "leave special tokens out of the text")
    logprobs: int | None = option(
        None, integer(0), "report each chosen token's logprob, and this many of the best"
    )
    prompt_logprobs: int | None = option(None, integer(0), "the same for the prompt's tokens")
    prompt_logprobs_start: int = option(
        0, integer(-(2**31), 2**31), "the first of those to score; below 0, counted from the end"
    )
    separate_reasoning: bool = option(True, boolean(), "keep a model's thought apart from its text")
    thinking_budget: int | None = option(
        None, integer(0), "close the model's thought after this many tokens"
    )
    json_schema: Mapping[str, Any] | str | type | None = option(  # noqa: RUF009
        None, schema(), "write JSON that fits this schema"
    )
    regex: str | None = option(
        None, text("REGEX", longest=65_536), "write text that matches this as a whole"
    )
    choices: Sequence[str] | None = option(
        None,
        list_of(text(longest=4096), may_be_empty=False, most=10_000),
        "write exactly one of these, token by token",
    )
    labels: Sequence[str] | None = option(
        None,
        label_list(),
        "score each of these whole; write the likeliest, and report their shares",
    )

    def _check_together(self) -> None:
        if len(names := [name for name in CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise InputError(f"{' and '.join(names)} are set; a request takes one of them at most")
        if self.labels and self.prompt_logprobs is not None:
            raise InputError("labels and prompt_logprobs are set; a request takes one of them")
        if self.thinking_budget is not None and not self.separate_reasoning:
            raise InputError("thinking_budget needs separate_reasoning")

    def clone(self) -> Self:
        return self.changed({})

    def overridden(self, changes: Mapping[str, Any]) -> Self:
        """With a row's settings over these."""
        return self.changed(with_one_constraint(changes))

    def taken_from(self, model_defaults: Mapping[str, float]) -> dict[str, float]:
        """Those of a generation config's settings that apply."""
        if any(map(self.is_set, DRAW_OPTIONS)):
            return {}
        return {name: value for name, value in model_defaults.items() if not self.is_set(name)}

    def token_limit(self, is_chat: bool) -> int | None:
        """What `max_tokens` means. A chat or a constrained text has an end of its own."""
        if self.is_set("max_tokens"):
            return self.max_tokens
        return (
            None
            if is_chat or self.constraint_name
            else max(int(self.max_tokens or 0), self.min_tokens)
        )

    @property
    def constraint_name(self) -> str | None:
        """The name of the option that constrains the text."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def has_penalty(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


def with_one_constraint(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Settings to lay over earlier ones. A constraint among them unsets the earlier one."""
    sets_constraint = any(changes.get(name) is not None for name in CONSTRAINTS)
    return {**dict.fromkeys(CONSTRAINTS if sets_constraint else ()), **changes}
