"""The `transformers` backend: its modules with our attention, and on a CPU our linear layers."""

import copy
import operator
from functools import partial
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, GenerationConfig

from engine.errors import InputError
from engine.modeling.backends.base import Backend, LoadConfig, Model, Source
from engine.modeling.backends.cpu.abi import why_unusable
from engine.modeling.backends.cpu.kv_cache import CpuKVCache
from engine.modeling.backends.cuda.first_use import kv_cache_on
from engine.modeling.backends.transformers.adapter import merge_into
from engine.modeling.backends.transformers.forward import Module, forward
from engine.modeling.backends.transformers.packed import narrowest, pack_linear_layers
from engine.modeling.backends.transformers.probe import check_skeleton, probe, probe_logits
from engine.modeling.cache_spec import CacheSize
from engine.modeling.config import lengthen_rope, read_config
from engine.modeling.hub import ModelFiles
from engine.modeling.kv_cache import KVCache
from engine.modeling.weights.loader import Conflicts, no_such_weight
from engine.modeling.weights.lora import Adapter
from engine.modeling.weights.weight import narrowed


class TransformersBackend(Backend):
    name = "transformers"

    def __init__(self, config: Any, load: LoadConfig, context: int) -> None:
        if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise InputError("it is not a decoder-only language model")
        self._load, self._context = load, context
        self._stored = narrowed(config.dtype, torch.float32)
        self._arithmetic = dtype = load.arithmetic(config.dtype)
        self._cache_dtype = load.cache_dtype_for(config.dtype)
        self._has_kernels = not why_unusable(load.device)
        # Eager attention is the plainest form of its own, for the probe.
        self._how = {"dtype": dtype, "attn_implementation": "eager", "trust_remote_code": False}
        with torch.device("meta"):  # the modules, with no memory behind them
            skeleton = AutoModelForCausalLM.from_config(copy.deepcopy(config), **self._how).eval()
        self.cache_spec = check_skeleton(skeleton, context)
        self.vocab_size: int = min(map(len, _embedding_and_head(skeleton)))
        self._is_tied = operator.is_(*_embedding_and_head(skeleton))
        self.weight_bytes: int = skeleton.num_parameters() * dtype.itemsize  # as it loads
        has_experts = any(each.dim() > 2 for each in skeleton.parameters())  # stacks of matrices
        self.multiplies_in_torch = has_experts or not self._has_kernels

    def load(self, files: Source, adapter: Adapter | None) -> tuple[Model, Conflicts]:
        assert isinstance(files, ModelFiles)
        model, conflicts = self._read(files)
        if adapter:
            merge_into(model, adapter, self.vocab_size, self._stored)
        model.to(self._load.device)
        if (dtype := self._load.dtype) not in (None, self._arithmetic):
            for weight in model.parameters():
                if narrowest(torch.atleast_1d(weight)) == torch.float32:
                    weight.data = weight.data.to(dtype).float()
        self.cache_spec = probe(model, self.vocab_size, self._context)
        if self._has_kernels:
            run = partial(probe_logits, model, self.cache_spec, self.vocab_size, self._context)
            packed_bytes = pack_linear_layers(model, self._load.quantization, run)
            self.weight_bytes = packed_bytes + sum(each.nbytes for each in model.parameters())
        return partial(forward, model), conflicts

    def kv_cache(self, size: CacheSize) -> KVCache:
        if self._has_kernels:
            return CpuKVCache(self.cache_spec, size, self._cache_dtype)
        return kv_cache_on(
            self.cache_spec, size, self._cache_dtype, self._load.device, self._arithmetic
        )

    def _read(self, files: ModelFiles) -> tuple[Module, Conflicts]:
        config = read_config(files)  # the base's own, whatever an adapter adds to its vocabulary
        lengthen_rope(config.get_text_config(), self._context)
        model, report = AutoModelForCausalLM.from_pretrained(
            files.folder,
            config=config,
            generation_config=GenerationConfig(),  # or it would read and judge the model's
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are named below
            **self._how,
        )
        # Transformers fills these with random numbers.
        if absent := [*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])]:
            raise no_such_weight(min(absent))
        is_untied = self._is_tied and not operator.is_(*_embedding_and_head(model))
        return model, Conflicts([*report["unexpected_keys"]], is_untied)


def _embedding_and_head(model: Module) -> tuple[torch.Tensor, torch.Tensor]:
    return model.get_input_embeddings().weight, model.get_output_embeddings().weight
