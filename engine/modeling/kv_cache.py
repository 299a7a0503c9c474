"""The paged KV cache, and attention over it in plain torch, which specifies every other form.

A block holds the keys and values of BLOCK_SIZE tokens, and a slot those of one.
scheduling/block_manager.py decides which sequence has which blocks.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from engine.modeling.forward_batch import BLOCK_SIZE, ForwardBatch

QUERIES_AT_ONCE = 128  # bounds the scores held for a long prompt


class KVShape(NamedTuple):
    """What one layer stores for each token."""

    heads: int
    key_size: int
    value_size: int

    @property
    def numbers_per_token(self) -> int:
        return self.heads * (self.key_size + self.value_size)


class AttentionParams(NamedTuple):
    scale: float
    window: int | None = None  # a query sees this many keys at most, its own included
    softcap: float | None = None


class AttentionLayer(NamedTuple):
    shape: KVShape
    group: int  # the query heads that share a key head
    params: AttentionParams


class KVCache(Protocol):
    """It starts uninitialised, so no result may depend on an unwritten slot.

    A NaN in a token's key or value spoils only the queries that may see that token.
    """

    def attend(
        self, layer: int, batch: ForwardBatch, qkv: Sequence[Tensor], params: AttentionParams
    ) -> Tensor:
        """Stores the keys and values, and attends. Each tensor is [tokens, heads, size]."""


class TorchKVCache:
    """Each layer's keys and values as [slots, heads, size]. It attends a sequence at a time."""

    def __init__(
        self, shapes: Sequence[KVShape], blocks: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        def allocate(heads: int, size: int) -> Tensor:
            return torch.empty(blocks * BLOCK_SIZE, heads, size, dtype=dtype, device=device)

        self.keys = [allocate(shape.heads, shape.key_size) for shape in shapes]
        self.values = [allocate(shape.heads, shape.value_size) for shape in shapes]

    def attend(
        self, layer: int, batch: ForwardBatch, qkv: Sequence[Tensor], params: AttentionParams
    ) -> Tensor:
        keys, values = self.keys[layer], self.values[layer]
        query, key, value = (each.to(keys.dtype) for each in qkv)
        # A hidden key's score is overwritten, but a hidden value is multiplied by 0, which keeps a
        # NaN. So a bad value's NaN moves to its key, and spoils only the queries that may see it.
        keys[batch.slot_mapping] = key + (value * 0).sum(-1, keepdim=True)
        values[batch.slot_mapping] = value.nan_to_num(0, 0, 0)

        queries = query * params.scale
        results = [
            _attend(queries[rows], keys[slots], values[slots], hidden, params.softcap)
            for rows, slots, hidden in _tiles(batch, params.window)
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
