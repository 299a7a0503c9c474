"""The change in perplexity between two scores of the same rows, and how sure that is."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.evaluate.scoring import Score, perplexity_of

RESAMPLES = 2000
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Change:
    perplexity: list[float]  # of A and of B
    tokens: list[int]
    change: float  # B's over A's, less 1
    interval: list[float] | None  # of the change; one row gives none


def paired_change(rows: Sequence[Sequence[Sequence[Score]]]) -> Change | None:
    """From scores by row, side and sample. None if a side has no token.

    Whole rows are resampled, since a text's tokens depend on each other.
    """
    sums = torch.tensor(  # [rows, sides, (logprob, tokens)]
        [
            [[sum(s.logprob for s in side), sum(s.tokens for s in side)] for side in row]
            for row in rows
        ],
        dtype=torch.float64,
    )
    sums = sums[sums[:, :, 1].any(1)]
    logprobs, tokens = sums.sum(0).T.tolist()
    if not all(tokens):
        return None
    interval = None
    if len(sums) > 1:
        generator = torch.Generator().manual_seed(0)
        picks = (
            torch.randint(len(sums), [len(sums)], generator=generator) for _ in range(RESAMPLES)
        )
        changes = _change(torch.stack([sums[each].sum(0) for each in picks]))
        tails = changes.new_tensor([1 - CONFIDENCE, 1 + CONFIDENCE]) / 2
        interval = changes.nanquantile(tails).tolist()
    perplexities = list(map(perplexity_of, logprobs, tokens))
    return Change(perplexities, list(map(int, tokens)), float(_change(sums.sum(0))), interval)


def _change(sums: Tensor) -> Tensor:
    means = sums[..., 0] / sums[..., 1]
    return (means[..., 0] - means[..., 1]).clamp(max=700).expm1()
