"""Attention over a paged cache, for the new tokens of many sequences in one flat row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.blocks import BLOCK_TOKENS

QUERIES_AT_ONCE = 128  # bounds the scores held for a long prompt


class LayerShape(NamedTuple):
    heads: int  # of keys and values
    key_size: int
    value_size: int

    @property
    def numbers_per_token(self) -> int:
        return self.heads * (self.key_size + self.value_size)


@dataclass(frozen=True)
class Feed:
    """One sequence's part of a forward pass."""

    token_ids: Sequence[int]
    start: int  # the first token's position; the cache holds all earlier ones
    blocks: Sequence[int]  # the sequence's cache blocks, in order
    drawn: int = 0  # logits are wanted for this many last tokens
    scored: range = range(0)  # and, apart from those, at these positions
    drafted: Tensor | None = None  # ids that follow token_ids, and passed the gate on the device

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids) + (0 if self.drafted is None else len(self.drafted))


class Cache:
    """Keys and values by layer and slot. It starts uninitialised, since no slot is read unwritten.

    So on a CPU, only the blocks that get used take memory.
    """

    def __init__(
        self, shapes: Sequence[LayerShape], blocks: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        def allocate(heads: int, size: int) -> Tensor:
            return torch.empty(blocks * BLOCK_TOKENS, heads, size, dtype=dtype, device=device)

        self.keys = [allocate(shape.heads, shape.key_size) for shape in shapes]
        self.values = [allocate(shape.heads, shape.value_size) for shape in shapes]


class _Tile(NamedTuple):
    rows: slice  # of the flat row
    slots: Tensor  # of the keys that these queries may see
    hidden: Tensor | None  # [queries, keys]: true where a query must not see a key


class PagedAttention:
    """Serves the layers of one forward pass, in the order in which they call it."""

    def __init__(self, cache: Cache, feeds: Sequence[Feed], device: torch.device) -> None:
        self._layers = zip(cache.keys, cache.values, strict=True)
        self._feeds = feeds
        self._slots = [_slots(feed).to(device, non_blocking=True) for feed in feeds]
        new = [slots[feed.start :] for feed, slots in zip(feeds, self._slots, strict=True)]
        self._new_slots = torch.cat(new)
        self._tiles_by_window: dict[int | None, list[_Tile]] = {}

    def __call__(
        self,
        module: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        **harmless: Any,  # the probe refuses a model that passes anything else that matters
    ) -> Tensor:
        """Takes [1, heads, tokens, size], and returns [1, tokens, heads, size]."""
        keys, values = next(self._layers)
        # A hidden key's score is overwritten, but a hidden value is multiplied by 0, which keeps a
        # NaN. So a bad value's NaN moves to its key, and spoils only the queries that may see it.
        key = key + (value * 0).sum(-1, keepdim=True)
        keys[self._new_slots] = key[0].transpose(0, 1).to(keys.dtype)
        values[self._new_slots] = value[0].transpose(0, 1).nan_to_num(0, 0, 0).to(values.dtype)

        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        queries = (query[0] * scale).to(keys.dtype)
        if sliding_window not in self._tiles_by_window:
            self._tiles_by_window[sliding_window] = self._tiles(sliding_window)
        tiles = self._tiles_by_window[sliding_window]
        results = [_attend(queries[:, tile.rows], keys, values, tile, softcap) for tile in tiles]
        return torch.cat(results)[None]

    def _tiles(self, window: int | None) -> list[_Tile]:
        tiles, row = [], 0
        for feed, slots in zip(self._feeds, self._slots, strict=True):
            reach = window or feed.end
            for start in range(feed.start, feed.end, QUERIES_AT_ONCE):
                end = min(start + QUERIES_AT_ONCE, feed.end)
                oldest = max(0, start - reach + 1)
                hidden = None
                if end - start > 1:
                    seen = torch.arange(oldest, end, device=slots.device)
                    distance = seen[start - oldest :, None] - seen
                    hidden = (distance < 0) | (distance >= reach)
                tiles.append(_Tile(slice(row, row + end - start), slots[oldest:end], hidden))
                row += end - start
        return tiles


def _slots(feed: Feed) -> Tensor:
    """Where the cache keeps each of a sequence's positions."""
    first_slots = torch.tensor(feed.blocks)[:, None] * BLOCK_TOKENS
    return (first_slots + torch.arange(BLOCK_TOKENS)).flatten()[: feed.end]


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, tile: _Tile, softcap: float | None
) -> Tensor:
    heads, count, size = queries.shape
    grouped = queries.reshape(keys.shape[1], -1, size)  # query heads that share a key head
    scores = (grouped @ keys.index_select(0, tile.slots).permute(1, 2, 0)).float()
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if tile.hidden is not None:
        scores.view(heads, count, -1).masked_fill_(tile.hidden, -torch.inf)
    weights = scores.softmax(-1).to(values.dtype)
    mixed = weights @ values.index_select(0, tile.slots).transpose(0, 1)
    return mixed.view(heads, count, -1).transpose(0, 1)
