"""Turns a prompt and its settings into a request."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from engine.errors import InputError, restated
from engine.options.sampling import SamplingParams
from engine.options.seeds import random_seed, sample_keys
from engine.outputs import Output
from engine.runtime.labels import LabelRequest
from engine.runtime.request import Request
from engine.sampling.gate import check_ids
from engine.sampling.packing import largest_setting_id
from engine.scheduling.limits import Capacity
from engine.scheduling.sequence import Sequence
from engine.structured.bad_words import BadWords
from engine.structured.constraint import Constraint, Grammar
from engine.structured.grammars import REMEMBERED, Grammars
from engine.structured.token_masks import TokenMasks
from engine.text.detokenizer import Detokenizer, Vocabulary
from engine.text.messages import Conversation
from engine.text.prompts import PromptEncoder
from engine.text.reasoning import ReasoningDetokenizer, ReasoningRules
from engine.text.reasoning_parser import ReasoningFormat
from engine.text.replies import Replies
from engine.text.tool_calls import ToolCallParser

StopIds = dict[int, str | int | None]  # each token that ends the text, to its stop_reason

_SCORING = SamplingParams(max_tokens=0, prompt_logprobs=0)


class _Prepared(NamedTuple):
    stop_ids: StopIds
    grammar: Grammar | None
    bad_words: BadWords
    labels: dict[str, list[int]]
    reasoning: ReasoningFormat | None


@dataclass(frozen=True)
class RequestBuilder:
    """Knows all that a request must satisfy before the step loop sees it."""

    encoder: PromptEncoder
    vocabulary: Vocabulary
    replies: Replies
    tool_calls: ToolCallParser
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
            prepared = self.prepare(prompt, params)
            reasoning = self.replies.reasoning(prepared.reasoning, prompt, ids, params)
            if reasoning and reasoning.budget is not None:
                _check_closable(reasoning.parser.closing_tokens, params, prepared.bad_words)
            if prepared.labels:
                return self._with_labels(request, prompt, prepared, reasoning)
            copies = params.n if echoes else 1
            request.limit = self.capacity.limit(params, max_tokens, len(ids), copies)
        except InputError as error:
            return request.refuse(str(error))
        request.sequences = self._samples(request, prompt, prepared, reasoning)
        request.unfinished = params.n
        if isinstance(prompt, Conversation) and (tools := prompt.options.offered_tools):
            request.output_of = partial(self._with_tool_calls, tools)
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
            request.sequences = iter([self._scoring(0, None, ids, len(ids) - scored)])
            request.unfinished = 1
        return request

    def prepare(self, prompt: object, params: SamplingParams) -> _Prepared:
        """It refuses settings that this model cannot follow, after any prompt of this kind."""
        token, name = largest_setting_id(params)
        check_ids([max(token, 0)], name, self.vocab_size)
        if params.stop and not self.vocabulary.has_text:
            raise InputError("stop needs text, and the model has no tokenizer")
        reasoning = self.replies.reasoning_format(prompt, params)
        labels = self.replies.label_ids(prompt, params.labels) if params.labels else {}
        check_ids([token for ids in labels.values() for token in ids], "labels", self.vocab_size)
        bad_words, stop_ids = self._bad_words(tuple(params.bad_words)), self._stop_ids(params)
        grammar = self.grammars.of(params, stop_ids)
        return _Prepared(stop_ids, grammar, bad_words, labels, reasoning)

    @cached_property
    def _bad_words(self) -> Callable[[tuple[str, ...]], BadWords]:
        """A job's rows share one list, which may be long."""
        return lru_cache(REMEMBERED)(partial(_bad_words, self.replies, self.vocab_size))

    def _samples(
        self,
        request: Request,
        prompt: object,
        prepared: _Prepared,
        rules: ReasoningRules | None,
        share_group: Hashable = None,
    ) -> Iterator[Sequence]:
        params, ids, limit = request.params, request.prompt_ids, request.limit
        stop_ids, grammar, bad_words = prepared.stop_ids, prepared.grammar, prepared.bad_words
        is_chat = isinstance(prompt, Conversation)
        changes: dict[str, object] = {"max_tokens": limit.tokens, "stop_token_ids": list(stop_ids)}
        changes |= params.taken_from(self.model_defaults)
        if params.stop_loops is None:
            changes["stop_loops"] = params.token_limit(is_chat) is None
        if params.labels:  # its text is not kept
            changes["stop"] = ()
        if bad_words.single_tokens:
            changes["banned_token_ids"] = [*params.banned_token_ids, *bad_words.single_tokens]
        shared, skips = params.changed(changes), params.skip_special_tokens
        has_turn_end = is_chat and not (params.ignore_eos or params.constraint_name)
        turn_end = self.replies.format_of(prompt).turn_end if has_turn_end else None
        bounds_thought = rules is not None and (rules.needs_answer or rules.budget is not None)

        def sequence(index: int, key: int) -> Sequence:
            scored = params.prompt_logprobs if index == 0 else None
            own = shared.changed({"seed": key, "prompt_logprobs": scored})
            text = Detokenizer(self.vocabulary, grammar.lead_in if grammar else ids, skips)
            reasoning = ReasoningDetokenizer(rules, text, self.vocabulary, skips) if rules else None
            masks = None
            if grammar or bounds_thought or bad_words.longest_start:
                masks = TokenMasks(grammar and Constraint(grammar), reasoning, bad_words, stop_ids)
            return Sequence(
                ids, own, stop_ids, reasoning or text, masks, limit, index, turn_end, share_group
            )

        return map(sequence, range(params.n), sample_keys(request.seed, ids))

    def _with_labels(
        self, plain: Request, prompt: object, prepared: _Prepared, rules: ReasoningRules | None
    ) -> Request:
        """`max_tokens` bounds only a thought, which must leave room for the longest label."""
        params, ids, group = plain.params, plain.prompt_ids, object()
        request = LabelRequest(
            params,
            plain.seed,
            ids,
            unfinished=params.n,
            labels=prepared.labels,
            scoring=partial(self._scoring, params.logprobs or 0, group),
        )
        needed = len(ids) + max(map(len, prepared.labels.values())) - 1
        with restated("with its longest label, "):
            most = params.token_limit(is_chat=True) if rules else 0
            request.limit = self.capacity.limit(params, most, needed)
        if params.logprobs:  # each label's are held until the likeliest is known
            scored = _SCORING.changed({"prompt_logprobs": params.logprobs})
            self.capacity.limit(scored, 0, 1, sum(map(len, prepared.labels.values())))
        request.sequences = (
            self._samples(request, prompt, prepared, rules, group)
            if rules
            else request.without_thought()
        )
        return request

    def _scoring(self, best: int, share_group: Hashable, ids: list[int], start: int) -> Sequence:
        params = _SCORING.changed({"prompt_logprobs": best, "prompt_logprobs_start": start})
        text = Detokenizer(self.vocabulary, [], True)
        return Sequence(ids, params, {}, text, share_group=share_group)

    def _with_tool_calls(self, tools: list[object], sequence: Sequence) -> Output:
        return self.tool_calls.parsed(sequence.output(), tools, sequence.params)

    def _stop_ids(self, params: SamplingParams) -> StopIds:
        stop_ids: StopIds = {}
        if not params.ignore_eos:
            stop_ids |= dict.fromkeys(self.end_token_ids)
        for stop in params.stop:
            if (token := self.vocabulary.special_ids.get(stop, self.vocab_size)) < self.vocab_size:
                stop_ids[token] = stop
        return stop_ids | {token: token for token in params.stop_token_ids}


def _bad_words(replies: Replies, vocab_size: int, words: Collection[str]) -> BadWords:
    spelled = replies.bad_word_ids(words)
    check_ids([token for ids in spelled for token in ids], "bad_words", vocab_size)
    return BadWords(spelled)


def _check_closable(closing: list[int], params: SamplingParams, bad_words: BadWords) -> None:
    rules_out = {
        "allowed_token_ids": not {*(params.allowed_token_ids or closing)} >= {*closing},
        "banned_token_ids": not {*params.banned_token_ids}.isdisjoint(closing),
        "bad_words": bad_words.is_in(closing),
    }
    for name in filter(rules_out.get, rules_out):
        raise InputError(f"thinking_budget must close the thought, and {name} rules that out")
