"""Continuous batching, chunked prefill and preemption: what each step computes."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from engine.outputs import Stats
from engine.scheduling.block_manager import BlockManager, BlockTable
from engine.scheduling.prefix_cache import Key
from engine.scheduling.sequence import Sequence

MAX_BATCHED_TOKENS = 512  # a longer prompt is prefilled in chunks, while the others decode


class ScheduledSequence(NamedTuple):
    """A step computes its tokens from `cached` up to `end`, and at most `lookahead` drafted."""

    sequence: Sequence
    end: int
    lookahead: int
    table: BlockTable

    @property
    def samples(self) -> bool:
        return self.end == len(self.sequence.token_ids) and self.sequence.room > 0


class Scheduler:
    """First come, first served. A full cache preempts the youngest, which is computed again later.

    Any one sequence fits in the cache, so the oldest always advances. A sequence whose next block
    an older one is computing waits for that, while the others go on.
    """

    def __init__(
        self,
        block_manager: BlockManager,
        max_batch_size: int,
        incoming: Iterator[Sequence | None],
        stats: Stats,
    ) -> None:
        self._block_manager, self._stats = block_manager, stats
        self._max_batch_size = max_batch_size
        self._incoming = incoming  # read only as places come free; None is "not yet"
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first

    def schedule(self, draft_tokens: int) -> list[ScheduledSequence]:
        """The next step's work, or none if all is done."""
        batch: list[ScheduledSequence] = []
        coming: set[Key] = set()  # blocks that an older sequence is about to publish
        budget, turn = MAX_BATCHED_TOKENS, 0
        while turn < len(self._running) or (budget > 0 and self._admit()):
            sequence = self._running[turn]
            turn += 1
            table, known = self._block_manager.table(sequence), sequence.to_compute
            begins = len(table.blocks) == table.reused
            if begins and (self._block_manager.reuse(sequence) in coming or budget <= 0):
                continue
            end = min(known, sequence.cached + max(budget, 1))
            # A step yields one token more than it drafts, and all of them must have room.
            lookahead = max(0, min(draft_tokens, sequence.room - 1)) if end == known else 0
            if not self._make_room(sequence, known + lookahead):
                # If it was alone, Ctrl-C has lost a block, which a new start recovers.
                return batch or self.schedule(draft_tokens)
            if begins:
                self._stats.reused_tokens += sequence.cached
            if key := self._block_manager.next_key(sequence, known):
                coming.add(key)
            batch.append(ScheduledSequence(sequence, end, lookahead, table))
            budget -= end - sequence.cached
        return batch

    def retire(self, sequence: Sequence) -> None:
        self._block_manager.release(sequence)
        self._running.remove(sequence)

    def close(self) -> None:
        for sequence in self._running:  # a waiting one holds no blocks
            self._block_manager.release(sequence)

    def _admit(self) -> bool:
        if len(self._running) == self._max_batch_size:
            return False
        sequence = self._waiting.popleft() if self._waiting else next(self._incoming, None)
        if sequence is not None:
            self._running.append(sequence)
        return sequence is not None

    def _make_room(self, sequence: Sequence, tokens: int) -> bool:
        """False if the sequence is the youngest, and so has to wait itself."""
        while not self._block_manager.reserve(sequence, tokens):
            # A stream that is not being read yields first, and catches up if it is read again.
            paused = next(
                (other for other in [*self._block_manager.tables] if other not in self._running),
                None,
            )
            if paused is not None:
                self._block_manager.release(paused)
                continue
            youngest = self._running[-1]
            self.retire(youngest)
            self._waiting.appendleft(youngest)
            if youngest is sequence:
                return False
        return True
