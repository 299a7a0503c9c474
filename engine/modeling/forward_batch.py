"""What one forward pass computes: the new tokens of many sequences, in one flat row."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import torch
from torch import Tensor

from engine.sampling.gate import first_illegal
from engine.sampling.packing import as_longs, as_tensor

BLOCK_SIZE = 16  # tokens in a block of the KV cache; CMakeLists.txt reads this line
NO_POSITIONS = range(0)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class StepSize(NamedTuple):
    """The most that a step takes on. Beyond that, each running sequence still gets a token."""

    sequences: int
    tokens: int  # a longer prompt is prefilled in chunks, while the others decode
    scored: int  # tokens of prompts that get logits, which take memory

    @property
    def logit_rows(self) -> int:
        """That a GPU keeps room for."""
        return max(self.sequences, self.scored)


STEP_SIZES = {
    "cpu": StepSize(sequences=64, tokens=512, scored=512),
    "cuda": StepSize(sequences=256, tokens=4096, scored=512),
    "large cuda": StepSize(sequences=1024, tokens=16_384, scored=2048),
}


@dataclass(slots=True)
class SequenceChunk:
    """One sequence's part of a forward pass."""

    token_ids: Sequence[int]
    start: int  # the first token's position; the cache holds all earlier ones
    blocks: Sequence[int]  # the sequence's cache blocks, in order
    sampled: int = 0  # logits are wanted for this many last tokens
    scored: range = NO_POSITIONS  # and, apart from those, at these positions
    drafted: int = 0  # this many ids follow token_ids, which only the device knows

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids) + self.drafted


class ForwardBatch(NamedTuple):
    """The chunks as contiguous int64 tensors on the model's device."""

    chunks: Sequence[SequenceChunk]
    packed: Tensor  # all that follows, in this order
    counts: Tensor  # of tokens, logit indices and chunks
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slot_mapping: Tensor  # [tokens]: where the cache keeps each, as block * BLOCK_SIZE + offset
    query_starts: Tensor  # [chunks + 1]: each chunk's first token, and then the end
    logit_indices: Tensor  # the tokens that get logits: all the sampled ones, then the scored ones
    block_table_starts: Tensor  # [chunks]: where each chunk's blocks start in `block_tables`
    block_tables: Tensor  # the blocks of one chunk after another

    @classmethod
    def of(
        cls,
        chunks: Sequence[SequenceChunk],
        vocab_size: int,
        device: torch.device,
        drafted: Tensor | None = None,
    ) -> Self:
        """`drafted` has the chunks' drafted ids, which have passed the gate on the device."""
        parts, tables = _numbers(chunks, vocab_size)
        packed = as_tensor(array("q", [*chain(*parts)]) + tables, torch.int64, device)  # one upload
        batch = cls(chunks, packed, *packed.split_with_sizes([*map(len, parts), len(tables)]))
        if drafted is not None:
            ends = zip(chunks, parts[4][1:], strict=True)
            places = (at for chunk, end in ends for at in range(end - chunk.drafted, end))
            batch.token_ids.index_copy_(0, as_longs(places, device), drafted)
        return batch


def _numbers(
    chunks: Sequence[SequenceChunk], vocab_size: int
) -> tuple[list[list[int]], "array[int]"]:
    """What a batch's tensors hold, in its order, with a 0 in place of each drafted id."""
    ids, positions, slots, starts, sampled, scored, offsets = (list[int]() for _ in range(7))
    tables = array("q")
    for chunk in chunks:
        first, start, blocks = len(ids), chunk.start, chunk.blocks
        starts.append(first)
        offsets.append(len(tables))
        ids += chunk.token_ids
        if chunk.drafted:
            ids += [0] * chunk.drafted
        end = len(ids)
        for at in range(start, start + end - first):
            positions.append(at)
            slots.append(blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE)
        tables.extend(blocks[: at // BLOCK_SIZE + 1])
        if chunk.sampled == 1:  # as nearly always, and a range takes far longer
            sampled.append(end - 1)
        else:
            sampled += range(end - chunk.sampled, end)
        if chunk.scored:
            scored += [first + position - start for position in chunk.scored]
    starts.append(len(ids))
    # Every id has passed the gate by now. This is the only way to an embedding, so make sure.
    if (illegal := first_illegal(ids, vocab_size)) is not None:
        raise RuntimeError(f"token id {illegal} got past the gate")
    counts = [len(ids), len(sampled) + len(scored), len(chunks)]
    return [counts, ids, positions, slots, starts, sampled + scored, offsets], tables
