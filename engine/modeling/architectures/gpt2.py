"""GPT-2."""

from typing import Any

from engine.modeling.attention import AttentionParams
from engine.modeling.backends.cpu.program import Program, Rows
from engine.modeling.backends.cpu.weights import Weights
from engine.modeling.backends.transformers.forward import Model


def covers(config: Any) -> bool:
    is_tanh_gelu = config.activation_function in ("gelu_new", "gelu_pytorch_tanh")
    return is_tanh_gelu and not config.add_cross_attention


def define(skeleton: Model, read: Weights, do: Program) -> Rows:
    config, body = skeleton.config, skeleton.transformer
    last_norm, scales = read.evened_norm(body.ln_f)
    embedding, head = read.embedding_and_head(scales)

    x = do.embed(embedding)
    do.embed(read.matrix(body.wpe, exact=True), by_position=True, add_to=x)
    for number, layer in enumerate(body.h):
        joined = do.linear(do.norm(x, read.norm(layer.ln_1)), read.matrix(layer.attn.c_attn))
        query, key, value = joined.split(x.width, x.width, x.width)
        scale = layer.attn.head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= number + 1
        mixed = do.attend(query, key, value, config.n_head, AttentionParams(scale))
        if layer is body.h[-1]:  # the other tokens were only needed for the cache
            x, mixed = do.wanted(x), do.wanted(mixed)
        do.linear(mixed, read.matrix(layer.attn.c_proj), add_to=x)

        wide = do.linear(do.norm(x, read.norm(layer.ln_2)), read.matrix(layer.mlp.c_fc), gelu=True)
        do.linear(wide, read.matrix(layer.mlp.c_proj), add_to=x)
    return do.linear(do.norm(x, last_norm), head)
