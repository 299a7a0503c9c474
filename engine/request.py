"""A request is a prompt and its settings. It becomes n sequences, or fails alone."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from engine.detokenizer import Detokenizer, Vocabulary
from engine.errors import InputError
from engine.options.sampling import SamplingParams
from engine.prompts import PromptEncoder
from engine.results import Output, Result
from engine.sampling.batch import largest_setting_id
from engine.sampling.gate import first_illegal
from engine.seeds import random_seed, sample_key
from engine.sequence import Sequence
from engine.structured.constraint import Constraint
from engine.structured.grammars import Grammars


@dataclass
class Request:
    params: SamplingParams
    seed: int
    prompt_ids: list[int] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)  # none if it was refused
    refusal: str | None = None

    @property
    def is_done(self) -> bool:
        return all(sequence.finish_reason for sequence in self.sequences)

    def result(self) -> Result:
        if self.refusal:
            outputs = [Output("", [], "error") for _ in range(self.params.n)]
            return Result(self.prompt_ids, outputs, self.seed, self.refusal, refused=True)
        scored = self.params.prompt_logprobs is not None
        return Result(
            self.prompt_ids,
            [sequence.output() for sequence in self.sequences],
            self.seed,
            next((sequence.error for sequence in self.sequences if sequence.error), None),
            self.sequences[0].prompt_logprobs if scored else None,
        )


@dataclass(frozen=True)
class RequestBuilder:
    """Knows all that a request must satisfy before the step loop sees it."""

    encoder: PromptEncoder
    vocabulary: Vocabulary
    grammars: Grammars
    vocab_size: int
    end_token_ids: tuple[int, ...]
    context: int
    cache_tokens: int

    def build(self, prompt: object, params: SamplingParams) -> Request:
        request = Request(params, random_seed() if params.seed is None else params.seed)
        try:
            request.prompt_ids = self.encoder.encode(prompt)
            self._check_ids(request.prompt_ids, "the prompt")
            self.check_settings(params)
            max_tokens = self._fitting_max_tokens(len(request.prompt_ids), params.max_tokens)
        except InputError as error:
            request.refusal = str(error)
            return request

        stop_ids = self._stop_ids(params)
        grammar = self.grammars.of(params, stop_ids)
        before = grammar.lead_in if grammar else request.prompt_ids
        for index in range(params.n):
            own = replace(
                params,
                seed=sample_key(request.seed, request.prompt_ids, index),
                max_tokens=max_tokens,
                stop_token_ids=list(stop_ids),
                prompt_logprobs=params.prompt_logprobs if index == 0 else None,
            )
            text = Detokenizer(self.vocabulary, before, params.skip_special_tokens)
            constraint = Constraint(grammar) if grammar else None
            request.sequences.append(Sequence(request.prompt_ids, own, stop_ids, text, constraint))
        return request

    def scoring(self, token_ids: Collection[int], scored: int) -> Request:
        """A request for the logprobs of the last `scored` tokens, with no logits before theirs.

        The last token is drawn as the only one allowed. It is never fed, so it needs no room.
        """
        if not scored:
            return Request(SamplingParams(), seed=0)  # with no sequence, it is done
        *prompt, last = token_ids
        params = SamplingParams(
            allowed_token_ids=[last], max_tokens=1, ignore_eos=True, logprobs=0, prompt_logprobs=0
        )
        roomier = replace(self, context=self.context + 1, cache_tokens=self.cache_tokens + 1)
        request = roomier.build(prompt, params)
        for sequence in request.sequences:
            sequence.prompt_logprobs = [None] * (len(token_ids) - scored)
        return request

    def check_settings(self, params: SamplingParams) -> None:
        token, name = largest_setting_id(params)
        self._check_ids([max(token, 0)], name)
        if params.stop and not self.vocabulary.has_text:
            raise InputError("stop needs text, and the model has no tokenizer")
        self.grammars.of(params, self._stop_ids(params))

    def _check_ids(self, token_ids: list[int], source: str) -> None:
        if (token := first_illegal(token_ids, self.vocab_size)) is not None:
            raise InputError(f"{source} has token id {token}, outside 0 to {self.vocab_size - 1}")

    def _fitting_max_tokens(self, prompt_length: int, max_tokens: int | None) -> int:
        room = self.context - prompt_length
        if room < (0 if max_tokens == 0 else 1):
            raise InputError(
                f"the prompt is too long: its {prompt_length} tokens leave no room "
                f"in the context of {self.context}"
            )
        max_tokens = room if max_tokens is None else min(max_tokens, room)
        if prompt_length + max_tokens > self.cache_tokens:
            raise InputError(
                f"a prompt of {prompt_length} tokens and {max_tokens} more can never fit the cache "
                f"of {self.cache_tokens}; lower max_tokens or raise kv_cache_tokens"
            )
        return max_tokens

    def _stop_ids(self, params: SamplingParams) -> dict[int, str | int | None]:
        """Each token that ends the text, to its stop_reason."""
        stop_ids: dict[int, str | int | None] = {}
        if not params.ignore_eos:
            stop_ids |= dict.fromkeys(self.end_token_ids)
        for stop in params.stop:
            if (token := self.vocabulary.special_ids.get(stop, self.vocab_size)) < self.vocab_size:
                stop_ids[token] = stop
        return stop_ids | {token: token for token in params.stop_token_ids}
