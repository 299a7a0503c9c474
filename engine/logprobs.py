"""Logprobs: the log-softmax of raw logits, before masks, penalties and temperature."""

import math

import torch
from torch import Tensor

from engine.detokenizer import Vocabulary
from engine.results import Logprob, Logprobs
from engine.sampling.gate import CAUSES, RowError
from engine.sampling.output import Status


def logprobs_at(logits: Tensor, chosen: int, count: int, vocabulary: Vocabulary) -> Logprobs:
    """The chosen token and the `count` best of one row. Ranks follow the sampler's order."""
    logits = logits.float()
    logprobs = logits.log_softmax(0)
    if math.isnan(logprobs[chosen]):
        raise RowError(CAUSES[Status.BAD_LOGITS])

    own = logits[chosen]
    ranks = {chosen: 1 + int((logits[:chosen] >= own).sum() + (logits[chosen:] > own).sum())}
    if count:
        # topk alone would break ties in no fixed way.
        least = logits.topk(min(count, len(logits))).values[-1]
        ids = torch.nonzero(logits >= least)[:, 0]
        best = ids[logits[ids].argsort(descending=True, stable=True)[:count]]
        ranks |= {token: rank for rank, token in enumerate(best.tolist(), 1)}
    values = logprobs[list(ranks)].tolist()
    return {
        token: Logprob(value, rank, vocabulary.spell(token))
        for (token, rank), value in zip(ranks.items(), values, strict=True)
    }
