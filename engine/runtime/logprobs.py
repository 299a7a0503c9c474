"""A step's logprobs: found on the device for all rows at once, and read with its tokens."""

import math
from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor

from engine.modeling.logprobs import LogprobTable
from engine.outputs import Logprob, Logprobs
from engine.sampling.gate import ERROR_MESSAGES, RowError
from engine.sampling.output import Status
from engine.sampling.packing import as_longs
from engine.sampling.readback import Read, Readback
from engine.text.detokenizer import Vocabulary

FEW = 31  # rows that want up to this many share a table; beyond it, those within a factor of two


class StepLogprobs:
    def __init__(self, logits: Tensor, table: LogprobTable, vocabulary: Vocabulary) -> None:
        self._logits, self._table, self._spell = logits, table, vocabulary.spell
        self._lines: dict[int, tuple[Read, int]] = {}  # by row of the logits

    def queue(self, counts: dict[int, int], token_ids: Tensor, readback: Readback) -> None:
        """For these rows, each with its count of the best. `token_ids` has one for every row."""
        groups = defaultdict[int, list[int]](list)
        for row, count in counts.items():
            groups[(count | FEW).bit_length()].append(row)
        for rows in groups.values():
            most = min(max(counts[row] for row in rows), self._logits.shape[1])
            there = as_longs(rows, token_ids.device)
            read = readback.add(self._table(self._logits, there, token_ids[there], most))
            self._lines |= {row: (read, line) for line, row in enumerate(rows)}

    def read(self, first: int, token_ids: Iterable[int], count: int, into: list[Logprobs]) -> None:
        """Those of these tokens, in the rows from `first` on. A NaN raises RowError."""
        for row, token in enumerate(token_ids, first):
            read, place = self._lines[row]
            line = read()[place]
            if line[1] != token:  # the gate drew this row again
                one = as_longs([row, token], self._logits.device)
                most = (len(line) - 3) // 2
                (line,) = self._table(self._logits, one[:1], one[1:], most).tolist()
            if math.isnan(line[2]):
                raise RowError(ERROR_MESSAGES[Status.BAD_LOGITS])
            found = {token: Logprob(line[2], int(line[0]), self._spell(token))}
            for rank, at in enumerate(range(3, min(len(line), 3 + 2 * count), 2), 1):
                best = int(line[at])
                found[best] = Logprob(line[at + 1], rank, self._spell(best))
            into.append(found)
