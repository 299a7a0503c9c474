"""Paged attention. A cache is [slots, heads, size].

The keys are dealt out to SPLITS splits by their position, in runs of RUN tiles of KEYS. Each split
has a softmax of its own, and those are merged in order. So one program may do all of a query's
splits, or each may have its own, and the bits are the same.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LEAST_SCORE = tl.constexpr(-1e30)  # finite, so that a softmax over no keys makes no NaN


@triton.jit
def _load_rows(start, rows, is_wanted, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Rows of SIZE numbers, as WIDTH. All else is 0, and is not read."""
    columns = tl.arange(0, WIDTH)[None, :]
    start += rows[:, None].to(tl.int64) * SIZE
    return tl.load(start + columns, is_wanted[:, None] & (columns < SIZE), 0)


@triton.jit
def _store_rows(start, rows, is_wanted, numbers, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    start += rows[:, None].to(tl.int64) * SIZE
    tl.store(start + columns, numbers, is_wanted[:, None] & (columns < SIZE))


@triton.jit
def _rotated(
    x, heads, is_head, angles, token, TURNED: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr
):
    """The first TURNED numbers of each head are turned."""
    own = _load_rows(x, heads, is_head, SIZE, WIDTH).to(tl.float32)
    if angles is not None:
        HALF: tl.constexpr = TURNED // 2
        column = tl.arange(0, WIDTH)[None, :]
        is_number = is_head[:, None] & (column < TURNED)
        other = tl.load(x + heads[:, None] * SIZE + (column + HALF) % TURNED, is_number, 0)
        cos = tl.load(angles + token * TURNED + column % HALF)
        sin = tl.load(angles + token * TURNED + HALF + column % HALF)
        turned = tl.fma(own, cos, other * tl.where(column < HALF, -sin, sin))
        own = tl.where(is_number, turned, own)
    return own


@triton.jit(do_not_specialize_on_alignment=["slot_mapping"])
def rotate_and_store(
    query,
    key,
    value,
    query_angles,
    key_angles,
    queries,
    keys,
    values,
    slot_mapping,
    query_stride,
    key_stride,
    value_stride,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    TURNED: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
):
    """A program for each token and key head. A padding token has the slot -1."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) + tl.arange(0, 1)
    group = tl.program_id(1) * GROUP + tl.arange(0, GROUP_WIDTH)
    in_group = tl.arange(0, GROUP_WIDTH) < GROUP
    query += token * query_stride
    own_query = _rotated(query, group, in_group, query_angles, token, TURNED, KEY_SIZE, KEY_WIDTH)
    _store_rows(queries, token * HEADS * GROUP + group, in_group, own_query, KEY_SIZE, KEY_WIDTH)
    if key is not None:  # or the layer shares an earlier one's
        slot = tl.load(slot_mapping + token + tl.arange(0, 1))
        at, is_head, is_real = slot * HEADS + head, head < HEADS, slot >= 0
        key, value = key + token * key_stride, value + token * value_stride
        own_key = _rotated(key, head, is_head, key_angles, token, TURNED, KEY_SIZE, KEY_WIDTH)
        own = _load_rows(value, head, is_head, VALUE_SIZE, VALUE_WIDTH).to(values.dtype.element_ty)
        # As in the reference, a bad value's NaN moves to its key, where a mask can hide it.
        poison = own.to(tl.float32) * 0.0
        _store_rows(keys, at, is_real, own_key + tl.sum(poison), KEY_SIZE, KEY_WIDTH)
        _store_rows(values, at, is_real, tl.where(poison == 0, own, 0), VALUE_SIZE, VALUE_WIDTH)


@triton.jit
def _in_split(key_tiles, split, RUN: tl.constexpr, SPLITS: tl.constexpr):
    """How many of the first key tiles this split has."""
    in_last_round = key_tiles % (RUN * SPLITS) - split * RUN
    return key_tiles // (RUN * SPLITS) * RUN + tl.minimum(tl.maximum(in_last_round, 0), RUN)


@triton.jit
def _empty_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """The largest score so far, the sum of the weights, and the weighted values."""
    largest, total = tl.full([ROWS], LEAST_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
    return largest, total, tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def _first_softmax(sinks, heads, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """That into which the splits are merged. A sink is a score with no value."""
    largest, total, mixed = _empty_softmax(ROWS, WIDTH)
    if sinks is not None:
        largest, total = tl.load(sinks + heads) * LOG2_E, total + 1
    return largest, total, mixed


@triton.jit
def _merged(largest, total, mixed, other_largest, other_total, other_mixed):
    both = tl.maximum(largest, other_largest)
    own, other = tl.exp2(largest - both), tl.exp2(other_largest - both)
    total = tl.fma(total, own, other_total * other)
    return both, total, tl.fma(mixed, own[:, None], other_mixed * other[:, None])


@triton.jit(do_not_specialize_on_alignment=["tables"])
def attend(
    queries,
    keys,
    values,
    result,
    split_values,
    split_sums,
    tiles,
    tables,
    sinks,
    scale,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    RUN: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """A program for each tile of tokens and key head; with `split_values`, for each split too.

    The GROUP heads that share a key head lie in one tile, so a key is read once for all of them.
    Scores are in units of log 2.
    """
    tile, head = tiles + 4 * (tl.program_id(0) // HEADS), tl.program_id(0) % HEADS
    first, count = tl.load(tile).to(tl.int32), tl.load(tile + 1).to(tl.int32)
    start, table = tl.load(tile + 2).to(tl.int32), tables + tl.load(tile + 3)
    end = start + count
    first_split, last_split = tl.program_id(1), tl.minimum(tl.cdiv(end, RUN * KEYS), SPLITS)
    if first_split >= last_split:  # as for an unused place in the list, which is all 0
        return
    index = tl.arange(0, QUERIES)
    is_query = index < count * GROUP
    position = start + tl.minimum(index // GROUP, count - 1)
    rows = ((first + index // GROUP) * HEADS + head) * GROUP + index % GROUP
    query = _load_rows(queries, rows, is_query, KEY_SIZE, KEY_WIDTH)
    oldest = tl.maximum(start + 1 - WINDOW, 0) if WINDOW else 0

    heads = head * GROUP + index % GROUP
    all_largest, all_total, all_mixed = _first_softmax(sinks, heads, QUERIES, VALUE_WIDTH)
    for split in range(first_split, last_split, tl.num_programs(1)):
        largest, total, mixed = _empty_softmax(QUERIES, VALUE_WIDTH)
        skipped = _in_split(oldest // KEYS, split, RUN, SPLITS)
        for turn in range(skipped, _in_split(tl.cdiv(end, KEYS), split, RUN, SPLITS)):
            seen = ((turn // RUN * SPLITS + split) * RUN + turn % RUN) * KEYS + tl.arange(0, KEYS)
            is_key = (seen < end) & (seen >= oldest)  # a block that the window has passed is gone
            block = tl.load(table + seen // BLOCK_SIZE, is_key, 0).to(tl.int32)
            slot = block * BLOCK_SIZE + seen % BLOCK_SIZE
            key = _load_rows(keys, slot * HEADS + head, is_key, KEY_SIZE, KEY_WIDTH)
            value = _load_rows(values, slot * HEADS + head, is_key, VALUE_SIZE, VALUE_WIDTH)

            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            if SOFTCAP is not None:  # tanh(a) is 2 sigmoid(2a) - 1
                scores = tl.fma(tl.sigmoid(2 / SOFTCAP * scores), 2.0, -1.0) * SOFTCAP
            distance = position[:, None] - seen[None, :]
            is_visible = (distance >= 0) & (distance < WINDOW) if WINDOW else distance >= 0
            scores = tl.where(is_visible, scores * LOG2_E, -float("inf"))

            new_largest = tl.maximum(largest, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
            largest, total = new_largest, tl.fma(total, decay, tl.sum(weights, 1))
            mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], "ieee")

        if split_values is None:
            all_largest, all_total, all_mixed = _merged(
                all_largest, all_total, all_mixed, largest, total, mixed
            )
        else:
            at = rows * SPLITS + split
            _store_rows(split_values, at, is_query, mixed, VALUE_SIZE, VALUE_WIDTH)
            tl.store(split_sums + 2 * at, largest, is_query)
            tl.store(split_sums + 2 * at + 1, total, is_query)
    if split_values is None:
        all_mixed *= (1 / all_total)[:, None]
        _store_rows(result, rows, is_query, all_mixed, VALUE_SIZE, VALUE_WIDTH)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def merge(
    split_values,
    split_sums,
    positions,
    sinks,
    result,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    RUN_KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """A program for each token and query head."""
    row = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1) + tl.arange(0, 1)
    position = tl.load(positions + tl.program_id(0) + tl.arange(0, 1))
    largest, total, mixed = _first_softmax(
        sinks, tl.program_id(1) + tl.arange(0, 1), 1, VALUE_WIDTH
    )
    for split in tl.static_range(SPLITS):  # unrolled, so that all its loads are in flight at once
        at, has_keys = row * SPLITS + split, position >= split * RUN_KEYS
        largest, total, mixed = _merged(
            largest,
            total,
            mixed,
            tl.load(split_sums + 2 * at, has_keys, LEAST_SCORE),
            tl.load(split_sums + 2 * at + 1, has_keys, 0),
            _load_rows(split_values, at, has_keys, VALUE_SIZE, VALUE_WIDTH),
        )
    _store_rows(result, row, row >= 0, mixed * (1 / total)[:, None], VALUE_SIZE, VALUE_WIDTH)
