"""Around a mixture's two products, which are linear.py's. Choice n is one of token n // TOP_K's."""

import triton
import triton.language as tl


@triton.jit
def route(
    scores,
    scales,
    experts,
    shares,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZES: tl.constexpr,
):
    """A program for each token. Whatever its scores are, it chooses TOP_K different experts."""
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    own = tl.load(scores + row * COUNT + expert, expert < COUNT, 0)
    poison = own * 0.0
    left = tl.where(expert < COUNT, tl.where(poison == 0, own, 0), -float("inf"))
    weights, rank = tl.exp(left - tl.max(left)), tl.full([WIDTH], TOP_K, tl.int32)
    for place in tl.static_range(TOP_K):
        is_best = expert == tl.min(tl.where(left == tl.max(left), expert, WIDTH))
        rank, left = tl.where(is_best, place, rank), tl.where(is_best, -float("inf"), left)
    is_chosen = rank < TOP_K
    weights /= tl.sum((tl.where(is_chosen, weights, 0) if RENORMALIZES else weights) + poison)
    if scales is not None:
        weights *= tl.load(scales + expert, is_chosen, 0)
    tl.store(experts + row * TOP_K + rank, expert, is_chosen)
    tl.store(shares + row * TOP_K + rank, weights, is_chosen)


@triton.jit(do_not_specialize=["room"], do_not_specialize_on_alignment=["count"])
def group(experts, count, choices, counts, room, TOP_K: tl.constexpr, TILE: tl.constexpr):
    """A program for each expert, which lists the choices of it among `count` tokens'."""
    expert, total, found = tl.program_id(0), tl.load(count).to(tl.int32) * TOP_K, 0
    for first in range(0, total, TILE):
        choice = first + tl.arange(0, TILE)
        is_own = tl.load(experts + choice, choice < total, -1) == expert
        place = found + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(choices + expert.to(tl.int64) * room + place, choice, is_own)
        found += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, found)


@triton.jit
def combine(results, shares, residual, y, width, TOP_K: tl.constexpr, TILE: tl.constexpr):
    """A program for each token and tile of its columns. It adds the best expert's result first."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total, is_column = tl.zeros([TILE], tl.float32), column < width
    for rank in tl.static_range(TOP_K):
        choice = row * TOP_K + rank
        total += tl.load(shares + choice) * tl.load(results + choice * width + column, is_column)
    if residual is not None:
        total += tl.load(residual + row * width + column, is_column)
    tl.store(y + row * width + column, total, is_column)
