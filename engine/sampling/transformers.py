"""The sampler as the decoding loop of Transformers' `generate`. docs/embedding.md is its manual."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from engine.errors import InputError, warn
from engine.options.seeds import sample_key
from engine.outputs import Stats
from engine.sampling import SamplingBatch, SamplingParams
from engine.sampling.gate import Gate, RowError, SampledTokens, check_ids
from engine.sampling.generate_call import GenerateCall
from engine.sampling.readback import Read, Readback
from engine.sampling.sampler import choose_sampler

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by release, and by kind of model


def sampler(params: SamplingParams) -> Callable[..., Any]:
    """What `model.generate(..., custom_generate=...)` takes. Every row draws with `params`."""
    if not isinstance(params, SamplingParams):
        raise InputError(f"params must be one SamplingParams, not a {type(params).__name__}")
    if params.constraint_name:
        raise InputError(
            f"{params.constraint_name} cannot be enforced through generate; use LLM.generate"
        )
    if params.bad_words:
        raise InputError("bad_words needs a tokenizer; give generate bad_words_ids")
    if params.thinking_budget is not None:
        raise InputError("thinking_budget cannot be enforced through generate; use LLM.generate")
    if params.stop:
        raise InputError("stop needs text; give generate a StopStringCriteria in stopping_criteria")
    if params.stop_loops:
        raise InputError("stop_loops cannot be reported through generate; use LLM.generate")
    if params.n != 1:
        raise InputError("n must be 1; give generate num_return_sequences and do_sample=True")
    for name in ("logprobs", "prompt_logprobs"):
        if getattr(params, name) is not None:
            raise InputError(f"{name} cannot be reported through generate; use LLM.generate")
    return partial(_generate, params.clone())


def _generate(
    params: SamplingParams,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    call = GenerateCall(model, generation_config)
    try:
        call.check()
        rules = call.processors(logits_processor), call.criteria(stopping_criteria, params)
        steps = _steps(call.completed(params), call, input_ids, *rules, model_kwargs)
        ids = input_ids
        for ids in steps:
            if call.streamer is not None:
                call.streamer.put(ids[:, -1].cpu())
    finally:
        if call.streamer is not None:  # or its reader would wait for ever
            call.streamer.end()
    return _as_dict(ids, model_kwargs) if generation_config.return_dict_in_generate else ids


def _steps(
    params: SamplingParams,
    call: GenerateCall,
    input_ids: Tensor,
    processors: Any,
    stopping_criteria: Any,
    model_kwargs: dict[str, Any],
) -> Iterator[Tensor]:
    """The ids after each step. It keeps `model_kwargs`, with the cache, up to date."""
    if input_ids.numel() == 0:
        raise InputError("input_ids must hold the prompt; inputs_embeds alone is not enough")
    model, generation_config, vocab_size = call.model, call.config, _vocab_size(call.model)
    prompts = _prompts(input_ids, model_kwargs.get("attention_mask"), vocab_size)
    end_ids, pad_id = _special_ids(generation_config, vocab_size)
    # As for Transformers' own loop, torch.manual_seed makes a call with no seed repeatable.
    seed = int(torch.randint(2**53, ())) if params.seed is None else params.seed
    keys = (sample_key(seed, ids, row) for row, ids in enumerate(prompts))
    keyed = [params.changed({"seed": key}) for key in keys]
    batch = SamplingBatch(keyed, prompts, None, end_ids, input_ids.device, _history_room=0)
    rows = _Sequences(input_ids, batch, stopping_criteria, pad_id, vocab_size)

    max_tokens = params.max_tokens if params.is_set("max_tokens") else None
    for step in range(_most_steps(max_tokens, model.config, max(map(len, prompts)))):
        # The two private calls know each model's masks, positions and cache. No public one does.
        if step == 0:
            outputs = model._prefill(input_ids, generation_config, model_kwargs)
        else:
            unseen = 1 if model_kwargs["use_cache"] else None
            inputs = model.prepare_inputs_for_generation(
                rows.ids, next_sequence_length=unseen, **model_kwargs
            )
            outputs = model(**inputs, return_dict=True)
        model_kwargs |= model._update_model_kwargs_for_generation(outputs, model_kwargs)
        logits = outputs.logits[:, -1].to(input_ids.device)
        if processors:
            logits = processors(rows.ids, logits.to(torch.float32, copy=True))
        rows.extend(logits[:, :vocab_size])
        yield rows.ids
        if not rows.live:
            break


class _Sequences:
    """The ids so far. Only legal ones join them, and a row that has ended gains padding."""

    def __init__(
        self, ids: Tensor, batch: SamplingBatch, criteria: Any, pad_id: int, vocab_size: int
    ) -> None:
        self.ids, self.live = ids, list(range(len(ids)))
        self._is_live = torch.ones(len(ids), dtype=torch.bool, device=ids.device)  # for the device
        self._batch, self._criteria, self._pad_id = batch, criteria, pad_id
        self._gate = Gate(choose_sampler("auto", batch.device, vocab_size), vocab_size, Stats())

    def extend(self, logits: Tensor) -> None:
        """It runs on the device, and the host reads once, unless the gate draws a row again."""
        gate, readback = self._gate, Readback()
        sampled = SampledTokens(gate, logits, self._batch, None, gate.vocab_size, readback)
        (ids, meets_criteria), faults = self._longer(sampled, readback), gate.stats.illegal_ids
        ended = [row for row in self.live if self._ends(sampled, row)]
        if gate.stats.illegal_ids > faults:
            ids, meets_criteria = self._longer(sampled, readback)
        self.ids = ids
        self._batch.append_legal(sampled.safe_ids)
        for row in [row for row in self.live if row in ended or meets_criteria()[row]]:
            self.live.remove(row)
            self._is_live[row] = False

    def _longer(self, sampled: SampledTokens, readback: Readback) -> tuple[Tensor, Read]:
        tokens = sampled.safe_ids.where(self._is_live & sampled.passed, self._pad_id)
        ids = torch.cat([self.ids, tokens[:, None]], dim=1)
        return ids, readback.add(self._criteria(ids, None))

    def _ends(self, sampled: SampledTokens, row: int) -> bool:
        try:
            return sampled.token(row) in self._batch.params[row].stop_token_ids
        except RowError as error:
            warn(f"row {row} ends with {error}")
            return True


def _vocab_size(model: Any) -> int:
    embedded: int = len(model.get_input_embeddings().weight)
    return min(embedded, getattr(model.get_output_embeddings(), "out_features", embedded))


def _prompts(input_ids: Tensor, mask: Tensor | None, vocab_size: int) -> list[list[int]]:
    """Each row without its padding, which is checked too: the model embeds it."""
    check_ids(input_ids.flatten().tolist(), "input_ids", vocab_size)
    ids = input_ids.cpu()
    # A mask that also covers a cache is longer than the ids.
    kept = torch.ones_like(ids) if mask is None else mask[:, -ids.shape[1] :].cpu()
    return [row[keep != 0].tolist() for row, keep in zip(ids, kept, strict=True)]


def _special_ids(config: Any, vocab_size: int) -> tuple[list[int], int]:
    """The end tokens that can be drawn, and the id that follows a row's end."""

    def listed(ids: Any) -> list[int]:
        return [] if ids is None else torch.as_tensor(ids).flatten().tolist()

    end_ids = [token for token in listed(config.eos_token_id) if 0 <= token < vocab_size]
    pad_id = [*listed(config.pad_token_id), *end_ids, 0][0]
    check_ids([pad_id], "pad_token_id", vocab_size)
    return end_ids, pad_id


def _most_steps(max_tokens: int | None, config: Any, longest_prompt: int) -> int:
    """What both `max_tokens` and the model's context allow."""
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    room = context - longest_prompt if context > 0 else sys.maxsize
    if room < 1:
        raise InputError(
            f"the prompt is too long: its {longest_prompt} tokens leave no room "
            f"in the context of {context}"
        )
    return room if max_tokens is None else min(max_tokens, room)


def _as_dict(ids: Tensor, model_kwargs: dict[str, Any]) -> Any:
    cache = next((model_kwargs[name] for name in _CACHE_NAMES if name in model_kwargs), None)
    (name,) = (each.name for each in fields(GenerateDecoderOnlyOutput) if each.name in _CACHE_NAMES)
    return GenerateDecoderOnlyOutput(sequences=ids, **{name: cache})
