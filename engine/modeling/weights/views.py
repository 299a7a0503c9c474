"""Weights that are others rearranged. A quantized one keeps its blocks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from engine.modeling.weights.weight import Weight

_GROUP = 32  # the columns that `Quantized.column_order` moves together


@dataclass(frozen=True, eq=False)
class _Transposed(Weight):
    original: Weight = field(kw_only=True)


def transposed(weight: Weight) -> Weight:
    """Blocks cannot be transposed, but a weight that is transposed twice has them again."""
    if isinstance(weight, _Transposed):
        return weight.original
    view = weight.viewed(weight.shape[::-1], torch.t)
    return _Transposed(view.shape, view.encoding, view.rows, original=weight)


def select_rows(weight: Weight, order: Tensor) -> Weight:
    """weight[order], of which only the rows that are asked for are read."""
    blocks = weight.quantized
    blocks = blocks and blocks._replace(rows=partial(_gather, blocks.rows, order))
    shape = len(order), *weight.shape[1:]
    return Weight(shape, weight.encoding, partial(_gather, weight.rows, order), blocks)


def select_columns(weight: Weight, order: Tensor) -> Weight:
    """weight[:, order], for a permutation. It keeps its blocks if that moves whole groups."""
    blocks = None
    if weight.quantized and not weight.quantized.column_order:
        groups = order.argsort().view(-1, _GROUP)  # where each stored column goes
        if torch.equal(groups, groups[:, :1] // _GROUP * _GROUP + torch.arange(_GROUP)):
            blocks = weight.quantized._replace(column_order=(*(groups[:, 0] // _GROUP).tolist(),))
    return Weight(weight.shape, weight.encoding, lambda part: weight.rows(part)[:, order], blocks)


def _gather(rows: Callable[[slice], Tensor], order: Tensor, part: slice) -> Tensor:
    """Each run of neighbouring rows is one read."""
    wanted, places = order[part].unique(return_inverse=True)
    runs = wanted.tensor_split((wanted.diff() != 1).nonzero().flatten() + 1)
    pieces = [rows(slice(int(run[0]), int(run[-1]) + 1)) for run in runs]
    return (torch.cat(pieces) if pieces[1:] else pieces[0]).index_select(0, places)
