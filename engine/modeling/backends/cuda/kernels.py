"""Paged attention in Triton, which comes with torch's GPU builds. attention.py launches it.

A cache is [slots, heads, size]. Sizes in capitals are constants of one compiled kernel.
"""

import triton
import triton.language as tl


@triton.jit
def _load_rows(start, rows, is_wanted, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Rows of SIZE numbers, as WIDTH. All else is 0, and is not read."""
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.load(start + rows[:, None] * SIZE + columns, is_wanted[:, None] & (columns < SIZE), 0)


@triton.jit
def _store_rows(start, rows, is_wanted, numbers, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    tl.store(start + rows[:, None] * SIZE + columns, numbers, is_wanted[:, None] & (columns < SIZE))


@triton.jit(do_not_specialize_on_alignment=["slot_mapping"])
def store(
    key,
    value,
    keys,
    values,
    slot_mapping,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
):
    """A program for each token and head."""
    token, head = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1)
    slot = tl.load(slot_mapping + token)
    is_real = slot >= 0
    own_key = _load_rows(key, token * HEADS + head, is_real, KEY_SIZE, KEY_WIDTH).to(tl.float32)
    own_value = _load_rows(value, token * HEADS + head, is_real, VALUE_SIZE, VALUE_WIDTH)
    # As in the reference, a bad value's NaN moves to its key, where a mask can hide it.
    poison = own_value.to(tl.float32) * 0.0
    _store_rows(keys, slot * HEADS + head, is_real, own_key + tl.sum(poison), KEY_SIZE, KEY_WIDTH)
    own_value = tl.where(poison == 0, own_value, 0)
    _store_rows(values, slot * HEADS + head, is_real, own_value, VALUE_SIZE, VALUE_WIDTH)


@triton.jit(do_not_specialize_on_alignment=["positions", "query_starts", "table_starts", "tables"])
def attend(
    query,
    keys,
    values,
    result,
    positions,
    query_starts,
    table_starts,
    tables,
    scale,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Programs for each chunk and key head, which share out its queries in tiles of QUERIES.

    The GROUP heads that share a key head lie in one tile, so a key is read once for all of them.
    """
    chunk, head = tl.program_id(0), tl.program_id(1)
    first = tl.load(query_starts + chunk)
    count = (tl.load(query_starts + chunk + 1) - first).to(tl.int32) * GROUP
    table = tables + tl.load(table_starts + chunk)
    for tile in range(tl.program_id(2) * QUERIES, count, tl.num_programs(2) * QUERIES):
        index = tile + tl.arange(0, QUERIES)
        is_query = index < count
        token = first + tl.minimum(index, count - 1) // GROUP
        rows = (token * HEADS + head) * GROUP + index % GROUP
        own = _load_rows(query, rows, is_query, KEY_SIZE, KEY_WIDTH).to(keys.dtype.element_ty)
        position = tl.load(positions + token).to(tl.int32)
        end = tl.max(position) + 1
        oldest = tl.maximum(tl.min(position) + 1 - WINDOW, 0) if WINDOW else 0

        # The softmax of the keys so far: its largest score, its sum, and its weighted values.
        largest = tl.full([QUERIES], -1e30, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        mixed = tl.zeros([QUERIES, VALUE_WIDTH], tl.float32)
        for start in range(oldest // KEYS * KEYS, end, KEYS):
            seen = start + tl.arange(0, KEYS)
            is_key = seen < end
            slot = tl.load(table + seen // BLOCK_SIZE, is_key, 0) * BLOCK_SIZE
            at = (slot + seen % BLOCK_SIZE) * HEADS + head
            key = _load_rows(keys, at, is_key, KEY_SIZE, KEY_WIDTH)
            value = _load_rows(values, at, is_key, VALUE_SIZE, VALUE_WIDTH)

            scores = tl.dot(own, tl.trans(key), input_precision="ieee") * scale
            if SOFTCAP is not None:
                scores = SOFTCAP * (2 * tl.sigmoid(2 / SOFTCAP * scores) - 1)  # tanh
            distance = position[:, None] - seen[None, :]
            is_visible = (distance >= 0) & (distance < WINDOW) if WINDOW else distance >= 0
            scores = tl.where(is_visible, scores, -float("inf"))

            new_largest = tl.maximum(largest, tl.max(scores, 1))
            weights, decay = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
            largest, total = new_largest, total * decay + tl.sum(weights, 1)
            weighted = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
            mixed = mixed * decay[:, None] + weighted
        _store_rows(result, rows, is_query, mixed / total[:, None], VALUE_SIZE, VALUE_WIDTH)
