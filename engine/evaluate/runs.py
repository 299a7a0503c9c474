"""One row, as each of two set-ups ran it."""

import json
from dataclasses import dataclass, field

from engine.batch.row import RowId
from engine.evaluate.scoring import Score
from engine.outputs import Result

SIDES = "AB"


@dataclass(eq=False)
class Run:
    result: Result
    seconds: float
    prompt_scores: list[Score] = field(default_factory=list)  # by this set-up
    reply_scores: list[Score] = field(default_factory=list)  # by A, for each sample

    @property
    def error(self) -> str | None:
        scores = {
            "it cannot score the prompt": self.prompt_scores,
            "A cannot score its reply": self.reply_scores,
        }
        errors = (
            f"{what}: {each.error}" for what, own in scores.items() for each in own if each.error
        )
        return self.result.error or next(errors, None)


@dataclass
class RunPair:
    id: RowId
    group: str
    runs: tuple[Run, Run]
    answer: object = None  # the right one, if the row has it

    @property
    def error(self) -> str | None:
        a, b = (run.error for run in self.runs)
        if a == b:
            return a
        return "; ".join(
            f"in {side}: {each}" for side, each in zip(SIDES, (a, b), strict=True) if each
        )

    def grades(self) -> list[list[bool]]:
        """For each sample, whether A's text and B's are the right answer, if the row has one."""
        if self.answer is None or not str(self.answer).strip():
            return []
        outputs = zip(*(run.result.outputs for run in self.runs), strict=True)
        return [[_meaning(each.text) == _meaning(self.answer) for each in both] for both in outputs]

    def partings(self) -> list[int | None]:
        """For each sample, how many tokens its two texts share; None if they are identical."""
        found: list[int | None] = []
        for a, b in zip(*(run.result.outputs for run in self.runs), strict=True):
            pairs = list(zip(a.token_ids, b.token_ids, strict=False))
            shared = next((at for at, (x, y) in enumerate(pairs) if x != y), len(pairs))
            found.append(None if (a.token_ids, a.text) == (b.token_ids, b.text) else shared)
        return found


def _meaning(answer: object) -> object:
    """The same whatever the case, the outer spaces, or the layout of JSON."""
    text = (answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)).strip()
    try:
        return json.loads(
            text.casefold(), parse_int=_number, parse_float=_number, parse_constant=str
        )
    except (ValueError, RecursionError):
        return text.casefold()


def _number(text: str) -> tuple[float]:
    """Wrapped, since Python holds 1 equal to true."""
    return (json.loads(text),)
