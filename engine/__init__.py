"""Tokenrace: a small LLM engine built around its sampler."""

from typing import TYPE_CHECKING, Any

from engine.options.sampling import SamplingParams

if TYPE_CHECKING:
    from engine.llm import LLM

__all__ = ["LLM", "SamplingParams"]


def __getattr__(name: str) -> Any:
    # LLM brings in Transformers, which the sampler alone and `--help` must not wait for.
    if name == "LLM":
        from engine.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
