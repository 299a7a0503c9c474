"""Llama-shaped checkpoints with random bfloat16 weights, which need no network."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import LlamaConfig

from engine.modeling.architectures import llama
from engine.modeling.backends.base import LoadConfig
from engine.modeling.backends.cuda.first_use import why_untrusted
from engine.modeling.graph import Graph

_SHARED = {"vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 8192}
_SMALL = _SHARED | {"tie_word_embeddings": True, "head_dim": 64}
SHAPES: dict[str, dict[str, Any]] = {
    "8B": _SHARED | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    "1B": _SMALL | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "150M": _SMALL
    | {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 2}
    | {"num_attention_heads": 16},
}
DRAFTS = {"8B": "1B", "1B": "150M"}
# Two random models agree only as far as their logits are flat. At this spread they agree on about
# four tokens in five, as a real model and its draft do.
LOGIT_SPREAD = 0.25


def graph_of(name: str) -> Graph:
    return llama.define(LlamaConfig(**SHAPES[name]))


def bytes_a_step(name: str) -> int:
    """Of the weights that a step reads: all but the embedding, of which it reads a row."""
    specs = graph_of(name).weights.items()
    return sum(2 * torch.Size(x.shape).numel() for key, x in specs if "embed_tokens" not in key)


def check(name: str, load: LoadConfig) -> str | None:
    return why_untrusted(
        graph_of(name), load, torch.bfloat16, SHAPES[name]["max_position_embeddings"]
    )


def write(name: str, home: Path) -> None:
    """A file for each tensor, unless they are there already. All layers have the same values."""
    folder, graph = home / name, graph_of(name)
    if (index := folder / "model.safetensors.index.json").exists():
        return
    config = LlamaConfig(**SHAPES[name], dtype="bfloat16", architectures=["LlamaForCausalLM"])
    config.save_pretrained(folder)

    @functools.cache
    def values(kind: str, shape: tuple[int, ...]) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        spread = shape[1] ** -0.5 * (LOGIT_SPREAD if kind in ("embed_tokens", "lm_head") else 1)
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda").mul_(spread).cpu()

    torch.manual_seed(graph.parameters)
    files = {
        key: f"{key}.safetensors" for key in graph.weights if key not in (graph.tied or ())[1:]
    }
    for key, file in files.items():
        tensor = values(key.split(".")[-2], graph.weights[key].shape)
        save_file({key: tensor}, folder / file, {"format": "pt"})
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
