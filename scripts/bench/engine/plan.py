"""What the command line chose."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.engine.models import Model


@dataclass(frozen=True)
class Plan:
    large: Model  # for one prompt
    small: Model  # for many prompts, and the large one's draft
    largest: Model  # for the 4-bit files; `large` again if no suite needs it
    stand_ins: bool  # GPT-2 stands in for SmolLM2, which changes two targets
    threads: int
    all_settings: bool  # of llama.cpp, and not only the likely winners
    options: dict[str, Any]  # for all of our contenders
    only: list[str] | None
    rounds: int | None  # these three replace each suite's own
    batch_size: int | None
    new_tokens: int | None
    store: Path  # keeps the models that a run makes
    questions: list[str]  # of --prompts
    windows: list[list[int]]  # of --text

    def chosen(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.only is None or name in self.only]
