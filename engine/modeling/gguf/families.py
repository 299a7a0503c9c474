"""Each of llama.cpp's architectures as a config of Transformers.

A constant here is one that the file leaves out, since llama.cpp has it built in.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from transformers import CONFIG_MAPPING

from engine.errors import InputError, one_line
from engine.modeling.architectures.rope import DIVISORS
from engine.modeling.gguf.rope import divisors, original_context, rope_by_layer_type, rope_scheme
from engine.modeling.gguf.settings import MOST_HEAD_SIZE, MOST_TOKENS, Settings
from engine.modeling.weights.weight import FLOATS

Family = tuple[str, dict[str, Any]]  # a model_type, and the arguments of its config


def config_of(file: Settings) -> Any:
    model_type, own = FAMILIES[file.architecture](file)
    own |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    own["vocab_size"] = file.tensor("token_embd.weight").shape[0]
    own["tie_word_embeddings"] = "output.weight" not in file.tensors
    try:
        config = CONFIG_MAPPING[model_type](dtype=_dtype(file), **own)
    except Exception as error:  # its validators' errors have no narrower class in common
        cause = one_line(error.__cause__ or error)
        raise InputError(f"its keys make no config of a {model_type}: {cause}") from error
    if found := divisors(file):  # only now, since Transformers warns of a key that it does not know
        rope = config.rope_parameters
        rope.get("full_attention", rope)[DIVISORS] = found
    return config


def _dtype(file: Settings) -> torch.dtype:
    """That of most of its bytes. Quantized ones count as bfloat16, in which no model overflows."""
    sizes = Counter[torch.dtype]()
    for tensor in file.tensors.values():
        sizes[FLOATS.get(tensor.type.name, torch.bfloat16)] += tensor.bytes
    return sizes.most_common(1)[0][0]


def _decoder(file: Settings) -> dict[str, Any]:
    """What all but GPT-2 have."""
    kv_heads = file.per_layer("attention.head_count_kv", file.heads)
    if not max(kv_heads):
        raise InputError("none of its layers has key heads")
    return {
        "num_hidden_layers": file.layers,
        "hidden_size": file.hidden,
        "intermediate_size": file.per_layer("feed_forward_length", 0)[0],
        "num_attention_heads": file.heads,
        "num_key_value_heads": max(kv_heads),
        "head_dim": file.head_size,
        "max_position_embeddings": file.count("context_length", most=MOST_TOKENS),
        "rms_norm_eps": file.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_scheme(file),
        "attention_bias": _has(file, "attn_output.bias"),
    }


def _has(file: Settings, tensor: str) -> bool:
    return any(f"blk.{layer}.{tensor}" in file.tensors for layer in range(file.layers))


def _window(file: Settings, default: int = 0) -> int | None:
    return file.count("attention.sliding_window", default, least=0, most=MOST_TOKENS) or None


def _windows(file: Settings, period: int, default: int = 0) -> dict[str, Any]:
    """The file's pattern is a flag for each layer, or a period whose last has full attention."""
    key, window = "attention.sliding_window_pattern", _window(file, default)
    if isinstance(file.get(key), list):
        slides = [*map(bool, file.per_layer(key))]
    else:
        slides = file.but_every(file.count(key, period, least=0))
    kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
    return {"sliding_window": window or 1, "layer_types": kinds}


def _experts(file: Settings) -> dict[str, Any]:
    return {
        "num_experts": file.experts,
        "num_experts_per_tok": file.count("expert_used_count"),
        "moe_intermediate_size": file.count("expert_feed_forward_length"),
    }


def _llama(file: Settings) -> Family:
    """Also Mistral's models. Their files state no sliding window."""
    own = _decoder(file)
    if file.experts:
        top_k = file.count("expert_used_count")
        return "mixtral", own | {"num_local_experts": file.experts, "num_experts_per_tok": top_k}
    if growth := file.number("attention.temperature_scale", 0):
        period = {"original_max_position_embeddings": original_context(file)}
        own["rope_parameters"] |= {"llama_4_scaling_beta": growth, **period}
        return "ministral3", own
    if (mlp_bias := _has(file, "ffn_down.bias")) or own["attention_bias"]:
        return "llama", own | {"mlp_bias": mlp_bias}
    # The same graph. Importing Llama's config takes two seconds and 50 MB, and Mistral's does not.
    return "mistral", own | {"sliding_window": None}


def _granite(file: Settings) -> Family:
    if not file.get("rope.scaling.finetuned", True):
        raise InputError("it is a Granite with no RoPE, which no definition computes")
    return "granite", _decoder(file) | {
        "attention_multiplier": file.number("attention.scale", 0) or file.head_size**-0.5,
        "embedding_multiplier": file.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": file.number("residual_scale", 0) or 1.0,
        "logits_scaling": file.number("logit_scale"),
        "mlp_bias": _has(file, "ffn_down.bias"),
    }


def _smollm3(file: Settings) -> Family:
    has_rope = file.per_layer("attention.rope_pattern", file.but_every(4))
    return "smollm3", _decoder(file) | {"no_rope_layers": has_rope}


def _qwen(file: Settings) -> Family:
    return file.architecture, _decoder(file)


def _qwen3_moe(file: Settings) -> Family:
    return "qwen3_moe", _decoder(file) | _experts(file) | {"norm_topk_prob": True}


def _qwen3_5(file: Settings) -> Family:
    usual = file.but_every(file.count("full_attention_interval", 4))
    recurrent = file.per_layer("attention.recurrent_layers", usual)
    value_heads = file.count("ssm.time_step_rank")
    own = _decoder(file) | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "rope_parameters": {"partial_rotary_factor": 1.0} | rope_scheme(file),  # not a quarter
        "linear_conv_kernel_dim": file.count("ssm.conv_kernel"),
        "linear_num_key_heads": file.count("ssm.group_count"),
        "linear_key_head_dim": file.count("ssm.state_size", most=MOST_HEAD_SIZE),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.count("ssm.inner_size", least=value_heads) // value_heads,
    }
    if file.architecture == "qwen35":
        return "qwen3_5_text", own
    shared = {"shared_expert_intermediate_size": file.count("expert_shared_feed_forward_length")}
    return "qwen3_5_moe_text", own | _experts(file) | shared


def _query_scalar(file: Settings, layers_of_27b: int) -> dict[str, Any]:
    """Gemma's largest models scale scores by another size than their heads'."""
    is_27b = file.layers == layers_of_27b
    return {"query_pre_attn_scalar": file.hidden // file.heads if is_27b else file.head_size}


def _gemma2(file: Settings) -> Family:
    caps = {
        "attn_logit_softcapping": file.number("attn_logit_softcapping", 50),
        "final_logit_softcapping": file.number("final_logit_softcapping", 30),
    }
    return "gemma2", _decoder(file) | _windows(file, 2, 4096) | _query_scalar(file, 46) | caps


def _later_gemma(file: Settings) -> dict[str, Any]:
    own = {
        "rope_parameters": rope_by_layer_type(file, sliding_theta=10_000),
        "final_logit_softcapping": file.number("final_logit_softcapping", 0) or None,
    }
    return _decoder(file) | _windows(file, 6) | own


def _gemma3(file: Settings) -> Family:
    return "gemma3_text", _later_gemma(file) | _query_scalar(file, 62)


def _gemma4(file: Settings) -> Family:
    own, kv_heads = _later_gemma(file), file.per_layer("attention.head_count_kv", file.heads)
    kinds, inner = own["layer_types"], file.per_layer("feed_forward_length")
    if kinds[-1] != "full_attention":
        raise InputError("its last layer has a sliding window, which Gemma 4's cannot")
    if 0 in kv_heads:
        raise InputError(f"its layer {kv_heads.index(0)} has no key heads")
    first_full = f"blk.{kinds.index('full_attention')}"
    own |= {
        "head_dim": file.count("attention.key_length_swa", most=MOST_HEAD_SIZE),
        "num_key_value_heads": kv_heads[0],
        "global_head_dim": file.head_size,
        "num_global_key_value_heads": kv_heads[-1],
        "attention_k_eq_v": f"{first_full}.attn_k.weight" in file.tensors
        and f"{first_full}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": file.count("attention.shared_kv_layers", 0, 0, file.layers - 1),
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": file.count("embedding_length_per_layer_input", least=0),
    }
    if own["hidden_size_per_layer_input"]:
        own["vocab_size_per_layer_input"] = file.tensor("per_layer_token_embd.weight").shape[0]
    if file.experts:
        own |= _experts(file) | {"enable_moe_block": True}
        own["top_k_experts"] = own.pop("num_experts_per_tok")
    return "gemma4_text", own


def _phi3(file: Settings) -> Family:
    original = {"original_max_position_embeddings": original_context(file)}
    return "phi3", _decoder(file) | original | {"sliding_window": _window(file)}


def _olmo(file: Settings) -> Family:
    if not _window(file):
        return "olmo2", _decoder(file)
    rope = rope_by_layer_type(file, sliding_theta=rope_scheme(file)["rope_theta"])
    return "olmo3", _decoder(file) | _windows(file, 4) | {"rope_parameters": rope}


def _gpt_oss(file: Settings) -> Family:
    experts = {
        "num_local_experts": file.experts,
        "num_experts_per_tok": file.count("expert_used_count"),
        "intermediate_size": file.count("expert_feed_forward_length"),
    }
    return "gpt_oss", _decoder(file) | _windows(file, 2) | experts


def _lfm2(file: Settings) -> Family:
    if _window(file):
        raise InputError("it is an LFM2 with a sliding window, which no definition computes")
    own, kv_heads = _decoder(file), file.per_layer("attention.head_count_kv")
    return "lfm2", own | {
        "layer_types": ["full_attention" if each else "conv" for each in kv_heads],
        "norm_eps": own["rms_norm_eps"],
        "conv_L_cache": file.count("shortconv.l_cache"),
        "conv_bias": _has(file, "shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def _gpt2(file: Settings) -> Family:
    return "gpt2", {
        "n_layer": file.layers,
        "n_embd": file.hidden,
        "n_head": file.heads,
        # The converter states the usual sizes for these two, whatever the model has.
        "n_inner": file.tensor("blk.0.ffn_up.weight").shape[0],
        "n_positions": file.tensor("position_embd.weight").shape[0],
        "layer_norm_epsilon": file.number("attention.layer_norm_epsilon"),
    }


FAMILIES: dict[str, Callable[[Settings], Family]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "granite": _granite,
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": _llama,
    "olmo2": _olmo,
    "phi3": _phi3,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "qwen3moe": _qwen3_moe,
    "smollm3": _smollm3,
}
