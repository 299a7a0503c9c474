"""Logprobs in plain torch: the log-softmax of raw logits, before any setting applies."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from engine.sampling.candidates import first_ids
from engine.system.threads import torch_threads, usable_threads

LogprobTable = Callable[[Tensor, Tensor, Tensor, int], Tensor]

# Rows go in groups of this many logits, which bounds the temporaries.
LOGITS_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 25}
GROUPS_A_THREAD = 2  # fewer take less time than starting one


def logprob_table(logits: Tensor, rows: Tensor, token_ids: Tensor, count: int) -> Tensor:
    """A line of float64 for each of these rows: its token's rank in the sampler's order, then
    pairs of an id and its logprob, for that token and for the `count` best.

    An id outside the row stands for the nearest one. `count` is the row's width at most.
    """
    group = max(1, LOGITS_AT_ONCE[logits.device.type] // logits.shape[1])
    parts, lines = (rows.split(group), token_ids.split(group)), partial(_lines, logits, count)
    # torch may be held to one thread here, so the groups are shared out whole.
    threads = min(usable_threads(), len(parts[0]) // GROUPS_A_THREAD) if logits.is_cpu else 1
    if threads <= 1:
        return torch.cat(list(map(lines, *parts)))
    with ThreadPoolExecutor(threads) as pool:
        return torch.cat(list(pool.map(torch_threads(is_serial=True)(lines), *parts)))


def _lines(logits: Tensor, count: int, rows: Tensor, token_ids: Tensor) -> Tensor:
    logits = logits.index_select(0, rows).float()
    ids = token_ids.clamp(0, logits.shape[1] - 1)[:, None]
    own = logits.gather(1, ids)
    has_lower_id = torch.arange(logits.shape[1], device=logits.device) < ids
    ranks = 1 + torch.where(has_lower_id, logits >= own, logits > own).sum(1, keepdim=True)
    if count:
        ids = torch.cat([ids, first_ids(logits, count)], dim=1)
    pairs = torch.stack([ids.double(), logits.log_softmax(1).gather(1, ids).double()], dim=2)
    return torch.cat([ranks.double(), pairs.flatten(1)], dim=1)
