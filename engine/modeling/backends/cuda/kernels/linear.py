"""A linear layer with its bias, activation and residual."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize_on_alignment=["count"])
def linear(
    x,
    weight,
    bias,
    residual,
    y,
    count,
    inputs,
    outputs,
    x_stride,
    y_stride,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    IS_RAGGED: tl.constexpr,
):
    """A program for each tile of TOKENS by OUTPUTS. Rows from `count` on are padding.

    Each result is one sum over the inputs in order, whatever the tile. The weights are the left
    operand, so that few tokens and many compile to the same matrix instruction.
    """
    first = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * TOKENS
    count = tl.load(count).to(tl.int32)
    if first >= count:
        return
    token = (first + tl.arange(0, TOKENS))[None, :]
    output = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS))[:, None]
    is_token, is_output = token < count, output < outputs
    step = tl.arange(0, INPUTS)
    x += token.to(tl.int64) * x_stride + step[:, None]
    weight += output.to(tl.int64) * inputs + step[None, :]
    to_up = tl.cast(outputs, tl.int64) * inputs  # SwiGLU's second half

    total = tl.zeros([OUTPUTS, TOKENS], tl.float32)
    up = tl.zeros([OUTPUTS, TOKENS], tl.float32)
    for start in range(0, inputs, INPUTS):
        has_x, has_weight = is_token, is_output
        if IS_RAGGED:
            has_x &= step[:, None] < inputs - start
            has_weight &= step[None, :] < inputs - start
        own = tl.load(x + start, has_x, 0).to(weight.dtype.element_ty)
        total = tl.dot(tl.load(weight + start, has_weight, 0), own, total, "ieee")
        if ACTIVATION == "swiglu":
            up = tl.dot(tl.load(weight + to_up + start, has_weight, 0), own, up, "ieee")

    if bias is not None:
        total += tl.load(bias + output, is_output, 0).to(tl.float32)
    if ACTIVATION == "swiglu":
        if bias is not None:
            up += tl.load(bias + outputs + output, is_output, 0).to(tl.float32)
        total = total * tl.sigmoid(total) * up
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(a)) / 2 is sigmoid(2a)
        total *= tl.sigmoid(tl.fma(0.044715 * total, total, 1.0) * total * 1.5957691216057308)
    is_result = is_token & is_output
    if residual is not None:
        total += tl.load(residual + token.to(tl.int64) * outputs + output, is_result, 0)
    tl.store(y + token.to(tl.int64) * y_stride + output, total, is_result)
