"""How long a request's texts may grow, and what happens when one gets there."""

from dataclasses import dataclass
from typing import NamedTuple

from engine.errors import InputError
from engine.options.sampling import SamplingParams

# What results take as Python objects, as measured.
TOKEN_BYTES, LOGPROB_BYTES, SAMPLE_BYTES = 50, 400, 600
LIKELY_TOKENS = 1024  # memory is set aside for these, where a text has no max_tokens


class Limit(NamedTuple):
    tokens: int = 0  # of one sample
    name: str = "max_tokens"  # of what sets it
    remedy: str = "raise it, or leave it unset"
    is_failure: bool = False  # it depends on the machine, so it must not shape a result
    result_bytes: int = 0  # to set aside for all samples


@dataclass(frozen=True)
class Capacity:
    context: int
    cache_tokens: int
    result_bytes: int  # for all results that are held at once
    vocab_size: int

    def limit(
        self, params: SamplingParams, max_tokens: int | None, prompt: int, prompt_copies: int = 1
    ) -> Limit:
        """Raises InputError if the request cannot fit. `prompt` is its length."""
        room = self.context - prompt
        if room < (0 if max_tokens == 0 else 1):
            raise InputError(
                f"the prompt is too long: its {prompt} tokens leave no room "
                f"in the context of {self.context}"
            )
        limit = Limit(room, f"the context of {self.context}", "shorten the prompt or the answer")
        if max_tokens is not None and max_tokens <= room:
            limit = Limit(max_tokens)
        if prompt + (least := 1 if max_tokens is None else limit.tokens) > self.cache_tokens:
            remedy = "lower max_tokens" if prompt < self.cache_tokens else "shorten the prompt"
            raise InputError(
                f"a prompt of {prompt} tokens and {least} more can never fit the cache "
                f"of {self.cache_tokens}; {remedy} or raise kv_cache_tokens"
            )
        if (cached := self.cache_tokens - prompt) < limit.tokens:
            limit = Limit(
                cached, f"the cache of {self.cache_tokens}", "raise kv_cache_tokens", True
            )

        fixed = self.bytes_of(params, prompt * prompt_copies, 0)
        a_step = params.n * self._token_bytes(params.logprobs)
        planned = limit.tokens if max_tokens is not None else min(limit.tokens, LIKELY_TOKENS)
        if (needed := fixed + planned * a_step) > self.result_bytes:
            raise InputError(
                f"its results could take {needed / 2**20:,.0f} MiB, and there is memory for "
                f"{self.result_bytes / 2**20:,.0f}; "
                "lower logprobs, prompt_logprobs, n or max_tokens"
            )
        if (held := (self.result_bytes - fixed) // a_step) < limit.tokens:
            limit = Limit(held, "the memory for its results", "lower logprobs or n", True)
        return limit._replace(result_bytes=needed)

    def bytes_of(self, params: SamplingParams, prompt: int, generated: int) -> int:
        """Of a result with this many tokens in its prompt, and in all of its samples."""
        of_prompt = prompt * self._token_bytes(params.prompt_logprobs)
        return of_prompt + generated * self._token_bytes(params.logprobs) + params.n * SAMPLE_BYTES

    def _token_bytes(self, logprobs: int | None) -> int:
        entries = 0 if logprobs is None else min(logprobs, self.vocab_size) + 1
        return TOKEN_BYTES + entries * LOGPROB_BYTES
