"""A request is a prompt and its settings. It becomes n sequences, or fails alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Self

from engine.options.sampling import SamplingParams
from engine.outputs import Logprobs, Output, Result
from engine.scheduling.limits import Limit
from engine.scheduling.sequence import Sequence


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
    label_tokens: int = 0  # in its outputs, which no step has drawn or counted
    output_of: Callable[[Sequence], Output] = Sequence.output
    _outputs: dict[int, Output] = field(default_factory=dict)
    _errors: dict[tuple[bool, int], str] = field(default_factory=dict)
    _prompt_logprobs: list[Logprobs | None] | None = None

    def refuse(self, cause: str) -> Self:
        self.refusal, self.sequences, self.unfinished = cause, iter(()), 0
        return self

    def collect(self, sequence: Sequence) -> Iterator[Sequence] | None:
        """Takes a finished sequence, and returns any that must run after it."""
        self._keep(self.output_of(sequence), sequence.error)
        if sequence.params.prompt_logprobs is not None:
            self._prompt_logprobs = sequence.prompt_logprobs
        return None

    def result(self) -> Result:
        if self.refusal:
            outputs = [Output("", [], "error", index=index) for index in range(self.params.n)]
            return Result(self.prompt_ids, outputs, self.seed, self.refusal, refused=True)
        outputs = [self._outputs[index] for index in sorted(self._outputs)]
        error = self._errors[min(self._errors)] if self._errors else None
        return Result(self.prompt_ids, outputs, self.seed, error, self._prompt_logprobs)

    def _keep(self, output: Output, error: str | None) -> None:
        self._outputs[output.index] = output
        self.unfinished -= 1
        if error:  # a failed sample's error wins over a truncated one's
            self._errors[output.finish_reason != "error", output.index] = error
