"""A model and its cache. Target and draft are two of these."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.modeling.attention import Cache, Feed, LayerShape, PagedAttention
from engine.modeling.forward import Model, flat_forward
from engine.sampling.gate import first_illegal
from engine.sampling.packing import as_longs


class Runner:
    def __init__(
        self, model: Model, shapes: Sequence[LayerShape], vocab_size: int, blocks: int
    ) -> None:
        self.model = model
        self.vocab_size = vocab_size
        self._cache = Cache(shapes, blocks, model.dtype, model.device)

    def forward(self, feeds: Sequence[Feed]) -> tuple[Tensor, Tensor]:
        """The logits of all feeds' `drawn` tokens, and those of their `scored` positions."""
        positions: list[int] = []
        drawn: list[int] = []
        scored: list[int] = []
        for feed in feeds:
            scored += (len(positions) + position - feed.start for position in feed.scored)
            positions += range(feed.start, feed.end)
            drawn += range(len(positions) - feed.drawn, len(positions))

        attention = PagedAttention(self._cache, feeds, self.model.device)
        logits = flat_forward(self.model, self._ids(feeds), positions, drawn + scored, attention)
        logits = logits[:, : self.vocab_size]
        return logits[: len(drawn)], logits[len(drawn) :]

    def _ids(self, feeds: Sequence[Feed]) -> Tensor:
        known = [token for feed in feeds for token in feed.token_ids]
        # Every id has passed the gate by now. This is the only way to an embedding, so make sure.
        if (illegal := first_illegal(known, self.vocab_size)) is not None:
            raise RuntimeError(f"token id {illegal} got past the gate")
        parts = as_longs(known, self.model.device).split([len(feed.token_ids) for feed in feeds])
        pairs = ((part, feed.drafted) for part, feed in zip(parts, feeds, strict=True))
        return torch.cat([ids for pair in pairs for ids in pair if ids is not None])
