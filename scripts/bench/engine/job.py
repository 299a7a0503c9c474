"""What every contender is asked to do, and what it hands back."""

from collections.abc import Callable
from dataclasses import dataclass

TEMPERATURE, TOP_P = 0.8, 0.95


@dataclass(frozen=True)
class Job:
    """All prompts at once. Each gets exactly `new_tokens`, since end tokens are ignored."""

    prompts: list[list[int]]
    new_tokens: int
    seed: int
    greedy: bool = False
    cached: bool = False  # a prompt that the last call had too need not be computed again
    json_schema: str | None = None  # for our engine alone; a text then ends with its JSON

    @property
    def seeds(self) -> range:
        """One for each prompt, which no job with another seed shares."""
        return range(self.seed * len(self.prompts), (self.seed + 1) * len(self.prompts))

    @property
    def longest(self) -> int:
        return max(map(len, self.prompts)) + self.new_tokens


@dataclass(frozen=True)
class Answer:
    token_ids: list[list[int]]
    drafted: int = 0
    accepted: int = 0


Generate = Callable[[Job], Answer]
