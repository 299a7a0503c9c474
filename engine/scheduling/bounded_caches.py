"""The caches that do not grow with a text: sliding windows and recurrent state.

A depth is a number of blocks from a text's start, and the prefix cache names the text up to each.
A text can be continued only from a depth at which its window or state was kept. So those are kept
at a sequence's marks, where other texts are likely to part from it, and are listed under that name
once a step has shown them to be sound.
"""

from array import array
from itertools import takewhile

from engine.modeling.forward_batch import BLOCK_SIZE, blocks_for
from engine.scheduling.block_pool import BlockPool
from engine.scheduling.block_table import BlockTable


class BoundedCache:
    pools: list[BlockPool]

    def can_resume(self, names: list[int], depth: int) -> bool:
        return True

    def resume(self, table: BlockTable) -> None:
        """Takes what it has for the depth that the table has reused."""

    def chunk_end(self, table: BlockTable, start: int, end: int, lookahead: int) -> int:
        """Where a prefill of the tokens from `start` to `end` must stop."""
        return end

    def reserve(self, table: BlockTable, start: int, end: int, tokens: int) -> bool:
        """Room for a step from `start` to `end`, of a text with this many tokens."""
        raise NotImplementedError

    def publish(self, table: BlockTable, listed: int) -> None:
        """The table's names have grown from this many."""

    def release(self, table: BlockTable) -> None:
        raise NotImplementedError

    def withdraw(self, name: int) -> None:
        for pool in self.pools:
            pool.unlist(name)


class SlidingWindows(BoundedCache):
    """A block is let go once the window of the last settled block has passed it."""

    def __init__(self, window: int, pool: BlockPool) -> None:
        self._window, self._pool, self.pools = window, pool, [pool]

    def can_resume(self, names: list[int], depth: int) -> bool:
        return all(self._pool.find(names[at]) is not None for at in self._seen_from(depth))

    def resume(self, table: BlockTable) -> None:
        found = {at: self._pool.find(table.names[at]) or 0 for at in self._seen_from(table.reused)}
        self.release(table)
        table.window_blocks = {at: self._pool.hold(block) for at, block in found.items()}
        table.target.window = array("q", (found.get(at, 0) for at in range(table.reused)))

    def chunk_end(self, table: BlockTable, start: int, end: int, lookahead: int) -> int:
        most = (self._seen_from(start // BLOCK_SIZE).start + self._pool.size) * BLOCK_SIZE
        # A pool too small for a window holds the whole text, and there the drafts are shorter.
        return min(end, most - lookahead) if most - lookahead > start else end

    def reserve(self, table: BlockTable, start: int, end: int, tokens: int) -> bool:
        places = range(len(table.target.window), blocks_for(end))
        self._let_go(table, start, keeps_marked=True)
        if len(places) > self._pool.available:
            self._let_go(table, start, keeps_marked=False)
        if len(places) > self._pool.available:
            return False
        for at in places:
            table.window_blocks[at] = block = self._pool.take()
            table.target.window.append(block)
        return True

    def publish(self, table: BlockTable, listed: int) -> None:
        for at in range(listed, len(table.names)):
            if at in table.window_blocks:
                self._pool.list(table.names[at], table.window_blocks[at])

    def release(self, table: BlockTable) -> None:
        while table.window_blocks:
            self._pool.release(table.window_blocks.popitem()[1])

    def _seen_from(self, depth: int) -> range:
        """The earlier blocks that the token at this depth attends to."""
        return range(max(0, depth * BLOCK_SIZE - self._window + 1) // BLOCK_SIZE, depth)

    def _let_go(self, table: BlockTable, start: int, keeps_marked: bool) -> None:
        oldest = self._seen_from(start // BLOCK_SIZE).start
        for at in [*takewhile(lambda at: at < oldest, table.window_blocks)]:
            is_marked = any(at in self._seen_from(mark) for mark in table.marks)
            if is_marked and keeps_marked and at >= len(table.names):
                continue
            block = table.window_blocks.pop(at)
            if not is_marked and self._pool.holders[block] == 1:
                self._pool.prefixes.remove(block)  # or a long text would evict all that is of use
            self._pool.release(block)


class DraftWindows(BoundedCache):
    """A draft model may be any distance behind, so it goes round a ring of blocks of its own."""

    def __init__(self, ring: int, pool: BlockPool) -> None:
        self._ring, self._pool, self.pools = ring, pool, [pool]

    def reserve(self, table: BlockTable, start: int, end: int, tokens: int) -> bool:
        blocks, needed = table.draft.window, blocks_for(tokens)
        if min(needed, self._ring) - len(blocks) > self._pool.available:
            return False
        for at in range(len(blocks), needed):
            blocks.append(self._pool.take() if at < self._ring else blocks[at - self._ring])
        return True

    def release(self, table: BlockTable) -> None:
        for block in table.draft.window[: self._ring]:
            self._pool.release(block)


class StateSlots(BoundedCache):
    """A slot for each running sequence, in either model, and some for the target's snapshots."""

    def __init__(self, slots: int, snapshots: int, in_target: bool, in_draft: bool) -> None:
        self._slots, self._snapshots = BlockPool(slots), BlockPool(snapshots, snapshots, slots)
        self.pools = [self._snapshots, self._slots]
        self._in_target, self._in_draft = in_target, in_draft

    def can_resume(self, names: list[int], depth: int) -> bool:
        return not self._in_target or self._snapshots.find(names[depth - 1]) is not None

    def resume(self, table: BlockTable) -> None:
        if (slot := self._snapshots.find(table.names[-1])) is not None:
            self._let_go(table)
            table.snapshots[table.reused] = table.target.restore = self._snapshots.hold(slot)
            table.target.settled = table.reused * BLOCK_SIZE

    def chunk_end(self, table: BlockTable, start: int, end: int, lookahead: int) -> int:
        for mark in table.marks:
            if start < mark * BLOCK_SIZE <= end and self._snapshots.available:
                table.snapshots[mark] = table.target.snapshot = self._snapshots.take()
                return mark * BLOCK_SIZE
        return end

    def reserve(self, table: BlockTable, start: int, end: int, tokens: int) -> bool:
        if table.target.slot is None and table.draft.slot is None:
            if not self._slots.available:
                return False
            slot = self._slots.take()
            table.target.slot = slot if self._in_target else None
            table.draft.slot = slot if self._in_draft else None
        return True

    def publish(self, table: BlockTable, listed: int) -> None:
        for depth, slot in table.snapshots.items():
            if depth > listed:
                self._snapshots.list(table.names[depth - 1], slot)
        self._let_go(table)

    def release(self, table: BlockTable) -> None:
        self._let_go(table)
        for slot in {table.target.slot, table.draft.slot}:
            if slot is not None:
                self._slots.release(slot)

    def _let_go(self, table: BlockTable) -> None:
        while table.snapshots:  # the deepest first, since fewer texts share it
            self._snapshots.release(table.snapshots.popitem()[1])
