"""A model and its cache. Target and draft are two of these."""

from collections.abc import Sequence

from torch import Tensor

from engine.modeling.attention import Cache, Feed, LayerShape, PagedAttention
from engine.modeling.forward import Model, flat_forward
from engine.sampling.gate import first_illegal


class Runner:
    def __init__(
        self, model: Model, shapes: Sequence[LayerShape], vocab_size: int, blocks: int
    ) -> None:
        self.model = model
        self.vocab_size = vocab_size
        self._cache = Cache(shapes, blocks, model.dtype, model.device)

    def forward(self, feeds: Sequence[Feed]) -> tuple[Tensor, Tensor]:
        """The logits of all feeds' `drawn` tokens, and those of their `scored` positions."""
        token_ids: list[int] = []
        positions: list[int] = []
        drawn: list[int] = []
        scored: list[int] = []
        for feed in feeds:
            scored += (len(token_ids) + position - feed.start for position in feed.scored)
            token_ids += feed.token_ids
            positions += range(feed.start, feed.end)
            drawn += range(len(token_ids) - feed.drawn, len(token_ids))

        # Every id has passed the gate by now. This is the only way to an embedding, so make sure.
        if (illegal := first_illegal(token_ids, self.vocab_size)) is not None:
            raise RuntimeError(f"token id {illegal} got past the gate")

        attention = PagedAttention(self._cache, feeds, self.model.device)
        logits = flat_forward(self.model, token_ids, positions, drawn + scored, attention)
        logits = logits[:, : self.vocab_size]
        return logits[: len(drawn)], logits[len(drawn) :]
