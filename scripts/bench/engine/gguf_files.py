"""Writes a Llama or GPT-2 checkpoint as llama.cpp's files. This needs the `bench` extra.

The files hold no tokenizer, since every contender is given token ids.
"""

import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
from torch import Tensor

from bench.engine import with_llama, with_transformers
from bench.engine.models import Model
from engine.errors import InputError


def path(model: Model, kind: str) -> Path:
    """The file of kind F32, BF16 or Q8_0, written now unless an earlier run left it."""

    def quantize(file: Path) -> None:
        with_llama.silence()
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        source = bytes(path(model, "F32"))
        if llama_cpp.llama_model_quantize(source, bytes(file), ctypes.byref(params)):
            raise RuntimeError(f"llama.cpp could not quantize {model.name} to {kind}")

    if kind == "F32":
        return model.derived("F32.gguf", lambda file: _write(model, file))
    return model.derived(f"{kind}.gguf", quantize)


def _write(model: Model, file: Path) -> None:
    config, family = model.config, model.config.model_type
    if family not in ("llama", "gpt2"):
        raise InputError(f"only Llama and GPT-2 are written as GGUF here, and not {family}")
    writer = gguf.GGUFWriter(file, family)
    _describe(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    for name, weight in _weights(model):
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), weight.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer: Any, config: Any) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _weights(model: Model) -> Iterator[tuple[str, Tensor]]:
    """A tied head is left out, and llama.cpp then ties it too."""
    network = with_transformers.network(str(model.folder), "float32").requires_grad_(False)
    for name, weight in network.named_parameters():
        if ".q_proj." in name or ".k_proj." in name:
            # Transformers rotates a head's two halves against each other, and llama.cpp neighbours.
            halves = weight.unflatten(0, (-1, 2, model.config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        elif name.startswith("transformer.h.") and weight.dim() == 2:  # GPT-2's Conv1D
            weight = weight.T
        yield name, weight
