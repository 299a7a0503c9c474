"""The gate: no id reaches an embedding unless its status is OK and it is inside the vocabulary.

Prompts pass through `first_illegal`, and sampled or drafted tokens through `SampledTokens`.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.errors import warn
from engine.outputs import Stats
from engine.sampling.batch import SamplingBatch
from engine.sampling.output import Status
from engine.sampling.readback import Readback
from engine.sampling.sampler import sample

ERROR_MESSAGES: dict[int, str] = {
    Status.BAD_LOGITS: "BAD_LOGITS: the model's logits hold a NaN or +inf",
    Status.NO_CANDIDATE: "NO_CANDIDATE: every token is masked or has a logit of -inf",
}


class RowError(Exception):
    """A row has no token, for a cause in its own logits or settings."""


def first_illegal(token_ids: Iterable[int], vocab_size: int) -> int | None:
    return next((token for token in token_ids if not 0 <= token < vocab_size), None)


def passes(token_ids: Tensor, status: Tensor, vocab_size: int) -> Tensor:
    """Whether each drawn id may reach an embedding. It stays on the ids' device."""
    return (status == Status.OK) & (token_ids >= 0) & (token_ids < vocab_size)


@dataclass(frozen=True)
class Gate:
    """Which sampler the gate calls, for which vocabulary, and where it counts the faults."""

    backend: str
    vocab_size: int
    stats: Stats


class SampledTokens:
    """One sampler call, and the engine's only way to one.

    On the device, `safe_ids` has a 0 in place of each id that did not pass. The host judges a row
    when it reads it, so an unread one may hold anything.
    """

    def __init__(
        self,
        gate: Gate,
        logits: Tensor,
        rows: SamplingBatch,
        bitmask: Tensor | None,
        vocab_size: int,
        readback: Readback,
    ) -> None:
        self._gate, self._logits, self._rows, self._bitmask = gate, logits, rows, bitmask
        token_ids, status = sample(logits, rows, bitmask=bitmask, backend=gate.backend)
        passed = passes(token_ids, status, vocab_size)
        self.safe_ids = token_ids * passed
        self._read = readback.add(torch.stack([passed, status, token_ids], dim=1))

    def token(self, row: int) -> int:
        """The target's token. A backend's fault is mended; the row's own raises RowError."""
        passed, status, token = map(int, self._read(row))
        if not passed and status not in ERROR_MESSAGES:
            self._report(status, token, "the row was drawn again with the reference")
            status, token = self._draw_again(row)
        if status != Status.OK:
            raise RowError(ERROR_MESSAGES[status])
        return token

    def drafted_token(self, row: int) -> int | None:
        """A draft's token, or None, which ends that proposal."""
        passed, status, token = map(int, self._read(row))
        if not passed and status not in ERROR_MESSAGES:
            self._report(status, token, "that draft ends there")
        return token if passed else None

    def _report(self, status: int, token: int, remedy: str) -> None:
        self._gate.stats.illegal_ids += 1
        fault = f"token id {token}" if status == Status.OK else f"no token (status {status})"
        warn(f"the {self._gate.backend} sampler returned {fault}; {remedy}")

    def _draw_again(self, row: int) -> tuple[int, int]:
        one = slice(row, row + 1)
        bitmask = None if self._bitmask is None else self._bitmask[one]
        again = sample(
            self._logits[one], self._rows.part(one), bitmask=bitmask, backend="reference"
        )
        return int(again.status), int(again.token_ids)
