"""What PEFT's adapter_config.json says."""

from typing import Any

from engine.errors import InputError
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
# Any other initialization changes the base model too.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal", "nora"


def read_adapter_config(files: ModelFiles) -> dict[str, Any]:
    settings = files.read_json(ADAPTER_CONFIG)
    others = [name for name, value in settings.items() if value and name not in _PLAIN_SETTINGS]
    if (kind := settings.get("peft_type")) != "LORA":
        others = [f"peft_type {kind}"]
    elif (task := settings.get("task_type")) not in (None, "CAUSAL_LM"):
        others = [f"task_type {task}"]
    elif (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        others = [f"init_lora_weights {start}"]
    elif "target_parameters" in others:
        others = ["target_parameters, which is how PEFT adapts experts"]
    if others:
        raise InputError(
            f"it is an adapter with {others[0]}, and only plain LoRA and rsLoRA load; "
            "merge it into its base model with PEFT's merge_and_unload, and save that apart"
        )
    return settings
