"""The paged KV cache, and attention over it in plain torch, which specifies every other form.

A block holds the keys and values of BLOCK_SIZE tokens, and a slot those of one.
scheduling/block_manager.py decides which sequence has which blocks.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from engine.modeling.cache_spec import AttentionParams, CacheSize, CacheSpec
from engine.modeling.forward_batch import BLOCK_SIZE, ForwardBatch
from engine.modeling.recurrent_state import RecurrentState

QUERIES_AT_ONCE = 128  # bounds the scores held for a long prompt


class KVCache(Protocol):
    """It starts uninitialised, so no result may depend on an unwritten slot, or on one that every
    window has passed. A NaN in a token's key or value spoils only the queries that may see it."""

    state: RecurrentState
    hidden_states: Tensor

    def attend(
        self,
        layer: int,
        batch: ForwardBatch,
        qkv: Sequence[Tensor],
        params: AttentionParams,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Stores the keys and values, and attends. Each tensor is [tokens, heads, size].

        With a query alone, it reads what an earlier call has stored.
        """

    def copy_block(self, source: int, target: int) -> None:
        """In every layer, so only where all keep every token. No draft head reads the copy."""


def hidden_states_for(
    spec: CacheSpec, size: CacheSize, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A row for each slot, and a last one of zeros, which stands before a text's first token."""
    states = torch.empty(size.blocks * BLOCK_SIZE + 1, spec.hidden_size, dtype=dtype, device=device)
    states[-1].zero_()
    return states


class TorchKVCache:
    """Each layer's keys and values as [slots, heads, size]. It attends a sequence at a time."""

    def __init__(
        self,
        spec: CacheSpec,
        size: CacheSize,
        dtype: torch.dtype,
        device: torch.device,
        arithmetic: torch.dtype | None = None,
    ) -> None:
        self._arithmetic = arithmetic or dtype
        self.size, self.state = size, RecurrentState(spec.state, size, device)
        self.hidden_states = hidden_states_for(spec, size, dtype, device)
        self.keys, self.values = list[Tensor](), list[Tensor]()
        for layer in spec.layers:
            rows = size.blocks_of(layer.has_window) * BLOCK_SIZE, layer.shape.heads
            self.keys.append(torch.empty(*rows, layer.shape.key_size, dtype=dtype, device=device))
            self.values.append(self.keys[-1].new_empty(*rows, layer.shape.value_size))

    def attend(
        self,
        layer: int,
        batch: ForwardBatch,
        qkv: Sequence[Tensor],
        params: AttentionParams,
        sinks: Tensor | None = None,
    ) -> Tensor:
        keys, values, batch = self.keys[layer], self.values[layer], batch.within(params.window)
        query, own = qkv[0].to(self._arithmetic), [each.to(keys.dtype) for each in qkv[1:]]
        if own:
            # A hidden key's score is overwritten, but a hidden value is multiplied by 0, which
            # keeps a NaN. So a bad value's NaN moves to its key.
            key, value = own
            keys[batch.slot_mapping] = key + (value * 0).sum(-1, keepdim=True)
            values[batch.slot_mapping] = value.nan_to_num(0, 0, 0)

        queries = query * params.scale
        results = [
            _attend(queries[rows], keys[slots], values[slots], hidden, params.softcap, sinks)
            for rows, slots, hidden in _tiles(batch, params.window)
        ]
        return torch.cat(results)

    def copy_block(self, source: int, target: int) -> None:
        for slots in (*self.keys, *self.values):
            blocks = slots.view(-1, BLOCK_SIZE, *slots.shape[1:])
            blocks[target] = blocks[source]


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
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    hidden: Tensor,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    count, heads, size = queries.shape
    keys, values = keys.to(queries.dtype), values.to(queries.dtype)
    grouped = queries.transpose(0, 1).reshape(keys.shape[1], -1, size)  # by the key head they share
    scores = (grouped @ keys.permute(1, 2, 0)).float()
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores.view(heads, count, -1).masked_fill_(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.repeat_interleave(count).view(len(scores), -1, 1)], 2)
    mixed = scores.softmax(-1)[..., : len(keys)].to(values.dtype) @ values.transpose(0, 1)
    return mixed.view(heads, count, -1).transpose(0, 1)
