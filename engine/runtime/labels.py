"""A request whose answer is the likeliest of some labels.

Each label is a sequence that only scores its own tokens. The first computes the prompt, and the
others take that from the cache. A model that thinks does so first, in a sequence for each sample.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from engine.outputs import Logprobs, Output, total_logprob
from engine.runtime.request import Request
from engine.scheduling.sequence import Sequence

_NO_THOUGHT = Output("", [], "stop", logprobs=[])


@dataclass
class _Scores:
    """Of the labels after one thought, or after the prompt for every sample."""

    thought: Output
    samples: range
    logprobs: dict[str, list[Logprobs]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class LabelRequest(Request):
    labels: Mapping[str, list[int]]
    scoring: Callable[[list[int], int], Sequence]  # from its tokens, and the first to score
    _waiting: dict[Sequence, tuple[_Scores, str]] = field(default_factory=dict)

    def without_thought(self) -> Iterator[Sequence]:
        return self._sequences(_Scores(_NO_THOUGHT, range(self.params.n)))

    def collect(self, sequence: Sequence) -> Iterator[Sequence] | None:
        if sequence not in self._waiting:
            return self._after_thought(sequence)
        scores, label = self._waiting.pop(sequence)
        scores.logprobs[label] = [each for each in sequence.prompt_logprobs if each]
        if sequence.error:
            scores.errors[label] = sequence.error
        if len(scores.logprobs) == len(self.labels):
            output, error = self._chosen(scores)
            for index in scores.samples:
                self._keep(replace(output, index=index), error)
                self.label_tokens += len(output.token_ids) - len(scores.thought.token_ids)
        return None

    def _after_thought(self, sequence: Sequence) -> Iterator[Sequence] | None:
        output, start = replace(sequence.output(), text=""), sequence.answer_start
        if sequence.error or start is None:
            cut = f"the reply was cut before its labels, by {sequence.cut_by()}"
            self._keep(output, sequence.error or cut)
            return None
        # The token that showed the answer to have begun is not kept.
        logprobs = (output.logprobs or [])[:start]
        thought = replace(output, token_ids=output.token_ids[:start], logprobs=logprobs)
        return self._sequences(_Scores(thought, range(output.index, output.index + 1)))

    def _sequences(self, scores: _Scores) -> Iterator[Sequence]:
        context = self.prompt_ids + scores.thought.token_ids
        for label, token_ids in self.labels.items():
            sequence = self.scoring(context + token_ids, len(context))
            self._waiting[sequence] = scores, label
            yield sequence

    def _chosen(self, scores: _Scores) -> tuple[Output, str | None]:
        """Of equally likely labels, the first."""
        thought = scores.thought
        failed = replace(thought, finish_reason="error", logprobs=None)
        if scores.errors:
            return failed, scores.errors[min(scores.errors)]
        totals = {x: total_logprob(ids, scores.logprobs[x]) for x, ids in self.labels.items()}
        best = max(totals, key=totals.__getitem__)
        if totals[best] == -math.inf:
            return failed, "every label has a token whose logit is -inf"
        weights = {label: math.exp(total - totals[best]) for label, total in totals.items()}
        whole = math.fsum(weights.values())
        logprobs = (thought.logprobs or []) + scores.logprobs[best]
        return replace(
            thought,
            text=best,
            token_ids=thought.token_ids + self.labels[best],
            finish_reason="stop",
            logprobs=None if self.params.logprobs is None else logprobs,
            label_probs={label: weight / whole for label, weight in weights.items()},
        ), None
