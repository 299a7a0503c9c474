"""What works on each token's row alone. A padding row may hold anything, and is never used."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize_on_alignment=["indices"])
def gather(table, indices, residual, y, width, stride, SCALE: tl.constexpr, TILE: tl.constexpr):
    """An embedding, a selection or a copy. A program for each row and tile of its columns."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    is_column = column < width
    index = row if indices is None else tl.load(indices + row)
    own = tl.load(table + index * stride + column, is_column).to(tl.float32)
    own *= SCALE
    if residual is not None:
        own += tl.load(residual + row * width + column, is_column)
    tl.store(y + row * width + column, own, is_column)


@triton.jit
def multiply(
    x,
    gate,
    residual,
    y,
    stride,
    gate_stride,
    width,
    IS_ONE_NUMBER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
):
    """A program for each row and tile of its columns."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    is_column, gate = column < width, gate + row * gate_stride
    own = tl.load(gate) if IS_ONE_NUMBER else tl.load(gate + column, is_column)
    if ACTIVATION == "silu":
        own *= tl.sigmoid(own)
    elif ACTIVATION == "sigmoid":
        own = tl.sigmoid(own)
    result = tl.load(x + row * stride + column, is_column) * own
    if residual is not None:
        result += tl.load(residual + row * width + column, is_column)
    tl.store(y + row * width + column, result, is_column)


@triton.jit
def norm(
    x,
    gain,
    shift,
    residual,
    y,
    stride,
    epsilon,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A program for each row, of PARTS parts of SIZE. With a shift it is a layer norm."""
    row = tl.program_id(0).to(tl.int64)
    part, column = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    is_number = (part < PARTS) & (column < SIZE)
    own = tl.load(x + row * stride + part * SIZE + column, is_number, 0)
    gains = tl.load(gain + column, column < SIZE)
    if shift is not None:
        own = tl.where(is_number, own - tl.sum(own, 1, keep_dims=True) / SIZE, 0)
    own = own * tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + epsilon) * gains
    if shift is not None:
        own += tl.load(shift + column, column < SIZE)
    at = (row * PARTS + part) * SIZE + column
    if residual is not None:
        own += tl.load(residual + at, is_number)
    tl.store(y + at, own, is_number)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def angles(
    positions,
    frequencies,
    y,
    scale,
    GROWTH: tl.constexpr,
    PERIOD: tl.constexpr,
    OFFSET: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    position = tl.load(positions + row) + OFFSET
    if GROWTH != 0:
        scale *= 1 + GROWTH * tl.log((1 + position // PERIOD).to(tl.float32))
    angle = position.to(tl.float32) * tl.load(frequencies + column, column < SIZE)
    tl.store(y + 2 * row * SIZE + column, tl.cos(angle) * scale, column < SIZE)
    tl.store(y + (2 * row + 1) * SIZE + column, tl.sin(angle) * scale, column < SIZE)
