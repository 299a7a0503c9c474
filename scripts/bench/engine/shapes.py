"""Checkpoints with random bfloat16 weights, in the shapes of today's models."""

import functools
import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from bench.engine.job import Job
from bench.engine.models import Model
from engine.modeling import ops
from engine.modeling.architectures import graph_of
from engine.modeling.graph import Graph

LLAMA, HYBRID = "Llama-0.75B", "Qwen3.5-0.8B"
_SMALL_QWEN = {"vocab_size": 248_320, "hidden_size": 1024, "num_hidden_layers": 24}
_SMALL_QWEN |= {"tie_word_embeddings": True, "max_position_embeddings": 32_768}
SHAPES: dict[str, dict[str, Any]] = {
    # As deep, as wide and as large as the Qwen3.5.
    LLAMA: {"model_type": "llama", **_SMALL_QWEN, "intermediate_size": 4736}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128},
    "Gemma-3-1B": {"model_type": "gemma3_text", "vocab_size": 262_144, "hidden_size": 1152}
    | {"intermediate_size": 6912, "num_attention_heads": 4, "num_key_value_heads": 1}
    | {"sliding_window": 512, "max_position_embeddings": 32_768},
    HYBRID: {"model_type": "qwen3_5_text", **_SMALL_QWEN, "intermediate_size": 3584}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
    # A sixteenth of its layers and of its vocabulary, so that Transformers' copies fit beside ours.
    "Qwen3-30B-A3B-cut": {"model_type": "qwen3_moe", "num_hidden_layers": 3, "vocab_size": 9496}
    | {"head_dim": 128, "norm_topk_prob": True},
}
LOGIT_SPREAD = 3  # about a real model's, since a flat distribution is another task for a sampler


def random_model(name: str, store: Path) -> Model:
    """A file for each tensor, unless they are there already. All layers have the same values."""
    if not (index := store / name / "model.safetensors.index.json").exists():
        config = transformers.AutoConfig.for_model(**SHAPES[name], dtype="bfloat16")
        config.save_pretrained(index.parent)
        with torch.device("meta"):
            skeleton = transformers.AutoModelForCausalLM.from_config(config)
        torch.manual_seed(0)
        values, files = functools.cache(_values), {}
        gain = 0 if config.model_type in ("gemma3_text", "qwen3_5_text") else 1  # those add 1
        for key, weight in skeleton.named_parameters():
            kind = key.removeprefix("model.layers.").lstrip("0123456789")
            files[key] = f"{key}.safetensors"
            tensor = values(kind, tuple(weight.shape), gain)
            save_file({key: tensor}, index.parent / files[key], {"format": "pt"})
        index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return Model(str(index.parent), store, needs_tokenizer=False)


def bytes_a_step(model: Model) -> int:
    """Of the weights that one token reads: its experts, and of an embedding next to nothing."""
    count = 0.0
    for op in _graph(model).ops:
        share = op.top_k / op.count if isinstance(op, ops.Experts) else 1
        if not isinstance(op, ops.Embedding):
            count += share * sum(math.prod(spec.shape) for spec in op.weights.values())
    return int(2 * count)


def state_bytes(model: Model, job: Job) -> int:
    """What its sequences need at their ends: keys and values in float32, and recurrent state."""
    spec, length = _graph(model).cache_spec, job.longest
    kept = sum(
        x.shape.numbers_per_token * min(length, x.params.window or length) for x in spec.layers
    )
    return len(job.prompts) * (4 * kept + spec.state.slot_bytes(lookahead=0))


def _graph(model: Model) -> Graph:
    graph = graph_of(model.config)
    assert graph
    return graph


def _values(kind: str, shape: tuple[int, ...], gain: int) -> Tensor:
    if len(shape) == 1:
        middle = 1 if "linear_attn.norm" in kind else gain if "norm" in kind else -2
        return (middle + 0.1 * torch.randn(shape)).bfloat16()
    spread = LOGIT_SPREAD if "embed_tokens" in kind or "lm_head" in kind else 1
    return torch.randn(shape).mul_(spread * shape[-1] ** -0.5).bfloat16()
