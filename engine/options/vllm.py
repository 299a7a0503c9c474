"""vLLM's keywords: those that cannot change a result are passed over, and the rest refused."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from engine.errors import warn
from engine.options.declare import Options, require_known

Group = TypeVar("Group", bound=Options)

_VALUES: dict[str, dict[str, object]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "max_model_len": {"-1": None},
}
# To what stands in its place here, if anything does.
_HARMLESS = {
    **dict.fromkeys(
        ("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"),
        "kv_cache_tokens sizes the cache",
    ),
    **dict.fromkeys(
        ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
        "an engine runs on one device",
    ),
    **dict.fromkeys(
        ("speculative_config", "speculative_model", "num_speculative_tokens"),
        "ours is draft, whose default stands for ngram, suffix and mtp",
    ),
    **dict.fromkeys(("enable_lora", "max_loras", "max_lora_rank"), "adapter loads a LoRA"),
    "max_num_seqs": "ours is max_batch_size",
    "enable_prefix_caching": "ours is prefix_cache",
    "trust_remote_code": "remote code never runs",
    "download_dir": "HF_HOME sets that folder",
    "hf_token": "HF_TOKEN sets that",
    **dict.fromkeys(
        (
            *("async_scheduling", "block_size", "chat_template_content_format", "code_revision"),
            *("compilation_config", "cpu_offload_gb", "detokenize", "disable_custom_all_reduce"),
            *("disable_log_stats", "distributed_executor_backend", "enable_chunked_prefill"),
            *("enable_expert_parallel", "enable_sleep_mode", "enforce_eager", "max_cpu_loras"),
            *("guided_decoding_backend", "language_model_only", "limit_mm_per_prompt"),
            *("max_logprobs", "max_num_batched_tokens", "max_seq_len_to_capture", "output_kind"),
            *("priority", "reasoning_parser", "served_model_name", "swap_space"),
            *("attention_backend", "config_format", "disable_cascade_attn", "disable_log_requests"),
            *("mm_processor_kwargs", "safetensors_load_strategy", "spaces_between_special_tokens"),
            *("structured_outputs_config", "use_tqdm_on_load"),
        ),
        "",
    ),
}


class _Refused(NamedTuple):
    remedy: str
    idle: tuple[object, ...] = ()  # the values that ask for nothing, beside None


_CONSTRAINED = _Refused("give SamplingParams json_schema, regex or choices")
_REFUSED = {
    **dict.fromkeys(("guided_decoding", "structured_outputs"), _CONSTRAINED),
    "guided_options_request": _CONSTRAINED,
    **dict.fromkeys(
        ("hf_overrides", "rope_scaling", "rope_theta"),
        _Refused("change config.json in a copy of the model, and set max_model_len", ({},)),
    ),
    **dict.fromkeys(
        ("generation_config", "override_generation_config"),
        _Refused("set temperature in SamplingParams, which overrules the model's", ("auto", {})),
    ),
    **dict.fromkeys(
        ("task", "runner", "convert"), _Refused("to classify, set labels", ("auto", "generate"))
    ),
    **dict.fromkeys(
        ("truncate_prompt_tokens", "tokenization_kwargs"),
        _Refused('encode with get_tokenizer(), and pass {"prompt_token_ids": ...}', ({},)),
    ),
    "prompt_token_ids": _Refused('pass each prompt as {"prompt_token_ids": ...}'),
    "quantization": _Refused(
        "set quantize; GGUF, FP8 and MXFP4 load with no option", ("gguf", "mxfp4")
    ),
    "load_format": _Refused(
        "model names safetensors or a GGUF file", ("auto", "safetensors", "gguf")
    ),
    "model_impl": _Refused("set model_backend", ("auto",)),
    "tokenizer_mode": _Refused("tokenizer names another tokenizer", ("auto", "hf")),
    "tokenizer_revision": _Refused("set revision, or tokenizer"),
    "skip_tokenizer_init": _Refused("pass token ids, and read token_ids", (False,)),
    "lora_request": _Refused("give LLM adapter"),
    "logprobs_mode": _Refused("logprobs are those of the raw logits", ("raw_logprobs",)),
    "logits_processors": _Refused("set logit_bias, bad_words or regex", ([],)),
    "best_of": _Refused("set n and logprobs=0, and sort by cumulative_logprob", (1,)),
    "use_beam_search": _Refused("set n to draw several texts", (False,)),
    "length_penalty": _Refused("set n to draw several texts", (1,)),
    "extra_args": _Refused("see the fields of SamplingParams", ({},)),
    "flat_logprobs": _Refused("logprobs has a dict for each position", (False,)),
    "disable_sliding_window": _Refused("set max_model_len", (False,)),
    "thinking_token_budget": _Refused("set thinking_budget"),
}


def without_vllm_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The others. One notice names all that are passed over, and a refusal is a TypeError."""
    own, passed_over = {}, []
    for name, value in keywords.items():
        is_all_samples = name == "best_of" and value == keywords.get("n")
        if name in _REFUSED and value not in (None, *_REFUSED[name].idle) and not is_all_samples:
            raise TypeError(f"vLLM's {name} is not supported; {_REFUSED[name].remedy}")
        if name in _HARMLESS or name in _REFUSED:
            passed_over.append(f"{name} ({_HARMLESS[name]})" if _HARMLESS.get(name) else name)
        else:
            own[name] = _VALUES[name].get(str(value), value) if name in _VALUES else value
    if passed_over:  # it points at the script's own line
        warn(f"these keywords of vLLM have no effect here: {', '.join(passed_over)}", 2)
    return own


def as_in_vllm(group: type[Group]) -> type[Group]:
    """Lets a group take those keywords, and be assigned to, with each value checked."""
    plain = group.__init__

    @functools.wraps(plain)
    def init(self: Options, **keywords: Any) -> None:
        own = without_vllm_keywords(keywords)
        require_known(own, self.declared())
        plain(self, **own)

    def assign(self: Options, name: str, value: Any) -> None:
        vars(self).update(vars(self.changed(without_vllm_keywords({name: value}))))

    group.__init__, group.__setattr__ = init, assign  # type: ignore[assignment]
    return group
