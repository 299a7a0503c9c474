"""A model and its cache. Target and draft are two of these."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from engine.modeling.attention import Attention
from engine.modeling.forward_batch import ForwardBatch, SequenceChunk


class Network(Protocol):
    def __call__(self, batch: ForwardBatch, attention: Attention) -> Tensor:
        """The logits of the layout's wanted tokens, as wide as the model's head."""


@dataclass
class ModelRunner:
    network: Network
    attention: Attention
    vocab_size: int
    device: torch.device

    @torch.inference_mode()
    def forward(self, chunks: Sequence[SequenceChunk]) -> Tensor:
        """The logits of all feeds' `drawn` tokens, and then those of their `scored` positions."""
        batch = ForwardBatch.of(chunks, self.vocab_size, self.device)
        return self.network(batch, self.attention)[:, : self.vocab_size]
