from dataclasses import dataclass
from datetime import datetime

from engine.errors import InputError, warn
from engine.options.declare import Options, option
from engine.options.kinds import Kind, boolean, choice, integer, matching, text


def _date(value: object) -> str:
    return str(datetime.fromisoformat(str(value)).date())


def _auto_or_count(value: object) -> object:
    return value if value == "auto" else integer(0).convert(value)


_DATE = Kind(str, "YYYY-MM-DD", "a date such as 2026-01-31", _date)
_DEVICE = matching(
    "{auto,cpu,cuda,cuda:N}", "auto, cpu, cuda or cuda:N", r"auto|cpu|cuda(:(0|[1-9][0-9]?))?"
)
_AUTO_OR_COUNT = Kind(int, "{auto,N}", "auto or a whole number, 0 or more", _auto_or_count, int)


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    """What to load, and how to run it."""

    model: str | None = option(
        None,
        text("MODEL"),
        "a Hugging Face hub name, a folder, a GGUF file, or org/repo:Q4_K_M; required",
    )
    adapter: str | None = option(
        None,
        text("ADAPTER"),
        "a LoRA adapter's hub name or folder, merged into the model as it loads",
    )
    revision: str | None = option(None, text("REV"), "the model's branch, tag or commit on the hub")
    tokenizer: str | None = option(
        None, text("TOKENIZER"), "a hub name or a folder; if unset, the model's own"
    )
    chat_date: str | None = option(
        None, _DATE, "the date that a chat template is told; if unset, the day of the start"
    )
    dtype: str = option(
        "auto",
        choice("auto", "float32", "float16", "bfloat16"),
        "on a CPU, narrows wider weights; on a GPU, the arithmetic, where auto is the checkpoint's",
    )
    quantize: str = option(
        "none",
        choice("none", "int8", "int4"),
        "rounds the model to 8 or to 4 bits, which changes its text",
    )
    device: str = option(
        "auto", _DEVICE, "where to run; auto takes a GPU if there is one, and nothing needs the CPU"
    )
    model_backend: str = option(
        "auto",
        choice("auto", "cpu", "cuda", "reference", "transformers"),
        "what runs the model and its draft; a named one runs or fails",
    )
    sampler: str = option(
        "auto",
        choice("auto", "cpu", "cuda", "reference"),
        "the sampler's backend; a named one runs or fails",
    )
    threads: int | None = option(
        None, integer(1, 65536), "CPU threads; if unset, as many as torch is set to"
    )
    max_batch_size: int | None = option(
        None, integer(1), "most sequences in one step; if unset, 64 on a CPU and more on a GPU"
    )
    kv_cache_tokens: int | None = option(
        None, integer(1), "tokens that the cache holds; if unset, fitted to the batch and memory"
    )
    kv_cache_dtype: str = option(
        "auto",
        choice("auto", "float32", "float16", "bfloat16"),
        "what the cache stores; on a CPU, auto is float16 for GGUF and int4, and else float32",
    )
    max_model_len: int | None = option(
        None, integer(1), "most tokens of prompt and output together; if unset, the model's limit"
    )
    prefix_cache: bool = option(True, boolean(), "compute the start that prompts share only once")
    draft: str | None = option(
        "auto",
        text("DRAFT"),
        "what drafts tokens: auto (all that needs no download), a smaller model or an assistant, "
        "self (the model in fewer bits), mtp (its own head), ngram (a lookup) or none",
        nullable=True,
    )
    draft_tokens: int | str = option(
        "auto", _AUTO_OR_COUNT, "tokens to draft in each step; auto drafts as many as pay"
    )
    draft_quantize: str = option(
        "auto",
        choice("auto", "none", "int8", "int4"),
        "as quantize, for the draft; auto is int8 where that can run, or int4 for a large self",
    )
    verify: str = option(
        "exact",
        choice("exact", "candidates"),
        "exact accepts only the model's own draw; candidates is lossy, and takes any likely one",
    )
    candidate_window: int = option(
        5, integer(1), "how many of the model's likeliest tokens the lossy candidates accepts"
    )

    def _check_together(self) -> None:
        if self.draft is None:  # as a config's null, or the flag's none
            vars(self)["draft"] = "none"
        if self.model_backend == "cuda" and self.cpu_only_option:
            raise InputError(f"model_backend is cuda, but {self.cpu_only_option} needs the CPU")

    def require_model(self) -> None:
        if self.model is None:
            raise InputError("no model is set; give --model, or a --config such as gpt2")

    @property
    def cpu_only_option(self) -> str | None:
        """A setting that no GPU can run."""
        if self.quantize != "none":
            return f"quantize {self.quantize}"
        if self.has_draft and self.draft != "ngram" and self.draft_quantize.startswith("int"):
            return f"draft_quantize {self.draft_quantize}"
        if self.draft == "self" and self.draft_quantize == "auto":
            return "draft self"
        return "model_backend cpu" if self.model_backend == "cpu" else None

    def device_given(self, gpus: int) -> str:
        """What `device` means where there are this many GPUs."""
        if self.device != "auto":
            return self.device
        if self.model_backend == "cuda" and not gpus:
            raise InputError("model_backend is cuda, but torch finds no GPU")
        if gpus and self.cpu_only_option:
            warn(f"running on the CPU, since {self.cpu_only_option} cannot run on the GPU")
        return "cuda" if gpus and not self.cpu_only_option else "cpu"

    @property
    def is_lossy(self) -> bool:
        return self.verify == "candidates" and self.has_draft and self.draft_tokens != 0

    @property
    def has_draft(self) -> bool:
        """Whether one is named."""
        return self.draft not in ("auto", "none")
