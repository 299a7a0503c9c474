"""Tokenrace: a small LLM engine built around its sampler."""

from typing import TYPE_CHECKING, Any, TypedDict

from engine.errors import require_extra
from engine.options.sampling import SamplingParams
from engine.outputs import Output as CompletionOutput
from engine.outputs import Result as RequestOutput

if TYPE_CHECKING:
    from engine.batch.ray.map_batches import RayWorker as RayWorker
    from engine.llm import LLM

# RayWorker needs an extra, which `import *` must not.
__all__ = [
    "LLM",
    "CompletionOutput",
    "RequestOutput",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
]


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]


def __getattr__(name: str) -> Any:
    # LLM brings in Transformers, which the sampler alone and `--help` must not wait for.
    if name == "LLM":
        from engine.llm import LLM

        return LLM
    if name == "RayWorker":
        require_extra("ray", "ray", "RayWorker")
        from engine.batch.ray.map_batches import RayWorker

        return RayWorker
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
