"""Who can take part, by name."""

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bench.engine.job import Generate, Job

if TYPE_CHECKING:  # a process that measures llama.cpp's memory must not load torch
    from bench.engine.models import Model
    from bench.engine.plan import Plan

OURS: dict[str, dict[str, Any]] = {
    "ours": {},
    "ours-int8": {"quantize": "int8"},
    "ours-draft": {"draft_tokens": "auto"},
    "ours-useless": {"draft_tokens": "auto"},
    "ours-self": {"draft": "self", "draft_tokens": "auto"},
    "ours-ngram": {"draft": "ngram", "draft_tokens": "auto"},
    "ours-prefix": {"prefix_cache": True},
}
SAME_TEXT = [name for name in OURS if name not in ("ours", "ours-int8")]  # as "ours"
TRANSFORMERS = [
    f"transformers-{dtype}{draft}" for draft in ("", "-draft") for dtype in ("float32", "bfloat16")
]
LLAMA = ["llama.cpp-F32", "llama.cpp-BF16", "llama.cpp-Q8_0"]
NAMES = [*OURS, *TRANSFORMERS, *LLAMA]


@dataclass(frozen=True)
class Recipe:
    """All that loading a contender takes, fit to send to another process."""

    module: str
    arguments: Mapping[str, Any]

    def load(self) -> Generate:
        module = importlib.import_module(f"bench.engine.{self.module}")
        generate: Generate = module.load(**self.arguments)
        return generate


def rounds_off(name: str) -> bool:
    """Whether its weights, arithmetic or cache are narrower than float32. llama.cpp's cache is."""
    return name in LLAMA or "bfloat16" in name or "int8" in name


def recipe(name: str, model: "Model", jobs: Sequence[Job], plan: "Plan") -> Recipe:
    """Writes the files that the contender needs, if they are missing."""
    common = {"model": str(model.folder), "threads": plan.threads}
    if name in OURS:
        # Without the prefix cache, no round can gain from an earlier one.
        options = {"prefix_cache": False} | OURS[name]
        if name == "ours-draft":
            options["draft"] = str(plan.small.folder)
        if name == "ours-useless":
            options["draft"] = str(plan.small.scrambled())
        return Recipe("with_engine", common | options | plan.options)
    if name in TRANSFORMERS:
        assistant = str(plan.small.folder) if name.endswith("-draft") else None
        return Recipe(
            "with_transformers", common | {"dtype": name.split("-")[1], "assistant": assistant}
        )
    if not (importlib.util.find_spec("llama_cpp") and importlib.util.find_spec("gguf")):
        raise ModuleNotFoundError("not installed; `scripts/setup bench` installs it")
    from bench.engine import gguf_files

    settings = {
        "model": str(gguf_files.path(model, name.removeprefix("llama.cpp-"))),
        "rows": max(len(job.prompts) for job in jobs),
        "length": max(job.longest for job in jobs),
        "flash_attention": plan.flash_attention,
    }
    return Recipe("with_llama", common | settings)
