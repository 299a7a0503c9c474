"""A batch's layout, worked out on the device so that a CUDA graph can hold it."""

import triton
import triton.language as tl


@triton.jit
def unpack(
    packed,
    token_ids,
    positions,
    slot_mapping,
    query_starts,
    logit_indices,
    table_starts,
    window_slots,
    window_starts,
    spans,
    TILE: tl.constexpr,
):
    """Copies a ForwardBatch's parts to fixed addresses, and pads them. The tables stay in place."""
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tokens, logits, chunks = tl.load(packed), tl.load(packed + 1), tl.load(packed + 2)
    part = packed + 3 + at
    tl.store(token_ids + at, tl.load(part, at < tokens, 0))
    tl.store(positions + at, tl.load(part + tokens, at < tokens, 0))
    tl.store(slot_mapping + at, tl.load(part + 2 * tokens, at < tokens, -1))
    part += 3 * tokens
    tl.store(query_starts + at, tl.load(part, at < chunks, tokens))
    tl.store(logit_indices + at, tl.load(part + chunks + 1, at < logits, 0))
    part += chunks + 1 + logits
    tables = 3 + 3 * tokens + 2 * chunks + 1 + logits
    if window_slots is not None:
        tables += tokens + chunks
    if spans is not None:
        tables += 3 * chunks
    tl.store(table_starts + at, tables + tl.load(part, at < chunks, 0))
    part += chunks
    if window_slots is not None:
        tl.store(window_slots + at, tl.load(part, at < tokens, -1))
        tl.store(window_starts + at, tables + tl.load(part + tokens, at < chunks, 0))
        part += tokens + chunks
    if spans is not None:
        for field in tl.static_range(3):
            tl.store(spans + 3 * at + field, tl.load(part + 2 * at + field, at < chunks, 0))


@triton.jit(do_not_specialize_on_alignment=["positions", "query_starts", "table_starts"])
def list_tiles(positions, query_starts, table_starts, tiles, TOKENS: tl.constexpr):
    """Cuts each chunk into tiles of TOKENS: the first token, how many, its position, its table.

    A chunk's first tile goes to place `first // TOKENS + chunk`, which no earlier chunk's reach.
    """
    chunk, lanes = tl.program_id(0), tl.arange(0, 32)
    first, end = tl.load(query_starts + chunk), tl.load(query_starts + chunk + 1)
    for done in range(0, tl.cdiv(end - first, TOKENS).to(tl.int32), 32):
        token = first + (done + lanes) * TOKENS
        tile, is_tile = tiles + 4 * (token // TOKENS + chunk), token < end
        tl.store(tile, token, is_tile)
        tl.store(tile + 1, tl.minimum(end - token, TOKENS), is_tile)
        tl.store(tile + 2, tl.load(positions + token, is_tile), is_tile)
        tl.store(tile + 3, tl.load(table_starts + chunk), is_tile)
