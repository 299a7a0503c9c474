"""A row that is ready to run anywhere: its id and seed are given, and its settings checked."""

from dataclasses import dataclass, field
from typing import Any

from engine.options.sampling import SamplingParams
from engine.text.messages import Conversation

RowId = str | int | float


@dataclass
class InputRow:
    place: str  # where the input has it, such as "line 7"
    id: RowId
    params: SamplingParams  # always with a seed
    prompt: object = None
    extra: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    endpoint: str | None = None  # of a row of an OpenAI batch file, which is answered in kind
    echo: bool = False  # such a row may ask for its prompt before each text

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, Conversation)
