"""Who can take part, by name."""

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.engine.job import Job

if TYPE_CHECKING:  # a process that measures llama.cpp's memory must not load torch
    from bench.engine.models import Model
    from bench.engine.plan import Plan

FOUR_BITS = ["Q4_K_M", "Q4_0"]  # kinds of GGUF file that both we and llama.cpp load
OURS: dict[str, dict[str, Any]] = {
    "ours": {},
    "ours-int8": {"quantize": "int8"},
    "ours-int4": {"quantize": "int4"},
    **{f"ours-{kind}": {} for kind in FOUR_BITS},
    "ours-draft": {"draft_tokens": "auto"},
    "ours-useless": {"draft_tokens": "auto"},
    "ours-self": {"draft": "self", "draft_tokens": "auto"},
    "ours-prefix": {"prefix_cache": True},
}
DRAFTING = ["ours-draft", "ours-useless", "ours-self"]
SAME_TEXT = [*DRAFTING, "ours-prefix"]  # as "ours"
TRANSFORMERS = [
    f"transformers-{dtype}{draft}" for draft in ("", "-draft") for dtype in ("float32", "bfloat16")
]
LLAMA = ["llama.cpp-F32", "llama.cpp-BF16", "llama.cpp-Q8_0"]
NAMES = [*OURS, *TRANSFORMERS, *LLAMA, *(f"llama.cpp-{kind}" for kind in FOUR_BITS)]


@dataclass(frozen=True)
class Recipe:
    """All that loading a contender takes, fit to send to another process."""

    module: str
    arguments: Mapping[str, Any]

    def load(self) -> Any:
        """A `Generate`. Ours and llama.cpp's also have `logprobs`."""
        return importlib.import_module(self.module).load(**self.arguments)


def is_llama(name: str) -> bool:
    return name.startswith("llama.cpp-")


def bits(name: str) -> int:
    """4, 8 or 32: a floor for its weights, arithmetic and cache. llama.cpp's cache rounds."""
    if name.partition("-")[2] in (*FOUR_BITS, "int4"):
        return 4
    return 8 if is_llama(name) or "bfloat16" in name or "int8" in name else 32


def gguf_file(model: "Model", kind: str) -> Path:
    if not (importlib.util.find_spec("llama_cpp") and importlib.util.find_spec("gguf")):
        raise ModuleNotFoundError("not installed; `scripts/setup bench` installs it")
    from bench.engine import gguf_files

    return gguf_files.path(model, kind)


def recipe(name: str, model: "Model", jobs: Sequence[Job], plan: "Plan") -> Recipe:
    """Writes the files that the contender needs, if they are missing."""
    common = {"model": str(model.folder), "threads": plan.threads}
    kind = name.partition("-")[2]
    if is_llama(name) or kind in FOUR_BITS:
        common["model"] = str(gguf_file(model, kind))
    if name in OURS:
        # Without the prefix cache, no round can gain from an earlier one.
        options = {"prefix_cache": jobs[0].cached} | OURS[name]
        if name == "ours-draft":
            options["draft"] = str(plan.small.folder)
        if name == "ours-useless":
            options["draft"] = str(plan.small.scrambled())
        return Recipe("bench.engine.with_engine", common | options | plan.options)
    if name in TRANSFORMERS:
        assistant = str(plan.small.folder) if name.endswith("-draft") else None
        return Recipe(
            "bench.engine.with_transformers",
            common | {"dtype": name.split("-")[1], "assistant": assistant},
        )
    rows, length = max(len(job.prompts) for job in jobs), max(job.longest for job in jobs)
    return Recipe("bench.engine.with_llama", common | {"rows": rows, "length": length})
