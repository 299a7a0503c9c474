"""Qwen3.5, dense or with experts: most layers are a gated DeltaNet, the rest gated attention."""

from typing import Any

from engine.modeling import ops
from engine.modeling.architectures.decoder import SILU, Decoder, has_only_layers
from engine.modeling.architectures.rope import covers_rope
from engine.modeling.graph import Graph, Part, selecting
from engine.modeling.ops import Op

MODEL_TYPES = "qwen3_5_text", "qwen3_5_moe_text"
L2_EPSILON = 1e-6


def covers(config: Any) -> bool:
    is_plain = config.hidden_act in SILU and has_only_layers(config, "linear_attention")
    return is_plain and covers_rope(config, may_be_partial=True)


def define(config: Any) -> Graph:
    model = Decoder(config, config.rms_norm_eps, norm_offset=1)
    x = model.embedding()
    for layer, at in model.layers:
        x = _layer(model, x, at, layer)
    return model.graph(x)


def define_mtp(config: Any, target: Graph) -> Graph:
    """The multi-token prediction layer. A token comes with the hidden state of the one before."""
    model = Decoder(config, config.rms_norm_eps, 1, len(target.cache_spec.layers))
    hidden = ops.Input(model.hidden)
    embedded = model.norm(model.embedding(), "mtp.pre_fc_norm_embedding")
    x = model.project_pair(embedded, model.norm(hidden, "mtp.pre_fc_norm_hidden"), "mtp.fc")
    x = _layer(model, x, "mtp.layers.0", config.layer_types.index("full_attention"))
    normed = model.norm(x, "mtp.norm")
    logits = ops.Linear(normed, {"lm_head": config.vocab_size})
    return Graph(selecting(logits, normed), [hidden], target.tied, parts=model.parts)


def _layer(model: Decoder, x: Op, at: str, layer: int) -> Op:
    config, normed = model.config, model.norm(x, f"{at}.input_layernorm")
    if model.layer_type(layer) == "linear_attention":
        mixed = _delta_net(model, normed, f"{at}.linear_attn")
        x = model.output(mixed, f"{at}.linear_attn.out_proj", residual=x)
    else:
        mixed = _attention(model, normed, f"{at}.self_attn", layer)
        x = model.output(mixed, f"{at}.self_attn.o_proj", config.attention_bias, residual=x)

    normed = model.norm(x, f"{at}.post_attention_layernorm")
    if config.model_type == "qwen3_5_moe_text":
        return _mixture(model, normed, f"{at}.mlp", residual=x)
    return model.mlp(normed, f"{at}.mlp", config.intermediate_size, residual=x)


def _delta_net(model: Decoder, x: Op, at: str) -> Op:
    config = model.config
    key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim
    heads = config.linear_num_value_heads
    keys, values = config.linear_num_key_heads * key_size, heads * value_size
    widths = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    joined = ops.Linear(x, {f"{at}.in_proj_{name}": width for name, width in widths.items()})
    qkv, gate, gates = ops.split(joined, widths["qkv"], values, 2 * heads)
    qkv = ops.Convolution(qkv, f"{at}.conv1d", config.linear_conv_kernel_dim, activation="silu")
    query, key, value = ops.split(qkv, keys, keys, values)
    # An L2 norm is an RMS norm over the root of its size. The query is divided by that once more.
    query = ops.Norm(query, None, key_size, L2_EPSILON / key_size, scale=1 / key_size)
    key = ops.Norm(key, None, key_size, L2_EPSILON / key_size, scale=key_size**-0.5)
    mixed = ops.DeltaRule(query, key, value, gates, at, key_size)
    return ops.Multiply(model.norm(mixed, f"{at}.norm", value_size, offset=0), gate, "silu")


def _attention(model: Decoder, x: Op, at: str, layer: int) -> Op:
    widths, head = model.qkv_widths(layer), model.head_size(layer)
    queries = widths.pop("q_proj")
    # For each head, q_proj has the query's rows and then the gate's.
    for half, name in enumerate(("q_proj.query", "q_proj.gate")):
        for kind, columns in (("weight", (x.width,)), ("bias", ())):
            shapes = (2 * queries, *columns), (-1, 2, head, *columns)
            part = Part(f"{at}.q_proj.{kind}", *shapes, (slice(None), half))
            model.parts[f"{at}.{name}.{kind}"] = part
        widths[name] = queries
    key, value, query, gate = model.project(x, at, widths, model.config.attention_bias)
    query, key = model.rotated(layer, *model.head_norms(layer, at, q_norm=query, k_norm=key))
    return ops.Multiply(model.attention(layer, [query, key, value]), gate, "sigmoid")


def _mixture(model: Decoder, x: Op, at: str, residual: Op) -> Op:
    """Every token also takes a shared expert, under a gate."""
    config = model.config
    scores = model.router(x, f"{at}.gate", config.num_experts)
    sizes = config.moe_intermediate_size, config.num_experts_per_tok
    routed = model.experts(x, scores, f"{at}.experts", *sizes, residual=residual)
    shared = model.mlp(x, f"{at}.shared_expert", config.shared_expert_intermediate_size)
    return ops.Multiply(shared, model.router(x, f"{at}.shared_expert_gate", 1), "sigmoid", routed)
