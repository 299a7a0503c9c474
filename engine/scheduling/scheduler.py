"""Continuous batching, chunked prefill and preemption: what each step computes."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from engine.modeling.forward_batch import StepSize
from engine.outputs import Stats
from engine.scheduling.block_manager import BlockManager
from engine.scheduling.block_table import BlockTable
from engine.scheduling.prefix_cache import Key
from engine.scheduling.sequence import Sequence


@dataclass(slots=True)
class ScheduledSequence:
    """A step computes its tokens from `cached` up to `end`, and at most `lookahead` drafted."""

    sequence: Sequence
    end: int
    lookahead: int
    table: BlockTable
    samples: bool
    draft: list[int] | None = None  # its drafted tokens, unless a model is to draw them


class Scheduler:
    """First come, first served. A full cache preempts the youngest, which is computed again later.

    Any one sequence fits in the cache, so the oldest always advances. A sequence whose next block
    an older one is computing waits for that, while the others go on.
    """

    def __init__(
        self,
        block_manager: BlockManager,
        size: StepSize,
        incoming: Iterator[Sequence | None],
        stats: Stats,
    ) -> None:
        self._block_manager, self._stats = block_manager, stats
        self._size = size
        self._incoming = incoming  # read only as places come free; None is "not yet"
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first

    def schedule(self, draft_tokens: int) -> list[ScheduledSequence]:
        """The next step's work, or none if all is done."""
        batch: list[ScheduledSequence] = []
        coming: set[Key] = set()  # blocks that an older sequence is about to publish
        blocks, running, turn = self._block_manager, self._running, 0
        budget, to_score = self._size.tokens, self._size.scored
        while turn < len(running) or (budget > 0 and self._admit()):
            sequence = running[turn]
            turn += 1
            table, known, room = blocks.table(sequence), sequence.to_compute, sequence.room
            begins = len(table.blocks) == table.reused
            if begins and (blocks.reuse(sequence) in coming or budget <= 0):
                continue
            if begins and sequence.context_tokens:
                blocks.copy_partial_block(sequence)
            start = sequence.cached
            end = known if known - start <= budget else start + max(budget, 1)
            if sequence.params.prompt_logprobs is not None:
                scored = sequence.positions_to_score(end)
                if (to_score := to_score - len(scored)) < 0 and scored:  # the step is full
                    end, budget = max(scored.stop + to_score, start + 1), 0
            if end - start > 1 or end < known:
                if draft_tokens and sequence.generated:  # it was preempted: draft as it would have
                    end = min(end, known - 1)
                end = blocks.chunk_end(sequence, end, draft_tokens)
            samples = end == known and room > 0
            # A step yields one token more than it drafts, and all of them must have room.
            lookahead = min(draft_tokens, room - 1) if draft_tokens and samples else 0
            tokens = known + lookahead
            if tokens > table.room and not self._make_room(sequence, end + lookahead, tokens):
                # If it was alone, Ctrl-C has lost a block, which a new start recovers.
                return batch or self.schedule(draft_tokens)
            if begins:
                self._stats.reused_tokens += start
            may_list = sequence.context_tokens or table.has_unlisted_block(known)
            if may_list and (key := blocks.next_key(sequence, known)):
                coming.add(key)
            batch.append(ScheduledSequence(sequence, end, lookahead, table, samples))
            budget -= end - start
        return batch

    def retire(self, sequence: Sequence) -> None:
        self._block_manager.release(sequence)
        self._running.remove(sequence)

    def close(self) -> None:
        for sequence in self._running:  # a waiting one holds no blocks
            self._block_manager.release(sequence)

    def _admit(self) -> bool:
        if len(self._running) == self._size.sequences:
            return False
        sequence = self._waiting.popleft() if self._waiting else next(self._incoming, None)
        if sequence is not None:
            self._running.append(sequence)
        return sequence is not None

    def _make_room(self, sequence: Sequence, end: int, tokens: int) -> bool:
        """False if the sequence is the youngest, and so has to wait itself."""
        while not self._block_manager.reserve(sequence, end, tokens):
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
