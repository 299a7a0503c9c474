"""What PEFT's adapter_config.json says, and which base model an adapter goes with."""

import re
from typing import Any

from engine.errors import InputError, restated
from engine.modeling.hub import ADAPTER_CONFIG, ModelFiles

# The merge reads these, or its tensors show them, or they only concern training. Any other setting
# that is on makes a variant of LoRA, whose merge may be another.
_PLAIN_SETTINGS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode"),
    *("base_model_name_or_path", "revision", "r", "rank_pattern", "lora_alpha", "alpha_pattern"),
    *("use_rslora", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying", "bias", "fan_in_fan_out", "lora_dropout"),
    *("init_lora_weights", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
}
_PLAIN_STARTS = (
    True,
    False,
    "gaussian",
    "eva",
    "orthogonal",
    "nora",
)  # the others change the base too
_BOTH_REVISIONS = re.compile(r"([\da-f]{40}|sha256:\w+)\+([\da-f]{40}|sha256:\w+)")


def read_adapter_config(files: ModelFiles) -> dict[str, Any]:
    settings = files.read_json(ADAPTER_CONFIG)
    others = [name for name, value in settings.items() if value and name not in _PLAIN_SETTINGS]
    if (kind := settings.get("peft_type")) != "LORA":
        others = [f"peft_type {kind}"]
    elif (task := settings.get("task_type")) not in (None, "CAUSAL_LM"):
        others = [f"task_type {task}"]
    elif (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        others = [f"init_lora_weights {start}"]
    if others:
        raise InputError(
            f"it is an adapter with {others[0]}, and only plain LoRA and rsLoRA load; "
            "merge it into its base model with PEFT's merge_and_unload, and save that apart"
        )
    return settings


def base_and_adapter(
    model: str, adapter: str | None, revision: str | None
) -> tuple[ModelFiles, ModelFiles | None]:
    """`revision` is that of `model`, or as a job stores it, the base's and the adapter's."""
    both = _BOTH_REVISIONS.fullmatch(revision or "")
    of_base, of_adapter = both.groups() if both else (None, None)
    if adapter is not None:
        base = ModelFiles(model, of_base or revision)
        if base.is_adapter and not base.has_whole_weights:
            raise InputError(
                "it is an adapter itself, so give its base model, or leave adapter out"
            )
        with restated(f"adapter {adapter}: "):
            read_adapter_config(files := ModelFiles(adapter, of_adapter))
        return base, files
    if not (files := ModelFiles(model, of_adapter or revision)).is_adapter:
        return files, None
    if files.has_whole_weights:
        raise InputError(
            "it has both whole weights and an adapter, which may be merged into them already; "
            "move the adapter's files away, or name the same folder as adapter to apply it"
        )
    settings = read_adapter_config(files)
    remedy = "give its base model as model, and this as adapter"
    if not isinstance(name := settings.get("base_model_name_or_path"), str) or not name:
        raise InputError(f"its {ADAPTER_CONFIG} names no base model; {remedy}")
    try:
        return ModelFiles(name, of_base or settings.get("revision")), files
    except InputError as error:
        raise InputError(f"its base model {name}: {error}; if that has moved, {remedy}") from None
