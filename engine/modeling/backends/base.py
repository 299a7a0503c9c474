"""What the engine asks of a backend."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from engine.errors import InputError
from engine.modeling.cache_spec import CacheSize, CacheSpec
from engine.modeling.draft_head import DraftHead
from engine.modeling.forward_batch import STEP_SIZES, ForwardBatch, StepSize
from engine.modeling.gguf.model import GgufModel
from engine.modeling.hub import ModelFiles
from engine.modeling.kv_cache import KVCache
from engine.modeling.logprobs import LogprobTable, logprob_table
from engine.modeling.weights.loader import Conflicts
from engine.modeling.weights.lora import Adapter
from engine.modeling.weights.weight import narrowed

# The logits of the batch's `logit_indices`, as wide as the model's head.
Model = Callable[[ForwardBatch, KVCache], Tensor]
Source = ModelFiles | GgufModel  # of the weights


class LoadConfig(NamedTuple):
    device: torch.device
    dtype: torch.dtype | None = None  # None is auto
    quantization: str | None = None  # int8 or int4
    backend: str = "auto"
    step_size: StepSize = STEP_SIZES["cpu"]
    cache_dtype: torch.dtype | None = None  # None is that of the arithmetic

    def dtype_for(self, stated: torch.dtype | None) -> torch.dtype:
        """What `dtype` comes to, for a checkpoint that states this one."""
        return self.dtype or narrowed(None if self.device.type == "cpu" else stated, torch.float32)

    def arithmetic(self, stated: torch.dtype | None) -> torch.dtype:
        """On a CPU, `dtype` only narrows the weights."""
        return torch.float32 if self.device.type == "cpu" else self.dtype_for(stated)

    def cache_dtype_for(self, stated: torch.dtype | None) -> torch.dtype:
        return self.cache_dtype or self.arithmetic(stated)


class Backend(Protocol):
    """One model on one backend. It is made from the config alone, so that what cannot run is
    refused before any weights are fetched. Until `load`, its sizes are estimates."""

    name: str
    vocab_size: int
    cache_spec: CacheSpec
    weight_bytes: int
    multiplies_in_torch: bool  # so torch needs its threads
    is_batch_invariant: bool = False  # a token's logits have the same bits in any batch
    kept_types: frozenset[str] = frozenset()  # the quantized ones that it does not widen

    def with_head(self, head: DraftHead) -> "Backend":
        """This model with a draft head. The model that it starts is a ModelWithHead."""
        raise InputError(f"a draft head does not run on model_backend {self.name}")

    def load(self, files: Source, adapter: Adapter | None) -> tuple[Model, Conflicts]: ...

    def kv_cache(self, size: CacheSize) -> KVCache: ...

    def start(self, model: Model, cache: KVCache, vocab_size: int) -> tuple[Model, LogprobTable]:
        """Compiles and captures all that a request may need, and returns what the steps call."""
        return model, logprob_table
