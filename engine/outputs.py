"""What the engine returns."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

_SHOWN = 60  # characters of a text in a repr


class Logprob(NamedTuple):
    logprob: float
    rank: int  # from 1, by logit and then by id
    decoded_token: str | None  # None if the model has no tokenizer


Logprobs = dict[int, Logprob]  # one position: the chosen token first, then the best in order


@dataclass(frozen=True)
class Output:
    """One of a request's n samples."""

    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length", "repetition" or "error"
    stop_reason: str | int | None = None  # the stop string or stop id that matched
    logprobs: list[Logprobs] | None = None
    # These follow the clock and the engine's earlier texts, so equal outputs may differ in them.
    drafted_tokens: int = field(default=0, compare=False)
    accepted_tokens: int = field(default=0, compare=False)
    index: int = 0
    reasoning: str | None = None  # None if the model did not think
    reasoning_tokens: int = 0  # the leading token_ids, which come before the answer
    tool_calls: list[dict[str, Any]] | None = None  # None if it was offered no tools
    label_probs: dict[str, float] | None = None

    @property
    def is_cut(self) -> bool:
        """A request for no tokens has no text to cut."""
        return self.finish_reason in ("length", "repetition") and bool(self.token_ids)

    @property
    def cumulative_logprob(self) -> float | None:
        """None unless logprobs were asked for."""
        return None if self.logprobs is None else total_logprob(self.token_ids, self.logprobs)

    def __repr__(self) -> str:
        parts = [f"text={_short(self.text)}", f"finish_reason={self.finish_reason!r}"]
        if self.reasoning:
            parts.append(f"reasoning={_short(self.reasoning)}")
        if self.tool_calls:
            parts.append(f"tool_calls=<{len(self.tool_calls)}>")
        if self.label_probs:
            parts.append(
                f"label_probs={{{_short(self.text)}: {self.label_probs[self.text]:.3f}, ...}}"
            )
        return f"Output({', '.join(parts)})"


@dataclass(frozen=True)
class Result:
    prompt_token_ids: list[int]
    outputs: list[Output]
    seed: int  # gives the same result again
    error: str | None = None
    prompt_logprobs: list[Logprobs | None] | None = None
    refused: bool = False  # the error came before the request ran
    prompt: str | None = field(default=None, compare=False)  # None if it came as token ids
    request_id: str = field(default="", compare=False)
    finished: ClassVar[bool] = True  # vLLM also returns unfinished ones

    def __repr__(self) -> str:
        tokens = f"<{len(self.prompt_token_ids)} tokens>"
        more = f", and {len(self.outputs) - 1} more" if self.outputs[1:] else ""
        error = f", error={self.error!r:.200}" if self.error else ""
        prompt = tokens if self.prompt is None else _short(self.prompt)
        return f"Result(prompt={prompt}, outputs=[{self.outputs[0]!r}{more}]{error})"


@dataclass
class Stats:
    """Counts since loading."""

    sampler_backend: str = ""
    model_backend: str = ""  # "cpu", "cuda", "reference" or "transformers": see docs/models.md
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    reused_tokens: int = 0  # that the prefix cache supplied, and no step computed
    illegal_ids: int = 0  # faults of the sampler's backend that the gate stopped


def total_logprob(token_ids: list[int], logprobs: list[Logprobs]) -> float:
    return math.fsum(at[token].logprob for token, at in zip(token_ids, logprobs, strict=True))


def _short(text: str) -> str:
    half = _SHOWN // 2
    return repr(text if len(text) <= _SHOWN else f"{text[:half]}...{text[-half:]}")
