"""How large each part of the cache is. Only the layers with no window grow with a text."""

import sys
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from engine.modeling.cache_spec import CacheSize, CacheSpec
from engine.modeling.forward_batch import BLOCK_SIZE, StepSize, blocks_for
from engine.scheduling.block_manager import BlockManager
from engine.scheduling.block_pool import BlockPool
from engine.scheduling.bounded_caches import BoundedCache, DraftWindows, SlidingWindows, StateSlots
from engine.spec_decode.draft_model import RING_CHUNK_TOKENS


class CachedModel(NamedTuple):
    spec: CacheSpec
    number_bytes: int
    context: int

    @property
    def window(self) -> int:
        """0 unless a text can outgrow it."""
        return self.spec.window if self.spec.window < self.context else 0

    @property
    def is_bounded(self) -> bool:
        return bool(self.window or self.spec.has_state)

    def bytes_for(self, size: CacheSize) -> int:
        numbers = sum(self.spec.numbers_per_token(x) * size.blocks_of(x) for x in (False, True))
        state = size.state_slots * self.spec.state.slot_bytes(size.lookahead)
        return numbers * BLOCK_SIZE * self.number_bytes + state


NO_MODEL = CachedModel(CacheSpec([]), 0, 0)


@dataclass(frozen=True)
class CachePlan:
    target: CachedModel
    draft: CachedModel  # NO_MODEL, unless it has a cache of its own
    step: StepSize
    lookahead: int
    shares_prefixes: bool
    reserved: int  # of the lookahead, for every sequence; the rest takes what is free
    tokens: int = 0  # kv_cache_tokens
    sequences: int = 1  # that the windows and the recurrent state have room for
    kept_bytes: int = 0  # for more of those, which the prefix cache keeps

    @property
    def useful_tokens(self) -> int:
        return self.step.sequences * blocks_for(self.target.context) * BLOCK_SIZE

    def with_sequences_for(self, budget: int) -> Self:
        """As many as leave half of the budget for the layers that keep every token."""
        whole = replace(self, tokens=self.useful_tokens)
        bounded = budget // 2 if self._grows else budget

        def bytes_for(count: int) -> int:
            return replace(whole, sequences=count)._bytes(blocks=0)

        count = bisect_right(
            range(1, min(self.step.sequences, sys.maxsize // 2) + 1), bounded, key=bytes_for
        )
        return replace(self, sequences=max(1, count))

    def keeping_more(self, budget: int) -> Self:
        """With what the budget has left, up to the size of the layers that keep every token."""
        spec, left = self.target.spec, max(0, budget - self.bytes)
        numbers = spec.numbers_per_token(False) or spec.numbers_per_token(True)
        most = self.tokens * numbers * self.target.number_bytes
        return replace(self, kept_bytes=min(left, most) if self.shares_prefixes else 0)

    def most_tokens(self, budget: int, limit: int) -> int:
        counts = range(1, min(blocks_for(limit), sys.maxsize // 2) + 1)
        blocks = bisect_right(
            counts, budget, key=lambda n: replace(self, tokens=n * BLOCK_SIZE).bytes
        )
        return min(limit, blocks * BLOCK_SIZE)

    @property
    def bytes(self) -> int:
        return self._bytes(self._blocks)

    @property
    def longest_text(self) -> int:
        least = self._one_window(self.reserved)
        has_whole_window = self._window_blocks >= least or not self.target.window
        return self.target.context if has_whole_window and not self._grows else self.tokens

    @property
    def target_size(self) -> CacheSize:
        slots = self.sequences + self._snapshots if self.target.spec.has_state else 0
        return CacheSize(self._blocks, self._window_blocks, slots, self.lookahead)

    @property
    def draft_size(self) -> CacheSize:
        slots = self.sequences if self.draft.spec.has_state else 0
        rings = min(self.sequences * self._ring, max(self._ring, blocks_for(self.tokens)))
        return CacheSize(self._blocks, rings, slots, self.lookahead)

    def block_manager(
        self, spare_tokens: int | None, copy_block: Callable[[int, int], None]
    ) -> BlockManager:
        """`spare_tokens` of finished texts may take more memory, or with None all of it."""
        spare = blocks_for(spare_tokens or self.tokens)
        bounded: list[BoundedCache] = []
        if window := self.target.window:
            pool = BlockPool(self._window_blocks, spare + blocks_for(window))
            bounded.append(SlidingWindows(window, pool))
        if self._ring:
            bounded.append(DraftWindows(self._ring, BlockPool(self.draft_size.window_blocks)))
        if any(have_state := (self.target.spec.has_state, self.draft.spec.has_state)):
            bounded.append(StateSlots(self.sequences, self._snapshots, *have_state))
        if not self._grows:  # only the prefix cache's entries take memory, so limit those
            spare = min(spare, self._window_blocks + blocks_for(self.target.context))
        return BlockManager(
            BlockPool(self._blocks, spare), bounded, self.shares_prefixes, copy_block
        )

    def _bytes(self, blocks: int) -> int:
        models = (self.target, self.target_size), (self.draft, self.draft_size)
        return sum(model.bytes_for(size._replace(blocks=blocks)) for model, size in models)

    @property
    def _grows(self) -> bool:
        layers = ((x, layer) for x in (self.target, self.draft) for layer in x.spec.layers)
        return any(not (model.window and layer.has_window) for model, layer in layers)

    @property
    def _blocks(self) -> int:
        return blocks_for(self.tokens if self._grows else self.useful_tokens)

    def _one_window(self, lookahead: int) -> int:
        """The most blocks that a sequence holds while it decodes."""
        return blocks_for(self.target.window) + blocks_for(BLOCK_SIZE + lookahead)

    @property
    def _window_blocks(self) -> int:
        """Each sequence's window, a step's new tokens, and two or more for the prefix cache."""
        if not self.target.window:
            return 0
        windows = self.sequences + 2 * self.shares_prefixes
        useful = windows * self._one_window(self.lookahead) + blocks_for(self.step.tokens)
        kept = self.kept_bytes // self.target.bytes_for(CacheSize(0, window_blocks=1))
        return min(useful + kept, blocks_for(self.tokens))

    @property
    def _ring(self) -> int:
        if not self.draft.window:
            return 0
        tokens = self.draft.window + RING_CHUNK_TOKENS + self.lookahead
        return min(blocks_for(tokens) + 1, blocks_for(self.target.context))

    @property
    def _snapshots(self) -> int:
        """Labels share their prompt even with no prefix cache."""
        if not self.target.spec.has_state:
            return 0
        kept = self.kept_bytes // self.target.spec.state.slot_bytes(self.lookahead)
        return 2 + self.sequences // 8 + min(kept, self._blocks)
