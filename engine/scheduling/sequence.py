"""One sample of one prompt: its tokens, its text, and when it stops."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from engine.options.sampling import SamplingParams
from engine.outputs import Logprobs, Output
from engine.scheduling.limits import Limit
from engine.structured.constraint import Constraint
from engine.structured.token_masks import ANY, TokenMasks
from engine.text.detokenizer import Detokenizer
from engine.text.reasoning import ReasoningDetokenizer
from engine.text.stops import find_stop, is_loop, safe_length
from engine.text.turn_end import TurnEnd


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    prompt_ids: list[int]
    params: SamplingParams  # with this sample's key as its seed, and a number as max_tokens
    stop_ids: Mapping[int, str | int | None]  # each token that ends the text, to its stop_reason
    detokenizer: Detokenizer | ReasoningDetokenizer
    masks: TokenMasks | None = None  # dropped at the end, with its matcher's memory
    limit: Limit = field(default_factory=Limit)  # what its max_tokens stands for
    index: int = 0  # among its request's samples
    turn_end: TurnEnd | None = None
    share_group: Hashable = None  # those with the same share their blocks even with no prefix cache

    token_ids: list[int] = field(init=False)  # the prompt, then the output
    room: int = field(init=False)  # the tokens that it may still generate
    to_compute: int = field(init=False)  # its leading tokens that go through the model
    context_tokens: int = field(init=False)  # before a continuation that it only scores, else 0
    cached: int = 0  # the leading tokens that the KV cache holds; rolling back is lowering this

    text: str = ""
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs | None] = field(init=False)
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    error: str | None = None
    _turn_end_matched: int = 0
    _before_turn_end: int = 0  # the length of the text where that match began

    def __post_init__(self) -> None:
        self.token_ids, self.room = list(self.prompt_ids), self.params.max_tokens or 0
        # A last token that is only scored needs no pass.
        self.to_compute = max(1, len(self.token_ids) - (self.params.max_tokens == 0))
        first = 0 if self.params.prompt_logprobs is None else self.params.prompt_logprobs_start
        self.prompt_logprobs = [None] * max(1, slice(first).indices(len(self.prompt_ids))[1])
        self.context_tokens = self.skippable if first and not self.room else 0

    @property
    def reasoning(self) -> ReasoningDetokenizer | None:
        return self.detokenizer if isinstance(self.detokenizer, ReasoningDetokenizer) else None

    @property
    def answer_start(self) -> int | None:
        """Where in the output the answer starts, once that is known."""
        return self.reasoning.answer_start if self.reasoning else 0

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[len(self.prompt_ids) :]

    @property
    def generated(self) -> int:
        return len(self.token_ids) - len(self.prompt_ids)

    @property
    def skippable(self) -> int:
        """The leading tokens whose logits it does not need."""
        return next(iter(self.positions_to_score(self.to_compute)), self.to_compute - 1)

    @property
    def settled_text(self) -> str:
        """The start of the text that no later token can change."""
        if self.finish_reason:
            return self.text
        text = self.text[: self._before_turn_end] if self._turn_end_matched else self.text
        return text[: safe_length(text, self.params.stop)]

    @property
    def settled_thought(self) -> str:
        thought = (self.reasoning.text if self.reasoning else None) or ""
        if self.finish_reason or not self.reasoning:
            return thought
        return thought[: safe_length(thought, [self.reasoning.rules.parser.format.end])].rstrip()

    def positions_to_score(self, end: int) -> range:
        """Position p scores token p + 1. What was scored before a preemption is left out."""
        if self.params.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs) - 1, min(len(self.prompt_ids) - 1, end))

    def masks_along(self, draft: list[int]) -> list[int]:
        return self.masks.along(draft) if self.masks else [ANY] * (len(draft) + 1)

    def append(self, token_id: int, logprobs: Logprobs | None) -> None:
        self.token_ids.append(token_id)
        self.room -= 1
        self.to_compute += 1
        if logprobs is not None:
            self.logprobs.append(logprobs)
        if token_id in self.stop_ids:  # the sampler masks these until min_tokens are out
            self._stop_at(token_id)
        elif self.turn_end and self._ends_turn(self.turn_end, token_id):
            self.text, self.finish_reason = self.text[: self._before_turn_end], "stop"
        elif not self._extend_text(self.detokenizer.push(token_id)) and self.masks:
            self._advance(self.masks, token_id)
        if self.params.stop_loops and not self.finish_reason and self._loops():
            self.finish("repetition")
        if not self.finish_reason and self.room == 0:
            if self.limit.is_failure:
                self.fail(f"the text outgrew {self.limit.name}; {self.limit.remedy}")
            else:
                self.finish("length")
        if self.finish_reason and self.masks:
            if self.masks.constraint:
                self._check_match(self.masks.constraint, token_id)
            self.masks = None

    def finish(self, reason: str, stop_reason: str | int | None = None) -> None:
        if not self._extend_text(self.detokenizer.flush()):
            self.finish_reason, self.stop_reason = reason, stop_reason

    def fail(self, cause: str) -> None:
        self.text += self.detokenizer.flush()
        self.finish_reason, self.error, self.masks = "error", cause, None

    def output(self) -> Output:
        assert self.finish_reason is not None
        logprobs = None if self.params.logprobs is None else self.logprobs
        thought, start = self.reasoning.text if self.reasoning else None, self.answer_start
        return Output(
            self.text,
            self.output_ids,
            self.finish_reason,
            self.stop_reason,
            logprobs,
            self.drafted_tokens,
            self.accepted_tokens,
            self.index,
            thought,
            self.generated if start is None and thought is not None else start or 0,
        )

    def cut_by(self) -> str:
        """What ended it before its own end, and the remedy."""
        if self.finish_reason == "repetition":
            return "stop_loops, since it repeats one pattern; bound that part, or turn that off"
        is_thinking = self.answer_start is None
        remedy = self.limit.remedy + ", or bound the thought with thinking_budget" * is_thinking
        return f"{self.limit.name} after {self.generated} tokens; {remedy}"

    def _stop_at(self, token_id: int) -> None:
        stop = self.stop_ids[token_id]
        self.finish("stop", stop)
        is_constrained = self.params.constraint_name is not None
        if self.params.include_stop_str_in_output and stop is not None and not is_constrained:
            self.text += stop if isinstance(stop, str) else self.detokenizer.push(token_id)

    def _ends_turn(self, turn_end: TurnEnd, token_id: int) -> bool:
        if not self._turn_end_matched:
            self._before_turn_end = len(self.text)
        if self.generated > self.params.min_tokens:
            self._turn_end_matched = turn_end.advance(self._turn_end_matched, token_id)
        return self._turn_end_matched == len(turn_end.tokens)

    def _loops(self) -> bool:
        may_stop = self.generated >= self.params.min_tokens
        return may_stop and is_loop(self.token_ids, len(self.prompt_ids))

    def _check_match(self, constraint: Constraint, last_token: int) -> None:
        """A constrained text that something else has ended is an error, unless it is whole."""
        if self.finish_reason in ("length", "repetition"):
            cause = self.cut_by()
        elif self.stop_reason is not None and last_token not in self.stop_ids:
            cause = f"the stop string {self.stop_reason!r:.40}; remove that from stop"
        else:
            return
        if self.answer_start is None or not constraint.is_match(self.text):
            self.error = (
                f"the text does not match {self.params.constraint_name}: it was cut by {cause}"
            )

    def _advance(self, masks: TokenMasks, token_id: int) -> None:
        start, constraint = self.answer_start, masks.constraint
        is_answer = start is not None and start < self.generated
        masks.advance(token_id, is_answer)
        if self.params.labels and start is not None:  # other sequences score them from here
            self.finish("stop")
        elif constraint and constraint.error:
            self.fail(constraint.error)
        elif constraint and is_answer and constraint.is_complete:
            self.finish("stop")

    def _extend_text(self, piece: str) -> bool:
        """True if a stop string ends in this piece, which finishes the sequence."""
        known = len(self.text)
        self.text += piece
        may_stop = self.params.stop and self.generated > self.params.min_tokens
        if may_stop and (match := find_stop(self.text, self.params.stop, known)):
            start, self.stop_reason = match
            end = start + len(match[1]) * self.params.include_stop_str_in_output
            self.text, self.finish_reason = self.text[:end], "stop"
        return self.finish_reason is not None
