"""From token ids to the next token ids: a forward pass, the sampler and the gate."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.modeling.forward_batch import SequenceChunk
from engine.modeling.model_runner import ModelRunner
from engine.sampling.batch import SamplingBatch
from engine.sampling.gate import Gate, SampledTokens
from engine.sampling.readback import Readback


@dataclass
class Drawer:
    runner: ModelRunner
    gate: Gate
    target_vocab_size: int

    def draw(
        self,
        chunks: Sequence[SequenceChunk],
        rows: SamplingBatch,
        bitmask: Tensor | None,
        readback: Readback,
    ) -> tuple[Tensor, SampledTokens]:
        """The runner's logits, and a draw for each of their first `rows`. It never waits."""
        logits = self.runner.forward(chunks)
        in_both_models = min(self.runner.vocab_size, self.target_vocab_size)
        fitted = self._as_wide_as_target(logits[: len(rows)])
        return logits, SampledTokens(self.gate, fitted, rows, bitmask, in_both_models, readback)

    def _as_wide_as_target(self, logits: Tensor) -> Tensor:
        """So that settings fit a draft's row, and a drafted id fits the target."""
        missing = self.target_vocab_size - logits.shape[1]
        if missing <= 0:
            return logits[:, : self.target_vocab_size]
        return torch.nn.functional.pad(logits, (0, missing), value=-torch.inf)
