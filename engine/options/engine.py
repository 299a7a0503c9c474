import datetime
from dataclasses import dataclass
from typing import Any

from engine.errors import InputError, warn
from engine.options.declare import Options, option
from engine.options.kinds import AutoOr, Boolean, Choice, Device, Integer, Kind, Text, refusal


class _Date(Kind):
    metavar = "YYYY-MM-DD"

    def check(self, value: Any) -> str:
        try:
            return datetime.datetime.fromisoformat(str(value)).date().isoformat()
        except ValueError:
            raise refusal("a date such as 2026-01-31", value) from None


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    """What to load, and how to run it."""

    model: str | None = option(None, Text("MODEL"), "a Hugging Face hub name or a folder; required")
    revision: str | None = option(None, Text("REV"), "the model's branch, tag or commit on the hub")
    tokenizer: str | None = option(
        None, Text("TOKENIZER"), "a hub name or a folder; if unset, the model's own"
    )
    chat_date: str | None = option(
        None, _Date(), "the date that a chat template is told; if unset, the day of the start"
    )
    dtype: str = option(
        "auto",
        Choice("auto", "float32", "float16", "bfloat16"),
        "on a CPU, narrows wider weights; on a GPU, the arithmetic, where auto is the checkpoint's",
    )
    quantize: str = option(
        "none", Choice("none", "int8"), "int8 rounds the model to 8 bits, which changes its text"
    )
    device: str = option(
        "auto",
        Device(),
        "where to run; auto takes a GPU if there is one, and nothing needs the CPU",
    )
    model_backend: str = option(
        "auto",
        Choice("auto", "cpu", "reference", "transformers"),
        "what runs the model and its draft; a named one runs or fails",
    )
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
        "as quantize, for the draft; auto is int8 where that can run",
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
    def cpu_only_option(self) -> str | None:
        """A setting that no GPU can run."""
        if self.quantize == "int8":
            return "quantize int8"
        if self.draft not in (None, "none", "ngram") and self.draft_quantize == "int8":
            return "draft_quantize int8"
        if self.draft == "self" and self.draft_quantize == "auto":
            return "draft self"
        if self.model_backend == "cpu":
            return "model_backend cpu"
        return "sampler cpu" if self.sampler == "cpu" else None

    def device_given(self, gpus: int) -> str:
        """What `device` means where there are this many GPUs."""
        if self.device != "auto":
            return self.device
        if gpus and self.cpu_only_option:
            warn(f"running on the CPU, since {self.cpu_only_option} cannot run on the GPU")
        return "cuda" if gpus and not self.cpu_only_option else "cpu"

    @property
    def is_lossy(self) -> bool:
        return (
            self.verify == "candidates"
            and self.draft not in (None, "none")
            and self.draft_tokens != 0
        )
