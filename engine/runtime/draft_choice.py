"""What the option `draft` names: a checkpoint, a draft head, or neither."""

import os

from engine.errors import InputError, warn
from engine.modeling.backends.base import LoadConfig
from engine.modeling.backends.choice import check_backend, why_no_quantization
from engine.modeling.checkpoint import Checkpoint, IsAssistantError
from engine.modeling.draft_head import DraftHead
from engine.modeling.head_checkpoint import assistant_head, mtp_head
from engine.options.engine import EngineOptions

INT4_WEIGHT_BYTES = 600_000_000  # a smaller model loses as much to rounding as it saves in time


def choose_draft(
    options: EngineOptions, target: Checkpoint, load: LoadConfig
) -> Checkpoint | DraftHead | None:
    """`load` is the target's. Under auto there is none, until the weights show a head."""
    name = options.draft
    if name is None or name in ("auto", "none", "ngram"):
        return None
    if name == "self":
        return _own_copy(options, target, load)
    load = load._replace(quantization=draft_quantization(options, load))
    if name == "mtp":
        check_backend(load, "draft mtp")
        return mtp_head(target, load.quantization, rounds_lm_head=True)
    try:
        return Checkpoint("draft", name, load, target.context)
    except IsAssistantError as assistant:
        check_backend(load, f"draft {name}")
        return assistant_head(target, assistant.files, assistant.config, load.quantization)
    except InputError as error:
        if not name.isalpha() or os.path.exists(name):
            raise
        raise InputError(f"draft is auto, none, ngram, self, mtp or a model: {error}") from None


def draft_quantization(options: EngineOptions, load: LoadConfig) -> str | None:
    if options.draft_quantize == "auto":
        return auto_draft_quantization(load)
    return None if options.draft_quantize == "none" else options.draft_quantize


def auto_draft_quantization(load: LoadConfig) -> str | None:
    return None if why_no_quantization(load) else "int8"


def _own_copy(options: EngineOptions, target: Checkpoint, load: LoadConfig) -> Checkpoint:
    if (quantize := options.draft_quantize) == "auto":
        quantize = _own_bits(options, target)
    load = load._replace(quantization=None if quantize == "none" else quantize)
    if load.quantization and (cause := why_no_quantization(load)):
        raise InputError(f"draft self is a quantized copy of the model: {cause}")
    if load.quantization and options.quantize not in (quantize, "int4"):
        draft = target.as_own_draft(load)
        share = draft.backend.weight_bytes / target.backend.weight_bytes
        if share < 0.9 or not target.stored_types:  # else most of it stays as stored
            return draft
    warn("draft self cannot pay, since it is no smaller than the model")
    return target


def _own_bits(options: EngineOptions, target: Checkpoint) -> str:
    """A lossy text leans toward its draft, so that keeps the closer copy."""
    is_large = target.backend.weight_bytes >= INT4_WEIGHT_BYTES
    return "int4" if (is_large or options.quantize == "int8") and not options.is_lossy else "int8"
