"""Which models have a lean definition, and the network that runs one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from engine.modeling.architectures import gpt2, llama
from engine.modeling.attention import Attention
from engine.modeling.backends.cpu.attention import NativeAttention
from engine.modeling.backends.cpu.program import Program
from engine.modeling.backends.cpu.weights import Weights
from engine.modeling.backends.transformers.forward import Model
from engine.modeling.forward_batch import ForwardBatch

_FAMILIES = {"llama": llama, "mistral": llama, "qwen2": llama, "qwen3": llama, "gpt2": gpt2}


def is_lean(config: Any) -> bool:
    """Each family's `covers` lists what it computes, so that anything else goes to Transformers."""
    family = _FAMILIES.get(config.model_type)
    is_plain = getattr(config, "is_causal", True) and getattr(config, "num_hidden_layers", 0) > 0
    return bool(family and is_plain and family.covers(config))


class LeanNetwork:
    def __init__(self, skeleton: Model, paths: Sequence[Path], quantize: bool) -> None:
        weights, program = Weights(skeleton, paths, quantize), Program()
        logits = _FAMILIES[skeleton.config.model_type].define(skeleton, weights, program)
        self._program = program.finish(logits)
        self.shapes, self.weight_bytes = program.shapes, weights.arena.used
        self.unread, self.is_untied = weights.unread, weights.is_untied

    def __call__(self, batch: ForwardBatch, attention: Attention) -> Tensor:
        assert isinstance(attention, NativeAttention)
        return self._program.run(batch=batch, cache=attention.cache)
