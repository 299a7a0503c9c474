"""How a Transformers model is called with an attention function of ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from engine.errors import InputError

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
    token_ids: list[int],
    positions: list[int],
    wanted: list[int],
    attention: Attention,
) -> Tensor:
    """Runs one flat row of tokens, and returns the logits at the indices in `wanted`."""
    device = model.device
    output = model(
        input_ids=torch.tensor([token_ids], device=device),
        position_ids=torch.tensor([positions], device=device),
        logits_to_keep=torch.tensor(wanted, dtype=torch.int64, device=device),
        use_cache=False,
        tokenrace_attention=attention,
    )
    logits: Tensor = output.logits[0]
    return logits
