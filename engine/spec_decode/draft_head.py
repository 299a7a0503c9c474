"""Proposes tokens with a draft head, which reads the hidden states in the target's cache.

A head passes its own hidden states on through the slots of this step's tokens, which the target
writes again before anything else reads them.
"""

from torch import Tensor

from engine.modeling.draft_head import Clusters, ModelWithHead
from engine.modeling.forward_batch import BLOCK_SIZE, ForwardBatch, SequenceChunk
from engine.modeling.kv_cache import KVCache
from engine.scheduling.scheduler import ScheduledSequence
from engine.spec_decode.draft_model import DraftModel


class _HeadDraft(DraftModel):
    def most(self, scheduled: ScheduledSequence) -> int:
        """It needs the hidden state of the last token but one. A prefix hit might give that for a
        text's first token too, but a lossy text would then depend on the cache."""
        sequence = scheduled.sequence
        is_ready = sequence.generated and sequence.cached == scheduled.end - 1
        return super().most(scheduled) if is_ready else 0


class MtpDraft(_HeadDraft):
    """Its entry at a position depends only on the tokens up to there, so it shares blocks and
    catches up as a draft model does."""

    @staticmethod
    def forward(model: ModelWithHead, batch: ForwardBatch, cache: KVCache) -> Tensor:
        zeros, chunks = len(cache.hidden_states) - 1, batch.chunks
        reads = [_slot(x, at - 1) if at else zeros for x in chunks for at in range(x.start, x.end)]
        writes = [_slot(x, x.end - 1) for x in chunks if x.sampled]
        return model.draft(batch, cache, reads, writes)[0]

    def roll_back(self, scheduled: ScheduledSequence, accepted: int) -> None:
        """It reads accepted tokens again too, now with the target's hidden states."""
        super().roll_back(scheduled, 0)


class AssistantDraft(_HeadDraft):
    """It keeps nothing, and drafts every token at the last position that the cache has."""

    @staticmethod
    def forward(
        model: ModelWithHead, clusters: Clusters | None, batch: ForwardBatch, cache: KVCache
    ) -> Tensor:
        reads = [_slot(chunk, chunk.start + chunk.drafted) for chunk in batch.chunks]
        writes = [_slot(chunk, chunk.end) for chunk in batch.chunks]
        logits, scores = model.draft(batch, cache, reads, writes)
        return clusters.mask(logits, scores) if clusters else logits

    def lag(self, batch: list[ScheduledSequence]) -> int:
        return 0

    def _catch_up(self, batch: list[ScheduledSequence]) -> None:
        pass

    def _next_chunk(self, scheduled: ScheduledSequence, count: int) -> SequenceChunk:
        table, last = scheduled.table, scheduled.end - 1
        known = [] if count else [scheduled.sequence.token_ids[last]]
        chunk = SequenceChunk(known, last - 1, table.blocks, sampled=1, drafted=min(count, 1))
        chunk.window_blocks = table.target.window
        return chunk


def _slot(chunk: SequenceChunk, position: int) -> int:
    return chunk.blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
