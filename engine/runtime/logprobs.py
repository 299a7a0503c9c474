"""Logprobs: the log-softmax of raw logits, before masks, penalties and temperature."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from engine.outputs import Logprob, Logprobs
from engine.sampling.candidates import first_ids
from engine.sampling.gate import ERROR_MESSAGES, RowError
from engine.sampling.output import Status
from engine.sampling.readback import Readback
from engine.system.threads import torch_threads, usable_threads
from engine.text.detokenizer import Vocabulary

ROWS_AT_ONCE = 8  # bounds the temporaries of a long prompt
ROWS_A_THREAD = 16  # fewer take less time than starting one


class PendingLogprobs:
    """Each row's chosen token and its `count` best, found on the device for a later read."""

    def __init__(self, logits: Tensor, chosen: Tensor, count: int, readback: Readback) -> None:
        self._logits, self._chosen, self._count = logits, chosen, count
        parts = logits.split(ROWS_AT_ONCE), chosen.split(ROWS_AT_ONCE)
        # torch may be held to one thread here, so a long prompt's parts are shared out whole.
        threads = min(usable_threads(), len(logits) // ROWS_A_THREAD) if logits.is_cpu else 1
        if threads > 1:
            with ThreadPoolExecutor(threads) as pool:
                tables = list(pool.map(torch_threads(is_serial=True)(self._table), *parts))
        else:
            tables = list(map(self._table, *parts))
        self._read = readback.add(torch.cat(tables))

    def read(self, vocabulary: Vocabulary, emitted: list[int] | None = None) -> Iterator[Logprobs]:
        """Those of all rows, or of the tokens that the first rows emitted."""
        for row in range(len(self._logits if emitted is None else emitted)):
            rank, *pairs = self._read(row)
            if emitted and pairs[0] != emitted[row]:  # the gate drew this row again
                own = self._chosen.new_tensor([emitted[row]])
                rank, *pairs = self._table(self._logits[row : row + 1], own)[0].tolist()
            token_ids, values = [int(token) for token in pairs[::2]], pairs[1::2]
            if math.isnan(values[0]):
                raise RowError(ERROR_MESSAGES[Status.BAD_LOGITS])
            ranks = [int(rank), *range(1, len(token_ids))]
            yield {
                token: Logprob(value, rank, vocabulary.spell(token))
                for token, value, rank in zip(token_ids, values, ranks, strict=True)
            }

    def _table(self, logits: Tensor, chosen: Tensor) -> Tensor:
        """The chosen token's rank in the sampler's order, then pairs of an id and its logprob."""
        logits, ids = logits.float(), chosen[:, None]
        own = logits.gather(1, ids)
        has_lower_id = torch.arange(logits.shape[1], device=logits.device) < ids
        ranks = 1 + torch.where(has_lower_id, logits >= own, logits > own).sum(1, keepdim=True)
        if self._count:
            ids = torch.cat([ids, first_ids(logits, self._count)], dim=1)
        pairs = torch.stack([ids.double(), logits.log_softmax(1).gather(1, ids).double()], dim=2)
        return torch.cat([ranks.double(), pairs.flatten(1)], dim=1)
