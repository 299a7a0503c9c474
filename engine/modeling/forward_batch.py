"""What one forward pass computes: the new tokens of many sequences, in one flat row."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from engine.sampling.gate import first_illegal
from engine.sampling.packing import as_tensor

BLOCK_SIZE = 16  # tokens in a block of the KV cache; CMakeLists.txt reads this line


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


@dataclass(frozen=True)
class SequenceChunk:
    """One sequence's part of a forward pass."""

    token_ids: Sequence[int]
    start: int  # the first token's position; the cache holds all earlier ones
    blocks: Sequence[int]  # the sequence's cache blocks, in order
    sampled: int = 0  # logits are wanted for this many last tokens
    scored: range = range(0)  # and, apart from those, at these positions
    drafted: Tensor | None = None  # ids that follow token_ids, and passed the gate on the device

    @property
    def end(self) -> int:
        drafted = 0 if self.drafted is None else self.drafted.numel()
        return self.start + len(self.token_ids) + drafted


class ForwardBatch(NamedTuple):
    """The chunks as contiguous int64 tensors on the model's device."""

    chunks: Sequence[SequenceChunk]
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slot_mapping: Tensor  # [tokens]: where the cache keeps each, as block * BLOCK_SIZE + offset
    query_starts: Tensor  # [chunks + 1]: each chunk's first token, and then the end
    logit_indices: Tensor  # the tokens that get logits: all the sampled ones, then the scored ones
    block_table_starts: Tensor  # [chunks]: where each chunk's blocks start in `block_tables`
    block_tables: Tensor  # the blocks of one chunk after another

    @classmethod
    def of(cls, chunks: Sequence[SequenceChunk], vocab_size: int, device: torch.device) -> Self:
        parts = _numbers(chunks, vocab_size)
        joined = as_tensor(sum(parts, array("q")), torch.int64, device)  # one copy to a GPU
        batch = cls(chunks, *joined.split_with_sizes([len(part) for part in parts]))
        _write_drafted(batch.token_ids, chunks)
        return batch


def _numbers(chunks: Sequence[SequenceChunk], vocab_size: int) -> list["array[int]"]:
    """What a batch's tensors hold, in its order, with a 0 in place of each drafted id."""
    ids, positions, slots, starts, sampled, scored, offsets, tables = (array("q") for _ in range(8))
    for chunk in chunks:
        # Every id has passed the gate by now. This is the only way to an embedding, so make sure.
        if (illegal := first_illegal(chunk.token_ids, vocab_size)) is not None:
            raise RuntimeError(f"token id {illegal} got past the gate")
        first, own, blocks = len(ids), range(chunk.start, chunk.end), chunk.blocks
        starts.append(first)
        ids.extend([*chunk.token_ids, *[0] * (len(own) - len(chunk.token_ids))])
        positions.extend(own)
        slots.extend([blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in own])
        sampled.extend(range(len(ids) - chunk.sampled, len(ids)))
        scored.extend([first + position - own.start for position in chunk.scored])
        offsets.append(len(tables))
        tables.extend(blocks[: blocks_for(own.stop)])
    starts.append(len(ids))
    return [ids, positions, slots, starts, sampled + scored, offsets, tables]


def _write_drafted(token_ids: Tensor, chunks: Sequence[SequenceChunk]) -> None:
    places, drafted, end = array("q"), [], 0
    for chunk in chunks:
        start, end = end + len(chunk.token_ids), end + chunk.end - chunk.start
        if chunk.drafted is not None:
            places.extend(range(start, end))
            drafted.append(chunk.drafted)
    if places:
        indices = as_tensor(places, torch.int64, token_ids.device)
        token_ids.index_copy_(0, indices, torch.cat(drafted))
