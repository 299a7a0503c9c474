"""Reads what a model's files say of it: its config, tokenizer, end tokens and context."""

import json
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
)

from engine.errors import InputError, one_line
from engine.modeling.files import ModelFiles


def read_config(files: ModelFiles) -> Any:
    settings = PreTrainedConfig.get_config_dict(files.folder)[0]
    if named := settings.get("transformers_weights"):
        raise InputError(f"its config.json names {named} as weights, and only the usual names load")
    if (model_type := settings.get("model_type")) not in CONFIG_MAPPING:
        raise InputError(
            f"unsupported architecture {model_type}: Transformers does not define it, "
            "and remote code never runs"
        )
    return AutoConfig.from_pretrained(files.folder, trust_remote_code=False)


def read_tokenizer(files: ModelFiles) -> Any:
    if not files.has_tokenizer:
        return None  # AutoTokenizer would make up an empty one
    try:
        return AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"its tokenizer does not load: {one_line(error)}") from error


def read_end_and_start_ids(
    files: ModelFiles, config: Any, tokenizer: Any
) -> tuple[list[int], list[int]]:
    """Nothing else in a generation config counts, so nothing else in it can fail the load."""
    path = files.folder / "generation_config.json"
    try:
        is_own = path.is_file()
        settings = (
            json.loads(path.read_bytes())
            if is_own
            else GenerationConfig.from_model_config(config).to_dict()
        )
    except ValueError as error:
        raise InputError(f"its {path.name} does not load: {error}") from None
    if tokenizer is not None:
        settings["bos_token_id"] = tokenizer.bos_token_id

    def ids(key: str) -> list[int]:
        value = settings.get(key)
        listed = [] if value is None else value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in listed):
            raise InputError(f"its {key} must be one or more token ids, not {value!r}")
        return listed

    return ids("eos_token_id"), ids("bos_token_id")


def context_of(config: Any, limit: int | None) -> int | None:
    """The most tokens that the model takes, within `limit`.

    Past their original length, LongRoPE and dynamic rotary schemes change with the longest sequence
    in the call, which would tie a text to its batch. For the dynamic one, that length is the limit.
    """
    limits = [limit, getattr(config, "max_position_embeddings", None)]
    rope = getattr(config, "rope_parameters", None) or {}
    for scheme in [rope, *rope.values()]:  # one scheme, or one for each type of layer
        if isinstance(scheme, dict) and scheme.get("rope_type") == "longrope":
            limits.append(scheme["original_max_position_embeddings"])
    return min((each for each in limits if each and each > 0), default=None)
