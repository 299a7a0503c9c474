"""Finds the base model that an adapter goes with."""

import re

from engine.errors import InputError, restated
from engine.modeling.gguf.files import GgufFiles, model_files
from engine.modeling.hub import ADAPTER_CONFIG, ModelFiles
from engine.modeling.weights.adapter_config import read_adapter_config

_BOTH_REVISIONS = re.compile(r"([\da-f]{40}|sha256:\w+)\+([\da-f]{40}|sha256:\w+)")


def base_and_adapter(
    model: str, adapter: str | None, revision: str | None
) -> tuple[ModelFiles | GgufFiles, ModelFiles | None]:
    """`revision` is that of `model`, or as a job stores it, the base's and the adapter's."""
    both = _BOTH_REVISIONS.fullmatch(revision or "")
    of_base, of_adapter = both.groups() if both else (None, None)
    if adapter is not None:
        base = model_files(model, of_base or revision)
        if isinstance(base, ModelFiles) and base.is_adapter and not base.has_whole_weights:
            raise InputError(
                "it is an adapter itself, so give its base model, or leave adapter out"
            )
        with restated(f"adapter {adapter}: "):
            read_adapter_config(tuned := ModelFiles(adapter, of_adapter))
        return base, tuned
    files = model_files(model, of_adapter or revision)
    if isinstance(files, GgufFiles) or not files.is_adapter:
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
        return model_files(name, of_base or settings.get("revision")), files
    except InputError as error:
        raise InputError(f"its base model {name}: {error}; if that has moved, {remedy}") from None
