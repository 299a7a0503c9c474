"""A linear layer with its bias, activation and residual, or a stack of experts' layers."""

import triton
import triton.language as tl

from engine.modeling import ops

LIMIT, ALPHA = tl.constexpr(ops.SWIGLU_LIMIT), tl.constexpr(ops.SWIGLU_ALPHA)


@triton.jit
def _activated(x, up, ACTIVATION: tl.constexpr):
    if ACTIVATION == "swiglu":
        x = x * tl.sigmoid(x) * up
    elif ACTIVATION == "clamped_swiglu":  # tl.minimum would lose a NaN
        x = tl.where(x > LIMIT, LIMIT, x)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        x = x * tl.sigmoid(ALPHA * x) * (up + 1)
    elif ACTIVATION is not None:  # (1 + tanh(a)) / 2 is sigmoid(2a)
        x *= tl.sigmoid(tl.fma(0.044715 * x, x, 1.0) * x * 1.5957691216057308)
        if ACTIVATION == "geglu":
            x *= up
    return x


@triton.jit(do_not_specialize=["room"], do_not_specialize_on_alignment=["count"])
def linear(
    x,
    weight,
    bias,
    residual,
    y,
    count,
    choices,
    room,
    inputs,
    outputs,
    x_stride,
    y_stride,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_GATED: tl.constexpr,
    EXPERTS: tl.constexpr,
    TO_A_ROW: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    IS_RAGGED: tl.constexpr,
):
    """A program for each tile of TOKENS by OUTPUTS. Rows from `count` on are padding.

    Each result is one sum over the inputs in order, whatever the tile. The weights are the left
    operand, so that few tokens and many compile to the same matrix instruction.

    With `choices`, an expert's rows are those that its list names, and one with none is not read.
    """
    expert = tl.program_id(2) % EXPERTS
    first = (tl.program_id(2) // EXPERTS * tl.num_programs(0) + tl.program_id(0)) * TOKENS
    count = tl.load(count + expert).to(tl.int32)
    if first >= count:
        return
    token = (first + tl.arange(0, TOKENS))[None, :]
    output = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS))[:, None]
    is_token, is_output = token < count, output < outputs
    if choices is not None:
        token = tl.load(choices + expert.to(tl.int64) * room + token, is_token, 0)
    step, in_stack = tl.arange(0, INPUTS), output + expert * outputs * (2 if IS_GATED else 1)
    x += (token // TO_A_ROW).to(tl.int64) * x_stride + step[:, None]
    weight += in_stack.to(tl.int64) * inputs + step[None, :]
    to_up = tl.cast(outputs, tl.int64) * inputs  # a gated layer's second half

    total = tl.zeros([OUTPUTS, TOKENS], tl.float32)
    up = tl.zeros([OUTPUTS, TOKENS], tl.float32)
    for start in range(0, inputs, INPUTS):
        has_x, has_weight = is_token, is_output
        if IS_RAGGED:
            has_x &= step[:, None] < inputs - start
            has_weight &= step[None, :] < inputs - start
        own = tl.load(x + start, has_x, 0)
        total = tl.dot(tl.load(weight + start, has_weight, 0), own, total, "ieee")
        if IS_GATED:
            up = tl.dot(tl.load(weight + to_up + start, has_weight, 0), own, up, "ieee")

    if bias is not None:
        total += tl.load(bias + in_stack, is_output, 0).to(tl.float32)
        if IS_GATED:
            up += tl.load(bias + outputs + in_stack, is_output, 0).to(tl.float32)
    total = _activated(total, up, ACTIVATION)
    if SOFTCAP is not None:  # tanh(a) is 2 sigmoid(2a) - 1
        total = tl.fma(tl.sigmoid(2 * SCALE / SOFTCAP * total), 2.0, -1.0) * SOFTCAP
    else:
        total *= SCALE
    is_result = is_token & is_output
    if residual is not None:
        total += tl.load(residual + token.to(tl.int64) * outputs + output, is_result, 0)
    tl.store(y + token.to(tl.int64) * y_stride + output, total, is_result)
