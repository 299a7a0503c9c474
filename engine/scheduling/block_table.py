"""What one sequence holds of the cache."""

from array import array
from dataclasses import dataclass, field

from engine.modeling.forward_batch import BLOCK_SIZE, SequenceChunk, StateSpan


def _no_blocks() -> "array[int]":
    return array("q")  # as a batch holds them


@dataclass(slots=True)
class Placement:
    """Where one model keeps a sequence's windows and recurrent state, if it has those."""

    # Its block table. The entries that the window has passed are never read.
    window: "array[int]" = field(default_factory=_no_blocks)
    slot: int | None = None
    settled: int = 0  # the tokens that the slot's matrices have taken in
    restore: int | None = None  # snapshots' slots, for the next pass
    snapshot: int | None = None

    def place(self, chunk: SequenceChunk, settled: int) -> SequenceChunk:
        """For a pass that is about to run. Tokens from `settled` on may be taken back after it."""
        chunk.window_blocks = self.window
        if self.slot is not None:
            chunk.state = StateSpan(self.slot, self.settled, settled, self.restore, self.snapshot)
            self.settled, self.restore, self.snapshot = settled, None, None
        return chunk


@dataclass(slots=True)
class BlockTable:
    """A depth is a number of blocks from the start of the text."""

    blocks: "array[int]" = field(default_factory=_no_blocks)  # of the layers that keep every token
    room: int = 0  # the tokens that it has all its blocks for
    reused: int = 0  # others computed it to this depth
    names: list[int] = field(default_factory=list)  # the prefix cache's, of its text to each depth
    marks: tuple[int, ...] = ()  # the depths at which other texts are likely to part from it
    draft_cached: int = 0  # the leading tokens that a draft model's cache holds
    target: Placement = field(default_factory=Placement)
    draft: Placement = field(default_factory=Placement)
    window_blocks: dict[int, int] = field(default_factory=dict)  # those held, by place in the text
    snapshots: dict[int, int] = field(default_factory=dict)  # the slots held, by depth

    def has_unlisted_block(self, tokens: int) -> bool:
        """Whether this many tokens fill a block that is not listed yet."""
        return tokens >= (len(self.names) + 1) * BLOCK_SIZE
