"""Writes a Llama or GPT-2 checkpoint as llama.cpp's files. This needs the `bench` extra.

Tensors and tokenizer are those that llama.cpp's converter writes, which its wheel does not ship.
"""

import ctypes
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
from torch import Tensor

from bench.engine import with_llama, with_transformers
from bench.engine.models import Model
from engine.errors import InputError

# A byte-level BPE's steps before merging, and llama.cpp's name for them.
PRE_TOKENIZERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}


def path(model: Model, kind: str) -> Path:
    """The file of a kind such as F32 or Q4_K_M, written now unless an earlier run left it."""

    def quantize(file: Path) -> None:
        with_llama.silence()
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        source = bytes(path(model, "F32" if kind == "BF16" else "F16"))
        if llama_cpp.llama_model_quantize(source, bytes(file), ctypes.byref(params)):
            raise RuntimeError(f"llama.cpp could not quantize {model.name} to {kind}")

    if kind in ("F32", "F16"):
        return model.derived(f"{kind}.gguf", lambda file: _write(model, kind, file))
    return model.derived(f"{kind}.gguf", quantize)


def _write(model: Model, kind: str, file: Path) -> None:
    config, family = model.config, model.config.model_type
    if family not in ("llama", "gpt2"):
        raise InputError(f"only Llama and GPT-2 are written as GGUF here, and not {family}")
    writer = gguf.GGUFWriter(file, family)
    writer.add_name(model.name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else "MOSTLY_F16"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _describe(writer, config)
    _add_tokenizer(writer, model)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    for name, weight in _weights(model):
        if kind == "F16" and weight.dim() == 2 and ".wpe." not in name:
            weight = weight.half()
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), weight.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer: Any, config: Any) -> None:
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


def _add_tokenizer(writer: Any, model: Model) -> None:
    """One of another kind is left out. The race goes on, since all are given token ids."""
    source = model.folder / "tokenizer.json"
    split = (json.loads(source.read_bytes())["pre_tokenizer"] if source.exists() else None) or {}
    steps = tuple(step.get("type", "") for step in split.get("pretokenizers", [split]))
    if steps not in PRE_TOKENIZERS:
        writer.add_tokenizer_model("none")
        return
    tokens = [f"[PAD{index}]" for index in range(model.config.vocab_size)]
    types = [gguf.TokenType.UNUSED] * len(tokens)
    for token, index in model.tokenizer.get_vocab().items():
        tokens[index], types[index] = token, gguf.TokenType.NORMAL
    for index, added in model.tokenizer.added_tokens_decoder.items():
        types[index] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZERS[steps])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_add_space_prefix(False)
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(model.folder, load_merges=True).add_to_gguf(writer, quiet=True)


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
