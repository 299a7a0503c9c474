"""A tiny model of each defined family, and checkpoints of it as its publisher spells them."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from engine import SamplingParams
from tests import tiny

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
WINDOWS = {"sliding_window": 9, "layer_types": [SLIDING, FULL]}
YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 16}
GEMMA = WINDOWS | {"query_pre_attn_scalar": 5}
GEMMA4 = WINDOWS | {"global_head_dim": 16, "final_logit_softcapping": 7.0}
GEMMA4 |= {"vocab_size_per_layer_input": tiny.VOCAB_SIZE, "hidden_size_per_layer_input": 0}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 21}
QWEN3_5 = {"layer_types": [LINEAR, FULL], "partial_rotary_factor": 0.5}
QWEN3_5 |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
QWEN3_5 |= {"linear_key_head_dim": 6, "linear_value_head_dim": 37}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.3, 2.0], "long_factor": [2.0, 4.0, 8.0]}

# By name: the text model's type, and its settings.
FAMILIES = {
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 6, "use_double_wide_mlp": True},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
        | {"moe_intermediate_size": 21, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "phi3": ("phi3", {"sliding_window": 9}),
    "phi4_mini": (
        "phi3",
        {"partial_rotary_factor": 0.75, "rope_scaling": LONG_ROPE, "tie_word_embeddings": True}
        | {"original_max_position_embeddings": 1024, "max_position_embeddings": 8192},
    ),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "granite": (
        "granite",
        {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.4}
        | {"logits_scaling": 1.7, "tie_word_embeddings": True},
    ),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", WINDOWS | {"rope_scaling": YARN}),
    "ministral3": (
        "ministral3",
        {"rope_parameters": YARN | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.3}}
        | {"tie_word_embeddings": True},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "gpt_oss": (
        "gpt_oss",
        WINDOWS
        | {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 21}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
    "qwen3_5": ("qwen3_5_text", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 19},
    ),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "block_multiple_of": 16}),
}
# Those that are published with a tower: the whole one's type, the text model's prefix, a tower's.
GEMMA4_TOWER = "gemma4", "model.language_model.", "model.vision_tower."
TOWERS = {
    "gemma3": ("gemma3", "language_model.model.", "vision_tower."),
    "gemma4": GEMMA4_TOWER,
    "gemma4_moe": GEMMA4_TOWER,
    "ministral3": ("mistral3", "language_model.model.", "vision_tower."),
    "qwen3_5": ("qwen3_5", "model.language_model.", "model.visual."),
    "qwen3_5_moe": ("qwen3_5_moe", "model.language_model.", "model.visual."),
}


@torch.no_grad()
def model(name, **changes):
    """No gain is left at 0 or 1, and a recurrence forgets slowly."""
    model_type, settings = FAMILIES[name]
    network = tiny.model(model_type, initializer_range=0.1, **copy.deepcopy(settings) | changes)
    for key, weight in network.state_dict().items():
        if key.endswith("A_log"):
            weight.uniform_(-4, 0)
        elif key.endswith("gate_up_proj_bias"):  # past the limit on either side
            weight.normal_(0, 5)
        elif key.endswith("q_norm.weight") and name.startswith("gemma4"):
            weight *= 0.4  # nothing else scales its scores, and huge ones magnify all rounding
        elif key.endswith("layer_scalar"):
            weight.uniform_(0.6, 0.9)
    return tiny.blurred(network, 0.1)


def save(name, network, folder):
    """In two shards, and beside a tower of which a read would fail, if it has one."""
    folder = Path(folder)
    network.save_pretrained(folder, save_original_format=name != "qwen3_5_moe")
    weights = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    if name in TOWERS:
        model_type, prefix, tower = TOWERS[name]
        text = json.loads((folder / "config.json").read_text())
        whole = {"model_type": model_type, "text_config": text}
        (folder / "config.json").write_text(json.dumps(whole))
        weights = {_nested(key, prefix): each for key, each in weights.items()}
        weights[f"{tower}blocks.0.weight"] = torch.zeros((), dtype=torch.uint8)
        if "qwen" in name:
            weights["mtp.fc.weight"] = torch.zeros(2)
    shards = {key: f"model-0000{n % 2}-of-00001.safetensors" for n, key in enumerate(weights)}
    for shard in {*shards.values()}:
        save_file({key: x for key, x in weights.items() if shards[key] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return str(folder)


def _nested(key, prefix):
    if key.startswith("model."):
        return prefix + key.removeprefix("model.").removeprefix("language_model.")
    return f"language_model.{key}" if prefix.startswith("language_model.") else key


@torch.no_grad()
def distance(llm, network, prompt, new_tokens=3):
    """The most by which a logprob differs from Transformers', in a prompt or after it."""
    size = network.config.get_text_config().vocab_size
    settings = {"logprobs": size, "prompt_logprobs": size, "ignore_eos": True}
    (result,) = llm.generate([prompt], SamplingParams(seed=1, max_tokens=new_tokens, **settings))
    (output,) = result.outputs
    positions = result.prompt_logprobs[1:] + output.logprobs
    ours = torch.tensor([[at[token].logprob for token in range(size)] for at in positions])
    logits = network(input_ids=torch.tensor([prompt + output.token_ids[:-1]])).logits[0]
    return float((ours - logits.log_softmax(1)).abs().max())
