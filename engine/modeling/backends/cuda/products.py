"""The launches of linear layers and mixtures of experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.modeling import ops
from engine.modeling.backends.cuda import tiles
from engine.modeling.backends.cuda.kernels import experts, launch, rows
from engine.modeling.backends.cuda.kernels.linear import linear
from engine.modeling.backends.cuda.tiles import ROW_TILE, padded

NEIGHBOURS = 8  # tiles of tokens that run side by side, so that their inputs stay in the L2 cache


class Choices(NamedTuple):
    lists: Tensor | None = None  # [experts, tokens]: the choices of each expert
    top_k: int = 1
    to_a_row: int = 1  # this many choices read one row of the input


NO_CHOICES = Choices()


@dataclass(frozen=True)
class Products:
    """A batch of more than `most_tokens` takes their tiles, and so compiles nothing new."""

    dtype: torch.dtype
    chip: tiles.Chip
    most_tokens: int

    def linear(
        self,
        op: ops.Linear,
        x: Tensor,
        tensors: Sequence[Tensor | None],
        residual: Tensor | None,
        count: Tensor,
        y: Tensor,
        choices: Choices = NO_CHOICES,
    ) -> None:
        """With `choices`, the weights are stacks, and there is a `count` for each expert."""
        if x.dtype != self.dtype:  # tiles of the float32 residual stream would not fit
            wide, x, width = x, x.new_empty(x.shape, dtype=self.dtype), op.x.width
            grid = len(x), -(-width // ROW_TILE)
            launch(rows.gather, grid, wide, None, None, x, width, wide.stride(0), 1, ROW_TILE)
        stacked, tokens = (1, len(y)) if choices.lists is None else choices.lists.shape
        usual = max(1, min(padded(tokens), self.most_tokens) * choices.top_k // stacked)
        tile = tiles.linear_tile(usual, op.width, op.is_gated, self.dtype, self.chip)
        inputs, token_tiles = op.x.width, -(-tokens // tile.tokens)
        neighbours = min(token_tiles, NEIGHBOURS)
        launch(
            linear,
            (neighbours, -(-op.width // tile.outputs), -(-token_tiles // neighbours) * stacked),
            *(x, *tensors, residual, y, count, choices.lists, tokens, inputs, op.width),
            *(x.stride(0), y.stride(0), op.scale, op.softcap, op.activation, op.is_gated),
            *(stacked, choices.to_a_row, tile.tokens, tile.outputs, tile.inputs),
            inputs % tile.inputs != 0,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=255 if self.dtype == torch.float32 else None,  # or ptxas spills to take fewer
            enable_fp_fusion=self.dtype == torch.float32,
        )

    def experts(
        self,
        op: ops.Experts,
        x: Tensor,
        scores: Tensor,
        tensors: Sequence[Tensor | None],
        residual: Tensor | None,
        count: Tensor,
        y: Tensor,
    ) -> None:
        tokens, top_k, (gated, down) = len(y), op.top_k, op.expert(0)
        chosen, lists, counts = (
            x.new_empty(shape, dtype=torch.int32)
            for shape in ((tokens, top_k), (op.count, tokens), (op.count,))
        )
        shares = scores.new_empty(tokens, top_k)
        how = op.count, padded(op.count), top_k, bool(op.renormalizes)
        launch(experts.route, (tokens,), scores, tensors[4], chosen, shares, *how, num_warps=1)
        launch(experts.group, (op.count,), chosen, count, lists, counts, tokens, top_k, ROW_TILE)

        hidden = x.new_empty(tokens * top_k, op.inner, dtype=self.dtype)
        self.linear(gated, x, tensors[:2], None, counts, hidden, Choices(lists, top_k, top_k))
        results = scores.new_empty(tokens * top_k, op.width)
        self.linear(down, hidden, tensors[2:4], None, counts, results, Choices(lists, top_k))
        grid = tokens, -(-op.width // ROW_TILE)
        launch(experts.combine, grid, results, shares, residual, y, op.width, top_k, ROW_TILE)
