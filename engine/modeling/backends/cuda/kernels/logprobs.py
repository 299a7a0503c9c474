"""The table of modeling/logprobs.py, in one launch."""

import triton
import triton.language as tl


@triton.jit
def _first(values, ids, size):
    """By value descending, then by id."""
    value = tl.max(values)
    return value, tl.min(tl.where(values == value, ids, size))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["rows", "token_ids"])
def logprobs(
    logits,
    rows,
    token_ids,
    table,
    stride,
    size,
    count,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """A program for each row. Lane i has the ids i, i + LANES, ..., and offers its best one."""
    place, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    logits += tl.load(rows + place) * stride
    table += place * (3 + 2 * count)
    chosen = tl.minimum(tl.maximum(tl.load(token_ids + place), 0), size - 1).to(tl.int32)
    own = tl.load(logits + chosen)

    best, best_ids = tl.full([LANES], -float("inf"), tl.float32), tl.minimum(lanes, size)
    before = tl.zeros([LANES], tl.int32)
    for start in tl.range(0, size, LANES, loop_unroll_factor=4):
        ids = start + lanes
        values = tl.load(logits + ids, ids < size, -float("inf"))
        before += tl.where(ids < chosen, values >= own, values > own).to(tl.int32)
        best_ids = tl.where(values > best, ids, best_ids)
        best = tl.where(values > best, values, best)
    largest, total = tl.max(best), tl.zeros([LANES], tl.float32)
    for start in tl.range(0, size, LANES, loop_unroll_factor=4):
        ids = start + lanes
        total += tl.exp(tl.load(logits + ids, ids < size, -float("inf")) - largest)
    log_total = tl.log(tl.sum(total))
    tl.store(table, 1 + tl.sum(before))
    tl.store(table + 1, chosen)
    tl.store(table + 2, own - largest - log_total)

    for rank in range(count):
        value, token = _first(best, best_ids, size)
        tl.store(table + 3 + 2 * rank, token)
        tl.store(table + 4 + 2 * rank, value - largest - log_total)
        column = token % LANES + LANES * tl.arange(0, DEPTH)
        others = tl.load(logits + column, column < size, -float("inf"))
        is_later = (column < size) & tl.where(column > token, others <= value, others < value)
        others, column = tl.where(is_later, others, -float("inf")), tl.where(is_later, column, size)
        next_value, next_token = _first(others, column, size)
        best = tl.where(lanes == token % LANES, next_value, best)
        best_ids = tl.where(lanes == token % LANES, next_token, best_ids)
