"""The first tokens of a row's order, on any device, with no sort of the row and no wait."""

import operator

import torch
from torch import Tensor

from engine.errors import InputError
from engine.options.sampling import SamplingParams


@torch.no_grad()
def top_p_candidates(probs: Tensor, top_p: float, window: int = 5) -> tuple[Tensor, Tensor, Tensor]:
    """Scores and ids of [rows, window], and lengths of [rows]. docs/sampling.md has the rules.

    A length is a count and not the place where a sum reaches top_p, so it always exists.
    """
    top_p = SamplingParams(top_p=top_p).top_p
    if not isinstance(probs, Tensor):
        raise InputError(f"probs must be a torch tensor, not a {type(probs).__name__}")
    if probs.dim() != 2 or probs.shape[1] == 0 or not probs.is_floating_point():
        raise InputError(f"probs must be floats of [rows, V], not {probs.dtype} {[*probs.shape]}")
    if isinstance(window, bool) or not hasattr(window, "__index__") or window < 1:
        raise InputError(f"window must be a whole number of 1 or more, not {window!r}")
    window = operator.index(window)

    probs = probs.masked_fill(probs.isnan(), 0)
    token_ids = first_ids(probs, window)
    scores = probs.gather(1, token_ids)
    is_kept = scores > 0
    if top_p < 1:
        is_kept[:, 1:] &= scores[:, :-1].double().cumsum(1) < top_p
    lengths = is_kept.sum(1).clamp(min=1)

    slots = torch.arange(window, device=probs.device)
    is_used = slots < lengths[:, None]
    sources = slots * is_used  # a later slot repeats the first
    return scores.gather(1, sources).masked_fill(~is_used, 0), token_ids.gather(1, sources), lengths


def first_ids(values: Tensor, count: int) -> Tensor:
    """The first `count` ids of each row, or all if it has fewer: by value descending, then id."""
    size = values.shape[1]
    count = min(count, size)
    # topk breaks ties in no fixed way, so it only finds the last place's value. The tokens above
    # that then outrank all, and those at it rank by id.
    least = values.topk(count).values[:, -1:]
    by_id = torch.arange(size, 0, -1, dtype=torch.int32, device=values.device)
    ranks = (by_id * (values == least)).masked_fill_(values > least, size + 1)
    ids = ranks.topk(count).indices.sort().values
    # Adding 0 turns -0.0 into 0.0.
    return ids.gather(1, (values.gather(1, ids) + 0.0).argsort(dim=1, descending=True, stable=True))
