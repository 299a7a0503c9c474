from enum import IntEnum
from typing import NamedTuple

from torch import Tensor


class Status(IntEnum):
    OK = 0
    BAD_LOGITS = 1  # a NaN or +inf
    NO_CANDIDATE = 2  # every token is masked or -inf
    UNWRITTEN = 3  # set before each call, so that a stale id cannot pass for a fresh one


class SamplerOutput(NamedTuple):
    """A failed row has id 0."""

    token_ids: Tensor  # int64 [rows]
    status: Tensor  # int32 [rows]
