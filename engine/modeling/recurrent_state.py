"""The state of convolutions and recurrences: a slot for each sequence, and for each snapshot.

A recurrence cannot be undone, so a slot's matrices only ever take in tokens that are settled. The
inputs of drafted tokens go to a ring, and the next pass replays those that were accepted. That is
the same float32 arithmetic, token by token, so no chunking or draft changes a bit.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from engine.modeling.cache_spec import CacheSize, StateShape
from engine.modeling.forward_batch import ForwardBatch, SequenceChunk, StateSpan
from engine.system.pages import fresh_pages


class RecurrentState:
    """It starts uninitialised. At position 0, a pass takes zeros in place of what a slot holds."""

    def __init__(self, shape: StateShape, size: CacheSize, device: torch.device) -> None:
        self.lookahead, self._has_slots = size.lookahead, size.state_slots > 0
        whole = size.state_slots, shape.slot_bytes(size.lookahead) // 4
        if device.type == "cpu":
            count = whole[0] * whole[1]
            self.slots = fresh_pages(4 * max(count, 1)).view(torch.float32)[:count].view(whole)
        else:
            self.slots = torch.empty(whole, dtype=torch.float32, device=device)
        self.matrices = self.slots[:, : shape.matrix_numbers]
        # [slots, rows, width]: a token's inputs are in row position % rows.
        ring = shape.input_rows(size.lookahead), shape.input_width
        self.inputs: Tensor = self.slots[:, shape.matrix_numbers :].unflatten(1, ring)

    def restore(self, chunks: Sequence[SequenceChunk]) -> None:
        for span in self._spans(chunks):
            if span.restore is not None:
                self.slots[span.slot].copy_(self.slots[span.restore])

    def snapshot(self, chunks: Sequence[SequenceChunk]) -> None:
        for span in self._spans(chunks):
            if span.snapshot is not None:
                self.slots[span.snapshot].copy_(self.slots[span.slot])

    def _spans(self, chunks: Sequence[SequenceChunk]) -> list[StateSpan]:
        return [chunk.state for chunk in chunks if chunk.state] if self._has_slots else []


class ChunkInputs(NamedTuple):
    span: StateSpan
    start: int
    earlier: Tensor  # the inputs just before the chunk
    own: Tensor


def with_earlier_inputs(
    batch: ForwardBatch, x: Tensor, rings: Tensor, history: int | None = None
) -> Iterator[ChunkInputs]:
    """Each chunk's rows of x, after `history` earlier ones, or with None those to replay.

    It also keeps what the next pass may need. This specifies the ring for the other backends.
    """
    rows, sizes = rings.shape[1], [chunk.end - chunk.start for chunk in batch.chunks]
    for chunk, own in zip(batch.chunks, x.split(sizes), strict=True):
        span, start = chunk.state, chunk.start
        assert span and chunk.end - span.settled + (history or 0) <= rows
        ring, first = rings[span.slot], span.since if history is None else max(0, start - history)
        earlier = ring[torch.arange(first, start, device=x.device) % rows]
        kept = max(start, span.settled - (history or 0))
        ring[torch.arange(kept, chunk.end, device=x.device) % rows] = own[kept - start :]
        yield ChunkInputs(span, start, earlier, own)
