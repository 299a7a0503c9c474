"""The sampler's view of the running sequences. Histories stay on the device from step to step."""

from typing import Protocol

import torch
from torch import Tensor

from engine.options.sampling import SamplingParams
from engine.sampling.batch import SamplingBatch
from engine.sampling.packing import as_longs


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
        self._held: dict[Running, int] = {}  # in order of place: its tokens that the history has

    @property
    def keeps_history(self) -> bool:
        return self._batch.keeps_history

    def update(self, sequences: list[Running], lookahead: int) -> None:
        """Sends only the tokens that the device lacks, and leaves room for `lookahead` drafted."""
        if sequences != list(self._held):
            self._regroup(sequences)
        places: list[int] = []
        columns: list[int] = []
        token_ids: list[int] = []
        for place, sequence in enumerate(sequences):
            if sequence.params.has_penalty:
                start, end = self._held[sequence], len(sequence.token_ids)
                places += [place] * (end - start)
                columns += range(start, end)
                token_ids += sequence.token_ids[start:]
                self._held[sequence] = end
        if not self._batch.keeps_history:
            return
        needed = max(len(sequence.token_ids) for sequence in sequences) + lookahead
        if (missing := needed - self._batch.history.shape[1]) > 0:
            self._batch.history = torch.nn.functional.pad(self._batch.history, (0, missing + 256))
        rows, columns_there, ids = as_longs(places + columns + token_ids, self._device).view(3, -1)
        self._batch.history[rows, columns_there] = ids.int()

    def rows(self, rows: list[tuple[int, int]]) -> SamplingBatch:
        """A row for each (place, count): the token after that many drafted ones.

        Draft and target make their rows here, and so share their settings and noise.
        """
        generated = [len(each.token_ids) - len(each.prompt_ids) for each in self._held]
        return self._batch.select(
            as_longs((place for place, _ in rows), self._device),
            as_longs((generated[place] + count for place, count in rows), self._device),
        )

    def write_drafted(self, rows: SamplingBatch, token_ids: Tensor) -> None:
        """Puts each row's token where the next row will see it. A later `update` overwrites it."""
        if rows.keeps_history:
            ends = rows.prompt_lengths[rows.sequences] + rows.output_lengths
            rows.history[rows.sequences, ends] = token_ids.int()

    def _regroup(self, sequences: list[Running]) -> None:
        old_places = {sequence: place for place, sequence in enumerate(self._held)}
        batch = SamplingBatch((x.params for x in sequences), device=self._device, _history_room=0)
        batch.prompt_lengths = as_longs((len(each.prompt_ids) for each in sequences), self._device)
        if batch.keeps_history and self._batch.keeps_history:
            # A newcomer starts from a copy of any row, and holds none of it.
            sources = as_longs((old_places.get(each, 0) for each in sequences), self._device)
            batch.history = self._batch.history[sources]
        self._batch = batch
        self._held = {sequence: self._held.get(sequence, 0) for sequence in sequences}
