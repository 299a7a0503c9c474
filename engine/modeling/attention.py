"""Attention over a paged cache: what every form of it does, and the reference in plain torch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from engine.modeling.forward_batch import ForwardBatch
from engine.scheduling.block_manager import BLOCK_SIZE

QUERIES_AT_ONCE = 128  # bounds the scores held for a long prompt


class KVShape(NamedTuple):
    heads: int  # of keys and values
    key_size: int
    value_size: int

    @property
    def numbers_per_token(self) -> int:
        return self.heads * (self.key_size + self.value_size)


class AttentionParams(NamedTuple):
    """How a layer scores a key."""

    scale: float
    window: int | None = None  # a query sees this many keys at most, its own included
    softcap: float | None = None


class Attention(Protocol):
    """Owns a model's cache. It starts uninitialised, so no result may depend on an unwritten slot.

    A NaN in a token's key or value spoils only the queries that may see that token.
    """

    def __call__(
        self,
        layer: int,
        batch: ForwardBatch,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
    ) -> Tensor:
        """Stores the keys and values, and attends. All four tensors are [tokens, heads, size]."""


class SlotCache:
    """Keys and values for each layer, as [slots, heads, size]."""

    def __init__(
        self, shapes: Sequence[KVShape], blocks: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        def allocate(heads: int, size: int) -> Tensor:
            return torch.empty(blocks * BLOCK_SIZE, heads, size, dtype=dtype, device=device)

        self.keys = [allocate(shape.heads, shape.key_size) for shape in shapes]
        self.values = [allocate(shape.heads, shape.value_size) for shape in shapes]


class ReferenceAttention(SlotCache):
    """One sequence at a time, on any device."""

    def __call__(
        self,
        layer: int,
        batch: ForwardBatch,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
    ) -> Tensor:
        keys, values = self.keys[layer], self.values[layer]
        # A hidden key's score is overwritten, but a hidden value is multiplied by 0, which keeps a
        # NaN. So a bad value's NaN moves to its key, and spoils only the queries that may see it.
        keys[batch.slot_mapping] = (key + (value * 0).sum(-1, keepdim=True)).to(keys.dtype)
        values[batch.slot_mapping] = value.nan_to_num(0, 0, 0).to(values.dtype)

        queries = (query * params.scale).to(keys.dtype)
        results = [
            _attend(queries[rows], keys[slot_mapping], values[slot_mapping], hidden, params.softcap)
            for rows, slot_mapping, hidden in _tiles(batch, params.window)
        ]
        return torch.cat(results)


def _tiles(batch: ForwardBatch, window: int | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some queries' rows, the slots of the keys that they may see, and which each must not."""
    row = 0
    for chunk, table in zip(batch.chunks, batch.block_table_starts, strict=True):
        reach = window or chunk.end
        for start in range(chunk.start, chunk.end, QUERIES_AT_ONCE):
            end = min(start + QUERIES_AT_ONCE, chunk.end)
            seen = torch.arange(max(0, start - reach + 1), end, device=table.device)
            blocks = batch.block_tables[table + seen // BLOCK_SIZE]
            distance = seen[start - end :, None] - seen
            hidden = (distance < 0) | (distance >= reach)
            yield slice(row, row + end - start), blocks * BLOCK_SIZE + seen % BLOCK_SIZE, hidden
            row += end - start


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, softcap: float | None
) -> Tensor:
    count, heads, size = queries.shape
    grouped = queries.transpose(0, 1).reshape(keys.shape[1], -1, size)  # by the key head they share
    scores = (grouped @ keys.permute(1, 2, 0)).float()
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores.view(heads, count, -1).masked_fill_(hidden, -torch.inf)
    mixed = scores.softmax(-1).to(values.dtype) @ values.transpose(0, 1)
    return mixed.view(heads, count, -1).transpose(0, 1)
