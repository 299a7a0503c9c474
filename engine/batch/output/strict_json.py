"""What stands for the numbers that JSON cannot hold."""

import math

IMPOSSIBLE = -9999.0  # as OpenAI writes a logprob of -inf


def finite_logprob(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else IMPOSSIBLE
