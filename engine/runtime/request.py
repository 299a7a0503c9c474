"""A request is a prompt and its settings. It becomes n sequences, or fails alone."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from engine.errors import InputError
from engine.options.sampling import SamplingParams
from engine.options.seeds import random_seed, sample_keys
from engine.outputs import Logprobs, Output, Result
from engine.sampling.gate import check_ids
from engine.sampling.packing import largest_setting_id
from engine.scheduling.limits import Capacity, Limit
from engine.scheduling.sequence import Sequence
from engine.structured.constraint import Constraint, Grammar
from engine.structured.grammars import Grammars
from engine.text.detokenizer import Detokenizer, Vocabulary
from engine.text.messages import Conversation
from engine.text.prompts import PromptEncoder

StopIds = dict[int, str | int | None]  # each token that ends the text, to its stop_reason

_SCORING = SamplingParams(max_tokens=0, prompt_logprobs=0)


@dataclass
class Request:
    """A sequence holds a copy of the prompt, so each is made when its turn comes, and is dropped
    once `collect` has its output."""

    params: SamplingParams
    seed: int
    prompt_ids: list[int] = field(default_factory=list)
    sequences: Iterator[Sequence] = field(default_factory=lambda: iter(()))
    unfinished: int = 0
    limit: Limit = field(default_factory=Limit)
    refusal: str | None = None
    _outputs: dict[int, Output] = field(default_factory=dict)
    _errors: dict[tuple[bool, int], str] = field(default_factory=dict)
    _prompt_logprobs: list[Logprobs | None] | None = None

    def refuse(self, cause: str) -> Self:
        self.refusal, self.sequences, self.unfinished = cause, iter(()), 0
        return self

    def collect(self, sequence: Sequence) -> None:
        self._outputs[sequence.index] = sequence.output()
        self.unfinished -= 1
        if sequence.error:  # a failed sample's error wins over a truncated one's
            self._errors[sequence.finish_reason != "error", sequence.index] = sequence.error
        if sequence.params.prompt_logprobs is not None:
            self._prompt_logprobs = sequence.prompt_logprobs

    def result(self) -> Result:
        if self.refusal:
            outputs = [Output("", [], "error") for _ in range(self.params.n)]
            return Result(self.prompt_ids, outputs, self.seed, self.refusal, refused=True)
        outputs = [self._outputs[index] for index in sorted(self._outputs)]
        error = self._errors[min(self._errors)] if self._errors else None
        return Result(self.prompt_ids, outputs, self.seed, error, self._prompt_logprobs)


@dataclass(frozen=True)
class RequestBuilder:
    """Knows all that a request must satisfy before the step loop sees it."""

    encoder: PromptEncoder
    vocabulary: Vocabulary
    grammars: Grammars
    capacity: Capacity
    end_token_ids: tuple[int, ...]
    model_defaults: Mapping[str, float]

    @property
    def vocab_size(self) -> int:
        return self.capacity.vocab_size

    def build(self, prompt: object, params: SamplingParams, echoes: bool = False) -> Request:
        """With `echoes`, each sample's record repeats the prompt."""
        request = Request(params, random_seed() if params.seed is None else params.seed)
        max_tokens = params.token_limit(isinstance(prompt, Conversation))
        try:
            request.prompt_ids = ids = self.encoder.encode(prompt)
            check_ids(ids, "the prompt", self.vocab_size)
            stop_ids, grammar = self.prepare(params)
            copies = params.n if echoes else 1
            request.limit = self.capacity.limit(params, max_tokens, len(ids), copies)
        except InputError as error:
            return request.refuse(str(error))

        stop_loops = max_tokens is None if params.stop_loops is None else params.stop_loops
        changes: dict[str, object] = {"stop_loops": stop_loops}
        changes |= params.taken_from(self.model_defaults)
        turn_end = None
        if isinstance(prompt, Conversation) and not (params.ignore_eos or params.constraint_name):
            turn_end = self.encoder.chat.turn_end(prompt.options)
        limit = request.limit
        changes |= {"max_tokens": limit.tokens, "stop_token_ids": list(stop_ids)}
        shared = params.changed(changes)
        before = grammar.lead_in if grammar else ids

        def sequence(index: int, key: int) -> Sequence:
            scored = params.prompt_logprobs if index == 0 else None
            own = shared.changed({"seed": key, "prompt_logprobs": scored})
            text = Detokenizer(self.vocabulary, before, params.skip_special_tokens)
            constraint = Constraint(grammar) if grammar else None
            return Sequence(ids, own, stop_ids, text, constraint, limit, index, turn_end)

        request.sequences = map(sequence, range(params.n), sample_keys(request.seed, ids))
        request.unfinished = params.n
        return request

    def scoring(self, token_ids: Collection[int], scored: int) -> Request:
        """For the logprobs of the last `scored` tokens. The very last takes no room."""
        request = Request(_SCORING, 0, ids := list(token_ids))
        if scored:
            try:
                check_ids(ids, "the prompt", self.vocab_size)
                request.limit = self.capacity.limit(_SCORING, 0, len(ids) - 1)
            except InputError as error:
                return request.refuse(str(error))
            sequence = Sequence(ids, _SCORING, {}, Detokenizer(self.vocabulary, [], True))
            sequence.prompt_logprobs = [None] * (len(ids) - scored)
            request.sequences, request.unfinished = iter([sequence]), 1
        return request

    def prepare(self, params: SamplingParams) -> tuple[StopIds, Grammar | None]:
        """It refuses settings that this model cannot follow, whatever the prompt."""
        token, name = largest_setting_id(params)
        check_ids([max(token, 0)], name, self.vocab_size)
        if params.stop and not self.vocabulary.has_text:
            raise InputError("stop needs text, and the model has no tokenizer")
        stop_ids = self._stop_ids(params)
        return stop_ids, self.grammars.of(params, stop_ids)

    def _stop_ids(self, params: SamplingParams) -> StopIds:
        stop_ids: StopIds = {}
        if not params.ignore_eos:
            stop_ids |= dict.fromkeys(self.end_token_ids)
        for stop in params.stop:
            if (token := self.vocabulary.special_ids.get(stop, self.vocab_size)) < self.vocab_size:
                stop_ids[token] = stop
        return stop_ids | {token: token for token in params.stop_token_ids}
