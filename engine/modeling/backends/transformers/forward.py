"""How a Transformers model is called with an attention function of ours."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from engine.errors import InputError
from engine.modeling.forward_batch import ForwardBatch
from engine.modeling.kv_cache import AttentionParams, KVCache

Module = Any  # a Transformers model with a language head
AttentionFunction = Callable[..., Tensor]  # with the signature that Transformers calls


def use_our_attention(model: Module) -> None:
    AttentionInterface.register("tokenrace", _dispatch)
    model.set_attn_implementation("tokenrace")


def _dispatch(
    *args: Any, tokenrace_attention: AttentionFunction | None = None, **keywords: Any
) -> tuple[Tensor, None]:
    if tokenrace_attention is None:
        raise InputError("its layers do not pass keywords on to their attention function")
    return tokenrace_attention(*args, **keywords), None


@torch.inference_mode()
def flat_forward(model: Module, batch: ForwardBatch, attention: AttentionFunction) -> Tensor:
    output = model(
        input_ids=batch.token_ids[None],
        position_ids=batch.positions[None],
        logits_to_keep=batch.logit_indices,
        use_cache=False,
        tokenrace_attention=attention,
    )
    logits: Tensor = output.logits[0]
    return logits


def forward(model: Module, batch: ForwardBatch, cache: KVCache) -> Tensor:
    layers = itertools.count()  # in the order in which they call

    def attend(
        module: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        **harmless: Any,  # the probe refuses a model that passes anything else that matters
    ) -> Tensor:
        """Takes [1, heads, tokens, size], and returns [1, tokens, heads, size]."""
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        qkv = [each[0].transpose(0, 1) for each in (query, key, value)]
        params = AttentionParams(scale, sliding_window, softcap)
        return cache.attend(next(layers), batch, qkv, params)[None]

    return flat_forward(model, batch, attend)
