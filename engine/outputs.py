"""What the engine returns."""

from dataclasses import dataclass
from typing import NamedTuple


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
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    @property
    def is_cut(self) -> bool:
        """A request for no tokens has no text to cut."""
        return self.finish_reason in ("length", "repetition") and bool(self.token_ids)


@dataclass(frozen=True)
class Result:
    prompt_token_ids: list[int]
    outputs: list[Output]
    seed: int  # gives the same result again
    error: str | None = None
    prompt_logprobs: list[Logprobs | None] | None = None
    refused: bool = False  # the error came before the request ran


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
