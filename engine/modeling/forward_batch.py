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
    "cpu": StepSize(sequences=64, tokens=512, scored=128),
    "cuda": StepSize(sequences=256, tokens=4096, scored=512),
    "large cuda": StepSize(sequences=1024, tokens=16_384, scored=2048),
}


class StateSpan(NamedTuple):
    """What a pass does to a sequence's recurrent state."""

    slot: int
    since: int  # the tokens that the slot's matrices have taken in
    settled: int  # and those after the pass. Later ones may still be taken back
    restore: int | None = None  # a slot that is copied to this one before the pass
    snapshot: int | None = None  # and one that gets a copy after it


@dataclass(slots=True)
class SequenceChunk:
    """One sequence's part of a forward pass."""

    token_ids: Sequence[int]
    start: int  # the first token's position; the cache holds all earlier ones
    blocks: Sequence[int]  # the sequence's cache blocks, in order
    sampled: int = 0  # logits are wanted for this many last tokens
    scored: range = NO_POSITIONS  # and, apart from those, at these positions
    drafted: int = 0  # this many ids follow token_ids, which only the device knows
    window_blocks: Sequence[int] = ()  # for layers with a window, if they have blocks of their own
    state: StateSpan | None = None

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
    window_slot_mapping: Tensor  # these two are empty if the chunks have no `window_blocks`
    window_table_starts: Tensor
    state_spans: Tensor  # each chunk's slot, since and settled, if they have state
    block_tables: Tensor  # the blocks of one chunk after another

    def within(self, window: int | None) -> Self:
        """As a layer with this window sees it."""
        if not (window and len(self.window_slot_mapping)):
            return self
        slots, starts = self.window_slot_mapping, self.window_table_starts
        return self._replace(slot_mapping=slots, block_table_starts=starts)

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
    parts = [counts, ids, positions, slots, starts, sampled + scored, offsets]
    return [*parts, *_bounded_numbers(chunks, tables)], tables


def _bounded_numbers(chunks: Sequence[SequenceChunk], tables: "array[int]") -> list[list[int]]:
    """Those of windows and of recurrent state. The windows' blocks join `tables`."""
    slots, offsets, spans = list[int](), list[int](), list[int]()
    if chunks and chunks[0].window_blocks:
        for chunk in chunks:
            blocks, positions = chunk.window_blocks, range(chunk.start, chunk.end)
            offsets.append(len(tables))
            slots += [blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in positions]
            tables.extend(blocks[: blocks_for(positions.stop)])
    if chunks and chunks[0].state:
        spans = [number or 0 for chunk in chunks for number in (chunk.state or ())[:3]]
    return [slots, offsets, spans]
