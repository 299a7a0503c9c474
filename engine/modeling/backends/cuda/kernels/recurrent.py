"""Convolutions and gated DeltaNet. modeling/recurrent_state.py says what a slot holds.

The first axis of each grid is the chunk, and a padding chunk has no tokens. All is float32.
"""

import triton
import triton.language as tl

_UNALIGNED = ["query_starts", "positions", "spans"]


@triton.jit
def _chunk(query_starts, positions, spans):
    """The row that position 0 would have, its first and last positions, and its state's span."""
    chunk = tl.program_id(0)
    first, last = tl.load(query_starts + chunk), tl.load(query_starts + chunk + 1)
    start, span = tl.load(positions + first, first < last, 0), spans + 3 * chunk
    slot, since, settled = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    return first - start, start, start + last - first, slot, since, settled


@triton.jit
def _input(own, earlier, position, start, is_wanted):
    """From the pass, or for an earlier position from the ring. Before the text, it is 0."""
    is_own = position >= start
    kept = tl.load(earlier, is_wanted & (position < start) & (position >= 0), 0)
    return tl.where(is_own, tl.load(own, is_wanted & is_own, 0), kept)


@triton.jit(do_not_specialize_on_alignment=_UNALIGNED)
def keep_inputs(
    query_starts,
    positions,
    spans,
    rings,
    slot_stride,
    ring_stride,
    RING_ROWS: tl.constexpr,
    x,
    stride,
    width,
    HISTORY: tl.constexpr,
    TILE: tl.constexpr,
):
    """It overwrites older rows of the ring, so it follows the launch that reads those."""
    origin, start, end, slot, _, settled = _chunk(query_starts, positions, spans)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    for position in range(tl.maximum(start, settled - HISTORY), end):
        own = tl.load(x + (origin + position) * stride + column, column < width)
        row = rings + slot * slot_stride + position % RING_ROWS * ring_stride
        tl.store(row + column, own, column < width)


@triton.jit(do_not_specialize_on_alignment=_UNALIGNED)
def convolve(
    query_starts,
    positions,
    spans,
    rings,
    slot_stride,
    ring_stride,
    RING_ROWS: tl.constexpr,
    x,
    stride,
    width,
    taps,
    bias,
    y,
    SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
):
    """A program for each chunk and tile of columns. The third axis shares out a chunk's tokens."""
    origin, start, end, slot, _, _ = _chunk(query_starts, positions, spans)
    start, end = start.to(tl.int32), end.to(tl.int32)  # or the ring's rows would spill registers
    column = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    rings += slot * slot_stride + column
    for first in range(start + tl.program_id(2) * TOKENS, end, tl.num_programs(2) * TOKENS):
        position = (first + tl.arange(0, TOKENS))[:, None]
        is_wanted = (position < end) & (column < width)
        total = tl.zeros([TOKENS, TILE], tl.float32)
        for tap in tl.static_range(SIZE):
            at = position - (SIZE - 1 - tap)
            own, earlier = (
                x + (origin + at) * stride + column,
                rings + tl.maximum(at, 0) % RING_ROWS * ring_stride,
            )
            weights = tl.load(taps + tap * width + column, column < width, 0)
            total += _input(own, earlier, at, start, is_wanted) * weights
        if bias is not None:
            total += tl.load(bias + column, column < width, 0)
        if ACTIVATION == "silu":
            total *= tl.sigmoid(total)
        tl.store(y + (origin + position) * width + column, total, is_wanted)


@triton.jit(do_not_specialize_on_alignment=_UNALIGNED)
def delta_rule(
    query_starts,
    positions,
    spans,
    rings,
    slot_stride,
    ring_stride,
    RING_ROWS: tl.constexpr,
    queries,
    keys,
    values,
    gates,
    query_stride,
    key_stride,
    value_stride,
    gate_stride,
    rates,
    biases,
    matrices,
    y,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program for each chunk, value head and strip of its matrix, which stays in registers.

    Replayed, settled and drafted tokens go through one loop, and so through the same instructions.
    """
    origin, start, end, slot, since, settled = _chunk(query_starts, positions, spans)
    if start == end:
        return
    head, row = tl.program_id(1), tl.arange(0, KEY_WIDTH)[:, None]
    column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    is_row, is_column = row < KEY_SIZE, column < VALUE_SIZE
    in_keys, in_values = head // GROUP * KEY_SIZE + row, head * VALUE_SIZE + column
    matrices += slot * slot_stride + (head * KEY_SIZE + row) * VALUE_SIZE + column
    state = tl.load(matrices, is_row & is_column & (since > 0), 0)
    rate, bias, is_head = tl.load(rates + head), tl.load(biases + head), head < HEADS

    for position in range(since, end):
        token, ring = (
            origin + position,
            rings + slot * slot_stride + position % RING_ROWS * ring_stride,
        )
        key = _input(keys + token * key_stride + in_keys, ring + in_keys, position, start, is_row)
        ring += HEADS // GROUP * KEY_SIZE
        own = values + token * value_stride + in_values
        value = _input(own, ring + in_values, position, start, is_column)
        own_gates, ring = gates + token * gate_stride + head, ring + HEADS * VALUE_SIZE + head
        beta = tl.sigmoid(_input(own_gates, ring, position, start, is_head))
        a = _input(own_gates + HEADS, ring + HEADS, position, start, is_head) + bias
        state *= tl.exp(rate * tl.where(a > 20, a, tl.log(1 + tl.exp(a))))
        state += key * (beta * (value - tl.sum(key * state, 0, keep_dims=True)))
        if position + 1 == settled:
            tl.store(matrices, state, is_row & is_column)
        query = tl.load(queries + token * query_stride + in_keys, is_row & (position >= start), 0)
        result = tl.sum(query * state, 0, keep_dims=True)
        tl.store(
            y + token * HEADS * VALUE_SIZE + in_values, result, is_column & (position >= start)
        )
