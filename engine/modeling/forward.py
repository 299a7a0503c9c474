"""How a Transformers model is called with an attention function of ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from engine.errors import InputError
from engine.sampling.packing import as_longs

Model = Any  # a Transformers model with a language head
Attention = Callable[..., Tensor]


def use_our_attention(model: Model) -> None:
    AttentionInterface.register("tokenrace", _dispatch)
    model.set_attn_implementation("tokenrace")


def _dispatch(
    *args: Any, tokenrace_attention: Attention | None = None, **keywords: Any
) -> tuple[Tensor, None]:
    if tokenrace_attention is None:
        raise InputError("its layers do not pass keywords on to their attention function")
    return tokenrace_attention(*args, **keywords), None


@torch.inference_mode()
def flat_forward(
    model: Model,
    token_ids: Tensor,
    positions: list[int],
    wanted: list[int],
    attention: Attention,
) -> Tensor:
    """Runs one flat row of tokens, and returns the logits at the indices in `wanted`."""
    device = model.device
    output = model(
        input_ids=token_ids[None],
        position_ids=as_longs(positions, device)[None],
        logits_to_keep=as_longs(wanted, device),
        use_cache=False,
        tokenrace_attention=attention,
    )
    logits: Tensor = output.logits[0]
    return logits
