from dataclasses import dataclass

from engine.errors import InputError
from engine.options.declare import Options, option
from engine.options.kinds import AutoOr, Boolean, Choice, Device, Integer, Text


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    """What to load, and how to run it."""

    model: str | None = option(None, Text("MODEL"), "a Hugging Face hub name or a folder; required")
    revision: str | None = option(None, Text("REV"), "the model's branch, tag or commit on the hub")
    dtype: str = option(
        "auto",
        Choice("auto", "float32", "float16", "bfloat16"),
        "the arithmetic; auto is float32 on a CPU and the checkpoint's on a GPU",
    )
    quantize: str = option(
        "none", Choice("none", "int8"), "int8 rounds the model to 8 bits, which changes its text"
    )
    device: str = option("auto", Device(), "where to run; auto takes a GPU if there is one")
    sampler: str = option(
        "auto",
        Choice("auto", "cpu", "cuda", "reference"),
        "the sampler's backend; a named one runs or fails",
    )
    max_batch_size: int = option(64, Integer(1), "most sequences in one step")
    kv_cache_tokens: int | None = option(
        None, Integer(1), "tokens that the cache holds; if unset, fitted to the batch and memory"
    )
    max_model_len: int | None = option(
        None, Integer(1), "most tokens of prompt and output together; if unset, the model's limit"
    )
    prefix_cache: bool = option(True, Boolean(), "compute the start that prompts share only once")
    draft: str | None = option(
        None,
        Text("DRAFT"),
        "what drafts tokens: a smaller model with the same tokenizer, ngram (copies from the "
        "text so far), self (the model in 8 bits) or none",
    )
    draft_tokens: int | str = option(
        "auto", AutoOr(Integer(0)), "tokens to draft in each step; auto drafts as many as pay"
    )
    draft_quantize: str = option(
        "auto",
        Choice("auto", "none", "int8"),
        "as quantize, for the draft; auto is int8 on a CPU with float32 arithmetic",
    )
    verify: str = option(
        "exact",
        Choice("exact", "candidates"),
        "exact accepts only the model's own draw; candidates is lossy, and takes any likely one",
    )
    candidate_window: int = option(
        5, Integer(1), "how many of the model's likeliest tokens the lossy candidates accepts"
    )

    def require_model(self) -> None:
        if self.model is None:
            raise InputError("no model is set; give --model, or a --config such as gpt2")

    @property
    def is_lossy(self) -> bool:
        return (
            self.verify == "candidates"
            and self.draft not in (None, "none")
            and self.draft_tokens != 0
        )
