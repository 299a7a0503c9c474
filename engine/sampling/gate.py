"""The gate: no id reaches an embedding unless its status is OK and it is inside the vocabulary.

Prompts pass through `first_illegal`. Whatever a sampler draws or drafts passes through `Draws`.
"""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from engine.options.sampling import SamplingParams
from engine.results import Stats
from engine.sampling.batch import SamplingBatch
from engine.sampling.output import SamplerOutput, Status
from engine.sampling.sampler import sample

CAUSES: dict[int, str] = {
    Status.BAD_LOGITS: "BAD_LOGITS: the model's logits hold a NaN or +inf",
    Status.NO_CANDIDATE: "NO_CANDIDATE: every token is masked or has a logit of -inf",
}


class RowError(Exception):
    """A row has no token, for a cause in its own logits or settings."""


class Row(NamedTuple):
    params: SamplingParams  # with the noise's key as its seed, and the end tokens as stop ids
    prompt_ids: Sequence[int]
    output_ids: Sequence[int]


def first_illegal(token_ids: Iterable[int], vocab_size: int) -> int | None:
    return next((token for token in token_ids if not 0 <= token < vocab_size), None)


@dataclass(frozen=True)
class Gate:
    """The engine's only way to the sampler."""

    backend: str
    stats: Stats

    def draw(self, logits: Tensor, rows: Sequence[Row]) -> "Draws":
        return Draws(self, logits, rows)


class Draws:
    """One sampler call. A row is judged when it is read, so an unread one may hold anything."""

    def __init__(self, gate: Gate, logits: Tensor, rows: Sequence[Row]) -> None:
        self._gate, self._logits, self._rows = gate, logits, rows
        out = self._sample(slice(None), gate.backend)
        self._token_ids: list[int] = out.token_ids.tolist()
        self._status: list[int] = out.status.tolist()

    def token(self, row: int) -> int:
        """The target's token. A backend's fault is mended; the row's own raises RowError."""
        status, token = self._status[row], self._token_ids[row]
        if self._is_faulty(row, "the row was drawn again with the reference"):
            again = self._sample(slice(row, row + 1), "reference")
            status, token = int(again.status), int(again.token_ids)
        if status != Status.OK:
            raise RowError(CAUSES[status])
        return token

    def drafted_token(self, row: int) -> int | None:
        """A draft's token, or None, which ends that proposal."""
        if self._is_faulty(row, "that draft ends there") or self._status[row] != Status.OK:
            return None
        return self._token_ids[row]

    def _is_faulty(self, row: int, remedy: str) -> bool:
        status, token = self._status[row], self._token_ids[row]
        if status in CAUSES:
            return False
        if status == Status.OK and first_illegal([token], self._logits.shape[1]) is None:
            return False
        self._gate.stats.illegal_ids += 1
        fault = f"token id {token}" if status == Status.OK else f"no token (status {status})"
        message = f"the {self._gate.backend} sampler returned {fault}; {remedy}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return True

    def _sample(self, which: slice, backend: str) -> SamplerOutput:
        rows = self._rows[which]
        batch = SamplingBatch(
            [row.params for row in rows],
            [row.prompt_ids if row.params.has_penalty else None for row in rows],
            [row.output_ids for row in rows],
            device=self._logits.device,
        )
        return sample(self._logits[which], batch, backend=backend)
