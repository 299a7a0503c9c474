"""Numbers that arithmetic goes wrong on."""

import math

import torch

_EXTREMES = [0.0, -0.0, 1e-45, -1e-45, 1e-38, 65504, -65504, 3.4e38, -3.4e38, -math.inf]


def hostile_rows(rng, rows, size, dtype=torch.float32):
    """Each row is of one kind, and some also hold a NaN or +inf."""
    normal = torch.randn(rows, size)
    info, whole = torch.finfo(dtype), torch.int32 if dtype.itemsize == 4 else torch.int16
    patterns = torch.randint(
        torch.iinfo(whole).min, torch.iinfo(whole).max, (rows, size), dtype=whole
    )
    kinds = [
        lambda: normal * rng.choice([0.01, 1, 10]),
        lambda: (normal * rng.choice([1e-42, 1e-6, 2e4, 1e38])).clamp(info.min, info.max),
        lambda: normal.round(),
        lambda: normal[:, :1].expand(rows, size),
        lambda: normal.sort(descending=rng.random() < 0.5).values,
        lambda: normal.masked_fill(torch.rand(rows, size) < rng.choice([0.5, 0.99, 1]), -math.inf),
        lambda: torch.tensor(_EXTREMES).clamp(max=info.max)[torch.randint(10, (rows, size))],
        lambda: patterns.view(dtype).nan_to_num(0, neginf=-math.inf),
    ]
    first, second = (kind().to(dtype) for kind in rng.choices(kinds, k=2))
    x = torch.where(torch.rand(rows, 1) < 0.5, first, second)
    spoiled = (torch.rand(rows) < 0.05).nonzero()[:, 0]
    x[spoiled, torch.randint(size, spoiled.shape)] = rng.choice([math.nan, -math.nan, math.inf])
    return x
