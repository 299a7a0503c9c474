"""A model and its KV cache: from token ids to logits, and on to sampled tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.modeling.backends.base import Model
from engine.modeling.forward_batch import ForwardBatch, SequenceChunk
from engine.modeling.kv_cache import KVCache
from engine.modeling.logprobs import LogprobTable
from engine.sampling.batch import SamplingBatch
from engine.sampling.gate import Gate, SampledTokens
from engine.sampling.readback import Readback


@dataclass
class ModelRunner:
    """Target and draft are two of these, with one gate."""

    model: Model
    kv_cache: KVCache
    logprob_table: LogprobTable
    vocab_size: int
    device: torch.device
    gate: Gate

    @torch.inference_mode()
    def forward(self, chunks: Sequence[SequenceChunk], drafted: Tensor | None = None) -> Tensor:
        """The logits of all chunks' `sampled` tokens, and then of their `scored` positions.

        The next pass may overwrite them.
        """
        batch = ForwardBatch.of(chunks, self.vocab_size, self.device, drafted)
        self.kv_cache.state.restore(chunks)
        logits = self.model(batch, self.kv_cache)
        self.kv_cache.state.snapshot(chunks)
        return logits[:, : self.vocab_size]

    @torch.inference_mode()
    def copy_block(self, source: int, target: int) -> None:
        self.kv_cache.copy_block(source, target)

    def sample(
        self, logits: Tensor, rows: SamplingBatch, bitmask: Tensor | None, readback: Readback
    ) -> SampledTokens:
        """A token for each of the first `rows` of its logits. It never waits for a device."""
        # A draft's rows get the target's width, so that the settings and the drafted ids fit.
        width = self.gate.vocab_size
        fitted = logits[: len(rows), :width]
        if (missing := width - self.vocab_size) > 0:
            fitted = torch.nn.functional.pad(fitted, (0, missing), value=-torch.inf)
        in_both = min(self.vocab_size, width)
        return SampledTokens(self.gate, fitted, rows, bitmask, in_both, readback)
