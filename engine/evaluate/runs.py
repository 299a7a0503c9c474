"""One row, as each of two set-ups ran it."""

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

    @property
    def error(self) -> str | None:
        a, b = (run.error for run in self.runs)
        if a == b:
            return a
        return "; ".join(
            f"in {side}: {each}" for side, each in zip(SIDES, (a, b), strict=True) if each
        )

    def partings(self) -> list[int | None]:
        """For each sample, how many tokens its two texts share; None if they are identical."""
        found: list[int | None] = []
        for a, b in zip(*(run.result.outputs for run in self.runs), strict=True):
            pairs = list(zip(a.token_ids, b.token_ids, strict=False))
            shared = next((at for at, (x, y) in enumerate(pairs) if x != y), len(pairs))
            found.append(None if (a.token_ids, a.text) == (b.token_ids, b.text) else shared)
        return found
