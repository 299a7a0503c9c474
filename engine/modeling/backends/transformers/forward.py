"""How a Transformers model is called with an attention function of ours."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from engine.errors import InputError
from engine.modeling.cache_spec import AttentionParams
from engine.modeling.forward_batch import ForwardBatch

Module = Any  # a Transformers model with a language head

_APPLIED = {"scaling", "sliding_window", "softcap"}
_HARMLESS = {"dropout", "is_causal", "position_ids", "cache_position", "use_cache", "return_dict"}
_HARMLESS |= {"logits_to_keep", "output_attentions", "output_hidden_states", "output_router_logits"}


class Attends(Protocol):
    def attend(
        self, layer: int, batch: ForwardBatch, qkv: Sequence[Tensor], params: AttentionParams
    ) -> Tensor: ...


def use_our_attention(model: Module) -> None:
    AttentionInterface.register("tokenrace", _attend)
    model.set_attn_implementation("tokenrace")


@torch.inference_mode()
def forward(model: Module, batch: ForwardBatch, cache: Attends) -> Tensor:
    layers = itertools.count()  # in the order in which they call
    logits: Tensor = model(
        input_ids=batch.token_ids[None],
        position_ids=batch.positions[None],
        logits_to_keep=batch.logit_indices,
        use_cache=False,
        tokenrace_attention=lambda qkv, params: cache.attend(next(layers), batch, qkv, params),
    ).logits
    return logits[0]


def _attend(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tokenrace_attention: Callable[[list[Tensor], AttentionParams], Tensor] | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, size], and returns [1, tokens, heads, size]."""
    given = {name: each for name, each in keywords.items() if each is not None}
    if tokenrace_attention is None:
        raise InputError("its layers do not pass keywords on to their attention function")
    if ignored := given.keys() - _APPLIED - _HARMLESS:
        raise InputError(f"its attention needs {', '.join(sorted(ignored))}, which ours lacks")
    if attention_mask is not None:
        raise InputError("its attention makes a mask of its own")
    if given.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise InputError("its attention is not causal")
    # Llama 4 scales these queries by their place in the call, and too gently for the probe.
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        raise InputError("its attn_temperature_tuning does not read the positions of a batch")
    scale = given.get("scaling", query.shape[-1] ** -0.5)
    params = AttentionParams(scale, given.get("sliding_window"), given.get("softcap"))
    qkv = [each[0].transpose(0, 1) for each in (query, key, value)]
    return tokenrace_attention(qkv, params)[None], None
