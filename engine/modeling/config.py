"""Reads what a model's files say of it: its config, tokenizer, end tokens, defaults and context."""

import copy
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig

from engine.errors import InputError, one_line, warn
from engine.modeling.architectures.rope import rope_schemes
from engine.modeling.hub import ModelFiles
from engine.options.sampling import MODEL_DEFAULTS, SamplingParams

# tekken.json lists these among its special tokens, but does not say which is which.
_TEKKEN_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def read_config(files: ModelFiles) -> Any:
    settings = files.read_json("config.json")
    if named := settings.get("transformers_weights"):
        raise InputError(f"its config.json names {named} as weights, and only the usual names load")
    if (model_type := settings.get("model_type")) not in CONFIG_MAPPING:
        raise InputError(
            f"unsupported architecture {model_type}: Transformers does not define it, "
            "and remote code never runs"
        )
    return AutoConfig.from_pretrained(files.folder, trust_remote_code=False)


def read_tokenizer(files: ModelFiles, model_config: Any, **how: Any) -> Any:
    """As AutoTokenizer gives it by the name of `files`, which decides on some repairs."""
    if not files.has_tokenizer:
        return None  # AutoTokenizer would make up an empty one
    if files.has_only_tekken and not files.has("tokenizer_config.json"):
        how = {**_TEKKEN_ROLES, "add_bos_token": True} | how
    try:
        config = _config_for_tokenizer(files, model_config)
        return AutoTokenizer.from_pretrained(
            files.folder, config=config, mistral_format=False, trust_remote_code=False, **how
        )
    except Exception as error:
        files.refuse_pointers()
        raise InputError(f"its tokenizer does not load: {one_line(error)}") from error


def read_generation_config(files: ModelFiles) -> dict[str, Any]:
    """As plain JSON, so that a setting that we never read cannot fail the load."""
    name = "generation_config.json"
    return files.read_json(name if files.has(name) else "config.json")


def end_and_start_ids(
    written: dict[str, Any], config: Any, generation: dict[str, Any], tokenizer: Any
) -> tuple[list[int], list[int]]:
    """A fine-tune often updates only one of the files that name an end token, so all count.

    `written` is the model's config as its file has it.
    """
    sources = [generation, written, written.get("text_config") or {}]

    def ids(key: str) -> list[int]:
        values = [getattr(tokenizer, key, None), *(each.get(key) for each in sources)]
        if all(value is None for value in values):  # only then does the class's own default count
            values = [getattr(config.get_text_config(), key, None)]
        return list(dict.fromkeys(token for value in values for token in _ids(key, value)))

    starts = ids("bos_token_id") if tokenizer is None else _ids("BOS", tokenizer.bos_token_id)
    return ids("eos_token_id"), starts


def sampling_defaults(generation: dict[str, Any], label: str) -> dict[str, float]:
    """The settings that the model's author chose, where they differ from ours."""
    declared, chosen = SamplingParams.declared(), {}
    for name in MODEL_DEFAULTS:
        try:
            if generation.get(name) not in (None, declared[name].default):
                chosen[name] = declared[name].check(generation[name])
        except InputError as error:
            warn(f"a setting in the generation config of {label} is not used: {error}")
    return chosen


def context_of(config: Any, limit: int | None) -> int | None:
    """The most tokens that the model takes, within `limit`.

    YaRN and linear scaling stretch a length that the config may still state unstretched. Linear
    scaling does not say which it states, so it goes further only where `limit` asks for that.

    Past their original length, LongRoPE and dynamic rotary schemes change with the longest sequence
    in the call, which would tie a text to its batch. So that length is the limit, unless
    `lengthen_rope` has left LongRoPE one set of factors.
    """
    stated = getattr(config, "max_position_embeddings", None) or 0
    limits, longest = [limit], stated
    for scheme in rope_schemes(config):
        kind = scheme.get("rope_type")
        if kind == "longrope" and scheme["short_factor"] != scheme["long_factor"]:
            limits.append(scheme["original_max_position_embeddings"])
        elif kind == "yarn" or (kind == "linear" and limit):
            original = scheme.get("original_max_position_embeddings") or stated
            longest = max(longest, int(original * (scheme.get("factor") or 1)))
    return min((each for each in (*limits, longest) if each and each > 0), default=None)


def lengthen_rope(config: Any, limit: int | None) -> None:
    """For a context past LongRoPE's original one, every text takes the factors of a long one."""
    for scheme in rope_schemes(config):
        is_long_rope = scheme.get("rope_type") == "longrope"
        if is_long_rope and (limit or 0) > scheme["original_max_position_embeddings"]:
            scheme["short_factor"] = scheme["long_factor"]


def resize_vocabulary(config: Any, size: int) -> None:
    """As Transformers' `resize_token_embeddings` does, to Gemma 4's second embedding too."""
    if size != config.vocab_size and hasattr(config, "vocab_size_per_layer_input"):
        config.vocab_size_per_layer_input = size
    config.vocab_size = size


def _config_for_tokenizer(files: ModelFiles, model_config: Any) -> Any:
    config = copy.copy(model_config)
    if files.has("config.json"):  # it may be another model's
        try:
            config = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
        except ValueError:  # its tokenizer may load, though Transformers does not know the model
            config = PreTrainedConfig()
    config.name_or_path = files.source
    return config


def _ids(key: str, value: Any) -> list[int]:
    listed = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in listed):
        raise InputError(f"its {key} must be one or more token ids, not {value!r}")
    return listed
