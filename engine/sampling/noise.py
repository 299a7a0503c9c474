"""A token's Exp(1) noise, in plain torch. csrc/sampler/noise.h is the kernels' copy.

The largest weight / noise wins: this is the Gumbel-max trick, without its logarithms.
A 32-bit word lives in an int64 here.
"""

import torch
from torch import Tensor

NOISE_BLOCK = 64
WORD = 2**32 - 1

Word = Tensor | int


def philox(counter: tuple[Tensor, Word, Word, Word], key: tuple[Word, Word]) -> Tensor:
    """Philox4x32-10. The arguments broadcast, and the four output words are the last dimension."""
    a, b, c, d = torch.broadcast_tensors(
        *(torch.as_tensor(word, device=counter[0].device) for word in counter)
    )
    key_low, key_high = key
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57  # these wrap, and keep all 64 bits
        a, b = (second >> 32) & WORD ^ b ^ key_low, second & WORD
        c, d = (first >> 32) & WORD ^ d ^ key_high, first & WORD
        key_low, key_high = (key_low + 0x9E3779B9) & WORD, (key_high + 0xBB67AE85) & WORD
    return torch.stack([a, b, c, d], dim=-1)


def exponential(bits: Tensor) -> Tensor:
    """Finite and above 0 for all bits: float64 holds the uniform exactly, so it is never 1."""
    return -torch.log1p(-(bits.double() + 0.5) / 2**32)


def noise(keys: list[int], positions: Tensor, vocab_size: int) -> Tensor:
    """float64 [rows, vocab_size]."""
    device = positions.device
    halves = torch.tensor([[key & WORD, key >> 32] for key in keys], device=device)
    key, position = (halves[:, :1], halves[:, 1:]), positions[:, None] & WORD
    ids = torch.arange(vocab_size, device=device)

    of_block = philox((ids[::NOISE_BLOCK] // NOISE_BLOCK, position, 0, 0), key)
    floor = exponential(of_block[..., 0])[:, ids // NOISE_BLOCK] / NOISE_BLOCK
    leader = of_block[:, ids // NOISE_BLOCK, 1] % NOISE_BLOCK
    of_token = philox((ids[::4] // 4, position, 1, 0), key).flatten(1)[:, :vocab_size]
    return torch.where(ids % NOISE_BLOCK == leader, floor, floor + exponential(of_token))
