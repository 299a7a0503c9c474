"""A model and its cache. Target and draft are two of these."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from engine.modeling.attention import Attention
from engine.modeling.forward_batch import Feed, Layout


class Network(Protocol):
    def __call__(self, layout: Layout, attention: Attention) -> Tensor:
        """The logits of the layout's wanted tokens, as wide as the model's head."""


@dataclass
class Runner:
    network: Network
    attention: Attention
    vocab_size: int
    device: torch.device

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed]) -> Tensor:
        """The logits of all feeds' `drawn` tokens, and then those of their `scored` positions."""
        layout = Layout.of(feeds, self.vocab_size, self.device)
        return self.network(layout, self.attention)[:, : self.vocab_size]
