"""The sampler's view of the running sequences. Histories stay on the device from step to step."""

from array import array
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from engine.options.sampling import SamplingParams
from engine.sampling.batch import SamplingBatch
from engine.sampling.packing import PackedRow, as_longs, as_tensor


class Running(Protocol):
    """What is read of a sequence."""

    params: SamplingParams
    prompt_ids: list[int]
    token_ids: list[int]  # the prompt, then the output


class RunningBatch:
    """A sequence's place is its index in the last `update`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._batch = SamplingBatch([], device=device)
        self._rows: dict[Running, PackedRow] = {}  # in order of place
        self._held: dict[Running, int] = {}  # of those with a penalty, the tokens in the history
        self._generated: list[int] = []

    @property
    def keeps_history(self) -> bool:
        return self._batch.keeps_history

    def update(self, sequences: Sequence[Running], lookahead: int) -> None:
        """Sends only the tokens that the device lacks, and leaves room for `lookahead` drafted."""
        if list(sequences) != list(self._rows):
            self._regroup(sequences)
        self._generated = [len(each.token_ids) - len(each.prompt_ids) for each in sequences]
        if not self._batch.keeps_history:
            return
        needed = max(len(sequence.token_ids) for sequence in sequences) + lookahead
        if (missing := needed - self._batch.history.shape[1]) > 0:
            self._batch.history = torch.nn.functional.pad(self._batch.history, (0, missing + 256))
        places, columns, token_ids = array("i"), array("i"), array("i")
        for place, sequence in enumerate(sequences):
            if (start := self._held.get(sequence)) is not None:
                end = self._held[sequence] = len(sequence.token_ids)
                places.extend([place] * (end - start))
                columns.extend(range(start, end))
                token_ids.extend(sequence.token_ids[start:])
        sent = as_tensor(places + columns + token_ids, torch.int32, self._device).view(3, -1)
        self._batch.history[sent[0], sent[1]] = sent[2]

    def rows(self, rows: list[tuple[int, int]] | None = None) -> SamplingBatch:
        """A row for each (place, count): the token after that many drafted ones. By default, one
        for each sequence's next token.

        Draft and target make their rows here, and so share their settings and noise.
        """
        generated = self._generated
        if rows is None:
            both = [*range(len(generated)), *generated]
        else:
            both = [place for place, _ in rows] + [generated[place] + n for place, n in rows]
        return self._batch.select(*as_longs(both, self._device).view(2, len(both) // 2))

    def write_drafted(self, rows: SamplingBatch, token_ids: Tensor) -> None:
        """Puts each row's token where the next row will see it. A later `update` overwrites it."""
        if rows.keeps_history:
            ends = rows.prompt_lengths[rows.sequences] + rows.output_lengths
            rows.history[rows.sequences, ends] = token_ids.int()

    def _regroup(self, sequences: Sequence[Running]) -> None:
        rows = {each: self._rows.get(each) or PackedRow(each.params) for each in sequences}
        params, packed = [each.params for each in sequences], [*rows.values()]
        batch = SamplingBatch(params, device=self._device, _history_room=0, _packed=packed)
        if batch.keeps_history:
            batch.prompt_lengths = as_longs([len(x.prompt_ids) for x in sequences], self._device)
        if batch.keeps_history and self._batch.keeps_history:
            # A newcomer starts from a copy of any row, and holds none of it.
            old_places = {sequence: place for place, sequence in enumerate(self._rows)}
            sources = as_longs((old_places.get(each, 0) for each in sequences), self._device)
            batch.history = self._batch.history[sources]
        self._batch, self._rows = batch, rows
        self._held = {x: self._held.get(x, 0) for x, row in rows.items() if row.has_penalty}
