"""What one forward pass computes: the new tokens of many sequences, in one flat row."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from engine.sampling.gate import first_illegal
from engine.sampling.packing import as_tensor
from engine.scheduling.block_manager import BLOCK_TOKENS, blocks_for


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
        drafted = 0 if self.drafted is None else self.drafted.numel()
        return self.start + len(self.token_ids) + drafted


class Layout(NamedTuple):
    """Feeds as contiguous int64 tensors on the model's device."""

    feeds: Sequence[Feed]
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: where the cache keeps each, as block * BLOCK_TOKENS + offset
    firsts: Tensor  # [feeds + 1]: feed i has the tokens from firsts[i] up to firsts[i + 1]
    wanted: Tensor  # the tokens that get logits: all feeds' drawn ones, then their scored ones
    table_starts: Tensor  # [feeds]: where each feed's blocks start in `tables`
    tables: Tensor  # the blocks of one feed after another

    @classmethod
    def of(cls, feeds: Sequence[Feed], vocab_size: int, device: torch.device) -> Self:
        parts = _numbers(feeds, vocab_size)
        joined = as_tensor(sum(parts, array("q")), torch.int64, device)  # one copy to a GPU
        layout = cls(feeds, *joined.split_with_sizes([len(part) for part in parts]))
        _write_drafted(layout.token_ids, feeds)
        return layout


def _numbers(feeds: Sequence[Feed], vocab_size: int) -> list["array[int]"]:
    """What a layout's tensors hold, in its order, with a 0 in place of each drafted id."""
    ids, positions, slots, firsts, drawn, scored, starts, tables = (array("q") for _ in range(8))
    for feed in feeds:
        # Every id has passed the gate by now. This is the only way to an embedding, so make sure.
        if (illegal := first_illegal(feed.token_ids, vocab_size)) is not None:
            raise RuntimeError(f"token id {illegal} got past the gate")
        first, own, blocks = len(ids), range(feed.start, feed.end), feed.blocks
        firsts.append(first)
        ids.extend([*feed.token_ids, *[0] * (len(own) - len(feed.token_ids))])
        positions.extend(own)
        slots.extend([blocks[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS for at in own])
        drawn.extend(range(len(ids) - feed.drawn, len(ids)))
        scored.extend([first + position - own.start for position in feed.scored])
        starts.append(len(tables))
        tables.extend(blocks[: blocks_for(own.stop)])
    firsts.append(len(ids))
    return [ids, positions, slots, firsts, drawn + scored, starts, tables]


def _write_drafted(token_ids: Tensor, feeds: Sequence[Feed]) -> None:
    places, drafted, end = array("q"), [], 0
    for feed in feeds:
        start, end = end + len(feed.token_ids), end + feed.end - feed.start
        if feed.drafted is not None:
            places.extend(range(start, end))
            drafted.append(feed.drafted)
    if places:
        indices = as_tensor(places, torch.int64, token_ids.device)
        token_ids.index_copy_(0, indices, torch.cat(drafted))
