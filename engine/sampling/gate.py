"""The gate: no id reaches an embedding unless its status is OK and it is inside the vocabulary.

Prompts pass through `check_ids`, and sampled or drafted tokens through `SampledTokens`.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from engine.errors import InputError, warn
from engine.outputs import Stats
from engine.sampling.batch import SamplingBatch
from engine.sampling.output import Status
from engine.sampling.readback import Readback
from engine.sampling.sampler import sample

_OK = int(Status.OK)  # an enum is slow to look up
ERROR_MESSAGES: dict[int, str] = {
    Status.BAD_LOGITS: "BAD_LOGITS: the model's logits hold a NaN or +inf",
    Status.NO_CANDIDATE: "NO_CANDIDATE: every token is masked or has a logit of -inf",
}


class RowError(Exception):
    """A row has no token, for a cause in its own logits or settings."""


def first_illegal(token_ids: Collection[int], vocab_size: int) -> int | None:
    if 0 <= min(token_ids, default=0) <= max(token_ids, default=0) < vocab_size:
        return None
    return next(token for token in token_ids if not 0 <= token < vocab_size)


def check_ids(token_ids: Collection[int], source: str, vocab_size: int) -> None:
    if (token := first_illegal(token_ids, vocab_size)) is not None:
        raise InputError(f"{source} has token id {token}, outside 0 to {vocab_size - 1}")


def passes(token_ids: Tensor, status: Tensor, vocab_size: int) -> Tensor:
    """Whether each drawn id may reach an embedding. It stays on the ids' device."""
    return (status == _OK) & (token_ids >= 0) & (token_ids < vocab_size)


@dataclass(frozen=True)
class Gate:
    """What `SampledTokens` needs: the sampler, its vocabulary, and where faults are counted."""

    backend: str
    vocab_size: int
    stats: Stats


class SampledTokens:
    """One sampler call, and the engine's only way to one.

    `token_ids` is as the sampler left it. The host judges a row when it reads it, so an unread one
    may hold anything.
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
        self._vocab_size = vocab_size
        self.token_ids, self._status = sample(logits, rows, bitmask=bitmask, backend=gate.backend)
        self._read_ids, self._read_status = readback.add(self.token_ids), readback.add(self._status)

    @cached_property
    def _ids_read(self) -> list[int]:
        return self._read_ids()

    @cached_property
    def _status_read(self) -> list[int]:
        return self._read_status()

    @cached_property
    def passed(self) -> Tensor:
        return passes(self.token_ids, self._status, self._vocab_size)

    @cached_property
    def safe_ids(self) -> Tensor:
        """On the device, with a 0 in place of each id that did not pass."""
        return self.token_ids * self.passed

    def token(self, row: int) -> int:
        """The target's token. A backend's fault is mended; the row's own raises RowError."""
        status, token, is_fault = self._judge(row, "the row was drawn again with the reference")
        if is_fault:
            status, token = self._draw_again(row)
            self.passed[row], self.safe_ids[row] = status == _OK, token
        if status != _OK:
            raise RowError(ERROR_MESSAGES[status])
        return token

    def drafted_token(self, row: int) -> int | None:
        """A draft's token, or None, which ends that proposal."""
        status, token, is_fault = self._judge(row, "that draft ends there")
        return None if is_fault or status != _OK else token

    def _judge(self, row: int, remedy: str) -> tuple[int, int, bool]:
        """Its status and id, and whether the sampler is at fault. A failed row must have id 0."""
        status, token = self._status_read[row], self._ids_read[row]
        passed = status == _OK and 0 <= token < self._vocab_size
        if is_fault := not passed and (status not in ERROR_MESSAGES or token != 0):
            self._gate.stats.illegal_ids += 1
            is_known = status == _OK or status in ERROR_MESSAGES
            fault = f"token id {token}" if is_known else f"no token (status {status})"
            warn(f"the {self._gate.backend} sampler returned {fault}; {remedy}")
        return status, token, is_fault

    def _draw_again(self, row: int) -> tuple[int, int]:
        one = slice(row, row + 1)
        bitmask = None if self._bitmask is None else self._bitmask[one]
        again = sample(
            self._logits[one], self._rows.part(one), bitmask=bitmask, backend="reference"
        )
        return int(again.status), int(again.token_ids)
