"""Who holds which blocks of the KV cache. Target and draft use the same block numbers."""

from array import array
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from engine.modeling.forward_batch import BLOCK_SIZE, blocks_for
from engine.scheduling.prefix_cache import NO_TEXT, Key, PrefixCache
from engine.scheduling.sequence import Sequence


@dataclass
class BlockTable:
    """One sequence's blocks. `reused` and `listed` count its first ones."""

    blocks: "array[int]" = field(default_factory=lambda: array("q"))  # as a batch holds them
    reused: int = 0  # others computed these
    listed: int = 0  # the prefix cache knows the text of these
    name: int = NO_TEXT  # by this name
    draft_cached: int = 0  # the leading tokens that a draft model's cache holds

    def has_unlisted_block(self, tokens: int) -> bool:
        """Whether this many tokens fill a block that is not listed yet."""
        return tokens >= (self.listed + 1) * BLOCK_SIZE


class BlockManager:
    """A block is untouched, free, held by some sequences, or idle: kept for its text alone.

    Untouched memory is taken only while at most `spare` blocks are idle. Each change is so ordered
    that Ctrl-C can at worst lose a block, and that is recovered once no sequence is left.
    """

    def __init__(self, blocks: int, shares_prefixes: bool, spare: int) -> None:
        self.size, self._spare = blocks, spare
        self.shares_prefixes = shares_prefixes
        self.tables: dict[Sequence, BlockTable] = {}
        self._start_afresh()

    @property
    def held_tokens(self) -> int:
        return len(self._holders) * BLOCK_SIZE

    def table(self, sequence: Sequence) -> BlockTable:
        if (table := self.tables.get(sequence)) is None:
            if not self.tables and (self._holders or self._available < self.size):
                self._start_afresh()
            table = self.tables[sequence] = BlockTable()
        return table

    def next_key(self, sequence: Sequence, end: int) -> Key | None:
        """That of its first block that is not listed, if the tokens before `end` fill that."""
        table = self.table(sequence)
        if not self.shares_prefixes or not table.has_unlisted_block(end):
            return None
        start = table.listed * BLOCK_SIZE
        return table.name, tuple(sequence.token_ids[start : start + BLOCK_SIZE])

    def reuse(self, sequence: Sequence) -> Key | None:
        """Gives a sequence with no blocks of its own all that the prefix cache has of its text.

        Returns the key of the block that it could use next.
        """
        table = self.table(sequence)
        while key := self.next_key(sequence, sequence.skippable):
            if (entry := self._prefixes.find(key)) is None:
                break
            self._idle.pop(entry.block, None)
            self._hold(table, entry.block)
            table.reused = table.listed = len(table.blocks)
            table.name = entry.name
            sequence.cached = table.reused * BLOCK_SIZE
        return key

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Gives the sequence room for this many tokens in all, unless too few blocks are left."""
        table = self.table(sequence)
        missing = blocks_for(tokens) - len(table.blocks)
        if missing > 0 and missing > self._available:
            return False
        for _ in range(missing):
            self._hold(table, self._take())
        return True

    def publish(self, sequence: Sequence) -> None:
        """Lists its whole blocks. Call it once a step has shown that they give sound logits."""
        table = self.tables[sequence]
        while key := self.next_key(sequence, sequence.cached):
            table.name = self._prefixes.add(key, table.blocks[table.listed]).name
            table.listed += 1

    def release(self, sequence: Sequence) -> None:
        """The next owner writes each slot before it reads it, so nothing needs clearing."""
        sequence.cached = 0
        table = self.tables.pop(sequence, BlockTable())
        if sequence.finish_reason == "error":
            self._withdraw(table)
        for block in reversed(table.blocks):  # so that a text is evicted from its end
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._prefixes:
                    self._idle[block] = None
                else:
                    self._free.append(block)

    @property
    def _available(self) -> int:
        return self.size - self._touched + len(self._free) + len(self._idle)

    def _start_afresh(self) -> None:
        self._prefixes = PrefixCache()
        self.drafted: set[int] = set()  # a draft model has filled these too
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._free: list[int] = []
        self._holders: Counter[int] = Counter()
        self._touched = 0

    def _hold(self, table: BlockTable, block: int) -> None:
        self._holders[block] += 1
        table.blocks.append(block)

    def _take(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self._touched < self.size and len(self._idle) <= self._spare:
            block = self._touched
            self._touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            self._prefixes.remove(block)
        self.drafted.discard(block)
        return block

    def _withdraw(self, failed: BlockTable) -> None:
        """Nothing that a failed sequence wrote is read again: those who share it start over."""
        self.drafted.difference_update(failed.blocks)
        own = set(failed.blocks[failed.reused :])
        for block in own:
            self._prefixes.remove(block)
        for other in [each for each, table in self.tables.items() if own & {*table.blocks}]:
            self.release(other)
