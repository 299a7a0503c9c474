"""modeling/logprobs.py's table as one launch, with bits that no other row changes."""

import torch
from torch import Tensor

from engine.modeling.backends.cuda.kernels import launch
from engine.modeling.backends.cuda.kernels.logprobs import logprobs
from engine.modeling.backends.cuda.tiles import padded

MOST_LANES = 4096


def logprob_table(logits: Tensor, rows: Tensor, token_ids: Tensor, count: int) -> Tensor:
    size = logits.shape[1]
    lanes = min(padded(size, 256), MOST_LANES)
    table = logits.new_empty(len(rows), 3 + 2 * count, dtype=torch.float64)
    with torch.cuda.device_of(logits):
        launch(
            logprobs,
            (len(rows),),
            *(logits, rows, token_ids, table, logits.stride(0), size, count),
            *(lanes, padded(-(-size // lanes))),
            num_warps=lanes // 256,
        )
    return table
