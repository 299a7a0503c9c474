"""Checks at load that a model gives its own logits under our attention.

Some model types accept a custom attention function, and then silently compute something else.
Each check raises an InputError with the reason.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from engine.errors import InputError
from engine.modeling.backends.transformers.forward import Module, forward, use_our_attention
from engine.modeling.cache_spec import (
    AttentionLayer,
    AttentionParams,
    CacheSize,
    CacheSpec,
    KVShape,
)
from engine.modeling.forward_batch import ForwardBatch, SequenceChunk
from engine.modeling.kv_cache import TorchKVCache

_PROBE_TOKENS = 12


class _Recorder:
    """Stands in for the KV cache, and notes what each layer asks of it."""

    def __init__(self) -> None:
        self.layers: list[AttentionLayer] = []

    def attend(
        self, layer: int, batch: ForwardBatch, qkv: Sequence[Tensor], params: AttentionParams
    ) -> Tensor:
        query, key, value = qkv
        shape = KVShape(key.shape[1], key.shape[2], value.shape[2])
        self.layers.append(AttentionLayer(shape, query.shape[1] // key.shape[1], params))
        return value.new_zeros(*query.shape[:2], value.shape[2])

    def run(self, model: Module) -> None:
        use_our_attention(model)
        forward(model, ForwardBatch.of([SequenceChunk([0], 0, [0], 1)], 1, model.device), self)
        layers = model.config.get_text_config().num_hidden_layers
        if len(self.layers) != layers:
            raise InputError(
                f"its {layers} layers call a replaceable attention function "
                f"{len(self.layers)} times, where once each is needed"
            )


def check_skeleton(skeleton: Module, context: int) -> CacheSpec:
    """The checks that need no weights. Returns an estimate of what it caches, or nothing."""
    config = skeleton.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise InputError(f"it has layers of type {', '.join(sorted(others))}")
    recorder = _Recorder()
    try:
        recorder.run(skeleton)
        layers = recorder.layers
    except InputError:
        raise
    except Exception:
        # A layer that looks at its values, such as a router of experts, cannot run without
        # weights. `probe` repeats every check with them.
        layers = recorder.layers[:1] * config.num_hidden_layers
    _check_windows(config, recorder.layers, context)
    return CacheSpec(layers)


def probe(model: Module, vocab_size: int, context: int) -> CacheSpec:
    """Moves a model from its own attention to ours, and returns what its layers ask of that."""
    token_ids = _probe_ids(model, vocab_size, context)
    with torch.inference_mode():
        own = model(input_ids=torch.tensor([token_ids], device=model.device), use_cache=False)

    recorder = _Recorder()
    recorder.run(model)
    _check_windows(model.config.get_text_config(), recorder.layers, context)
    ours = probe_logits(model, spec := CacheSpec(recorder.layers), vocab_size, context)
    _check_logits(ours, own.logits[0, :, :vocab_size], model.dtype)
    return spec


@torch.inference_mode()
def probe_logits(model: Module, spec: CacheSpec, vocab_size: int, context: int) -> Tensor:
    """In two chunks. The second follows another sequence, which shows a layer that mixes them."""
    token_ids = _probe_ids(model, vocab_size, context)
    cache, half = TorchKVCache(spec, CacheSize(2), model.dtype, model.device), len(token_ids) // 2
    first = [SequenceChunk(token_ids[: half or 1], 0, [0], half)]
    rest = SequenceChunk(token_ids[half:], half, [0], len(token_ids) - half)
    passes = first, [SequenceChunk(token_ids[::-1], 0, [1]), rest]
    batches = (ForwardBatch.of(chunks, vocab_size, model.device) for chunks in passes)
    return torch.cat([forward(model, batch, cache) for batch in batches])[:, :vocab_size]


def _probe_ids(model: Module, vocab_size: int, context: int) -> list[int]:
    """Ids spread over the vocabulary. One with a broken embedding would hide any difference."""
    count = min(_PROBE_TOKENS, context)
    spread = [(place * 7919 + 3) % vocab_size for place in range(2 * count)]
    sound = model.get_input_embeddings().weight[spread].isfinite().all(1).tolist()
    return [token for token, ok in zip(spread, sound, strict=True) if ok][:count] or spread[:count]


def _check_windows(config: Any, seen: list[AttentionLayer], context: int) -> None:
    """A window that lives only in the model's own mask is too long for the probe to notice."""
    window, passed = getattr(config, "sliding_window", None), [x.params.window for x in seen]
    is_stray = not hasattr(type(config), "sliding_window")  # its family reads no such setting
    if not window or is_stray or window >= context or not passed:
        return
    if kinds := getattr(config, "layer_types", None):
        layers = zip(kinds, passed, strict=False)
        all_passed = all(given or kind != "sliding_attention" for kind, given in layers)
    else:
        all_passed = any(passed)
    if not all_passed:
        raise InputError(
            f"it hides its sliding window from attention; set max_model_len to {window} or less"
        )


def _check_logits(ours: Tensor, own: Tensor, dtype: torch.dtype) -> None:
    if ours.shape != own.shape:
        raise InputError("it does not honour logits_to_keep")
    finite = own.isfinite()
    error = (ours.float() - own.float())[finite].norm()
    scale = own.float()[finite].norm()
    tolerance = {torch.float16: 0.03, torch.bfloat16: 0.2}.get(dtype, 2e-3)
    if not error <= tolerance * scale:
        raise InputError(
            f"under paged attention its logits differ from its own by {error / scale:.2%}"
        )
