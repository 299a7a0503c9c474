"""Who holds which blocks of the KV cache. Target and draft use the same block numbers."""

from collections.abc import Callable

from engine.modeling.forward_batch import BLOCK_SIZE, blocks_for
from engine.scheduling.block_pool import BlockPool
from engine.scheduling.block_table import BlockTable
from engine.scheduling.bounded_caches import BoundedCache
from engine.scheduling.prefix_cache import NO_TEXT, Entry, Key
from engine.scheduling.sequence import Sequence


class BlockManager:
    """`pool` has the blocks of the layers that keep every token. They name the texts too, so a
    model with no such layers has them all the same, with no memory behind them.

    Each change is so ordered that Ctrl-C can at worst lose a block, and that is recovered once no
    sequence is left.
    """

    def __init__(
        self,
        pool: BlockPool,
        bounded: list[BoundedCache],
        shares_prefixes: bool,
        copy_block: Callable[[int, int], None],
    ) -> None:
        self._copy_block = copy_block
        self.pool, self._bounded, self._shares_prefixes = pool, bounded, shares_prefixes
        self.pools = [pool, *(each for cache in bounded for each in cache.pools)]
        self.tables: dict[Sequence, BlockTable] = {}
        self.drafted: set[int] = set()  # a draft model has filled these too

    @property
    def held_tokens(self) -> int:
        return len(self.pool.holders) * BLOCK_SIZE

    def table(self, sequence: Sequence) -> BlockTable:
        if (table := self.tables.get(sequence)) is None:
            if not self.tables and not all(pool.is_whole for pool in self.pools):
                self.drafted.clear()
                for pool in self.pools:
                    pool.start_afresh()
            table = self.tables[sequence] = BlockTable()
        return table

    def next_key(self, sequence: Sequence, end: int) -> Key | None:
        """That of its first block that is not listed, if the tokens before `end` fill that."""
        return self._key(sequence, self.table(sequence).names, end)

    def reuse(self, sequence: Sequence) -> Key | None:
        """Gives a sequence with no blocks of its own all that the prefix cache has of its text.

        Returns the key of the block that it could use next.
        """
        table, end = self.table(sequence), sequence.skippable
        names, found = [*table.names], list[Entry]()
        while (key := self._key(sequence, names, end)) and (entry := self.pool.prefixes.find(key)):
            if len(key[1]) < BLOCK_SIZE:
                break
            found.append(entry)
            names.append(entry.name)
        if self._shares(sequence):  # where it parts from earlier texts, and where later ones will
            table.marks = len(names), end // BLOCK_SIZE
        while found and not all(
            x.can_resume(names, table.reused + len(found)) for x in self._bounded
        ):
            found.pop()
        if found:
            table.blocks.extend(self.pool.hold(entry.block) for entry in found)
            table.reused = len(table.blocks)
            table.names, sequence.cached = names[: table.reused], table.reused * BLOCK_SIZE
            for cache in self._bounded:
                cache.resume(table)
        return self.next_key(sequence, end)

    def copy_partial_block(self, sequence: Sequence) -> None:
        """Continuations of one context share its last tokens too, each in a copy of their block."""
        table, key = self.table(sequence), self.next_key(sequence, sequence.context_tokens)
        entry = self.pool.prefixes.find(key) if key and len(key[1]) < BLOCK_SIZE else None
        if entry and self.pool.available:
            self.drafted.discard(block := self.pool.take())  # which may evict that very block
            table.blocks.append(block)
            self._copy_block(entry.block, block)
            table.names.append(entry.name)
            sequence.cached = sequence.context_tokens

    def chunk_end(self, sequence: Sequence, end: int, lookahead: int) -> int:
        """Where its prefill up to `end` must stop in this step."""
        for cache in self._bounded:
            end = cache.chunk_end(self.tables[sequence], sequence.cached, end, lookahead)
        return end

    def reserve(self, sequence: Sequence, end: int, tokens: int) -> bool:
        """Room for this many tokens in all, and for a step up to `end`, if enough is left."""
        table = self.table(sequence)
        if (missing := blocks_for(tokens) - len(table.blocks)) > self.pool.available:
            return False
        if not all(x.reserve(table, sequence.cached, end, tokens) for x in self._bounded):
            return False
        for _ in range(missing):
            self.drafted.discard(block := self.pool.take())
            table.blocks.append(block)
        table.room = min(len(table.target.window or table.blocks), len(table.blocks)) * BLOCK_SIZE
        return True

    def room_to_draft(self, sequence: Sequence, count: int) -> int:
        """As many of `count` tokens as it can have room for, while no other gives way."""
        table, end = self.tables[sequence], sequence.to_compute
        if end + count > table.room:
            self.reserve(sequence, end + count, end + count)
        return min(count, table.room - end)

    def publish(self, sequence: Sequence) -> None:
        """Lists its whole blocks. Call it once a step has shown that they give sound logits."""
        if not self._shares(sequence):
            return
        table = self.tables[sequence]
        listed = len(table.names)
        while key := self.next_key(sequence, sequence.cached):
            table.names.append(self.pool.prefixes.add(key, table.blocks[len(table.names)]).name)
        for cache in self._bounded:
            cache.publish(table, listed)

    def release(self, sequence: Sequence) -> None:
        sequence.cached = 0
        table = self.tables.pop(sequence, BlockTable())
        if sequence.finish_reason == "error":
            self._withdraw(table)
        for block in reversed(table.blocks):  # so that a text is evicted from its end
            self.pool.release(block)
        for cache in self._bounded:
            cache.release(table)

    def _shares(self, sequence: Sequence) -> bool:
        return self._shares_prefixes or sequence.share_group is not None

    def _key(self, sequence: Sequence, names: list[int], end: int) -> Key | None:
        """One that scores a continuation lists its context alone, to the last token if it can."""
        start = len(names) * BLOCK_SIZE
        stop = start + BLOCK_SIZE
        if sequence.context_tokens and not self._bounded:
            stop = min(stop, sequence.context_tokens)
        if not (self._shares(sequence) and start < stop <= end):
            return None
        root = NO_TEXT if self._shares_prefixes else sequence.share_group
        return names[-1] if names else root, tuple(sequence.token_ids[start:stop])

    def _withdraw(self, failed: BlockTable) -> None:
        """Nothing that a failed sequence wrote is read again: those who share it start over."""
        self.drafted.difference_update(failed.blocks)
        for block in failed.blocks[failed.reused :]:
            self.pool.prefixes.remove(block)
        own = {*failed.names[failed.reused :]}
        for cache in self._bounded:
            for name in own:
                cache.withdraw(name)
        for other, table in [*self.tables.items()]:
            if own.intersection(table.names[: table.reused]):
                self.release(other)
