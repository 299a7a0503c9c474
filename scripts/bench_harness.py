"""Races lm-evaluation-harness's `hf` backend and ours, on local tasks that are cut from any prose.

There is a task for each request type. It prints Markdown, and exits with 1 if a metric differs.
"""

import argparse
import json
import math
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml
from lm_eval import simple_evaluate
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

import engine.evaluate.harness  # noqa: F401 (registers the model)

_ENDING = 4  # words
_TASKS: dict[str, dict[str, Any]] = {
    "choose_the_ending": {
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "endings",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "read_the_page": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "page",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
    "go_on_writing": {
        "output_type": "generate_until",
        "doc_to_text": "start",
        "doc_to_target": "rest",
        "generation_kwargs": {"until": [" .", "\n"], "max_gen_toks": 32, "do_sample": False},
        "metric_list": [{"metric": "chrf"}],
    },
}


def write_tasks(text: str, folder: Path, documents: int, words: int) -> dict[str, Path]:
    """Each task's file, by name. A prompt has `words` words, and a page sixteen times as many."""
    every, rng = text.split(), random.Random(0)

    if len(every) <= 16 * words:
        sys.exit(f"error: the text must have more than {16 * words} words")

    def stretch(count: int) -> list[str]:
        return every[(start := rng.randrange(len(every) - count)) : start + count]

    def document() -> dict[str, Any]:
        page, right = stretch(16 * words), rng.randrange(4)
        endings = [stretch(_ENDING) for _ in range(4)]
        endings[right] = page[words : words + _ENDING]
        texts = {"start": page[:words], "rest": page[words : 2 * words], "page": page}
        joined = {name: " ".join(each) for name, each in texts.items()}
        return joined | {"endings": list(map(" ".join, endings)), "right": right}

    for name, task in _TASKS.items():  # with documents of its own, which no cache has seen
        data = folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps(document()) + "\n" for _ in range(documents)))
        files = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
        source = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | source | task))
    return {name: folder / f"{name}.yaml" for name in _TASKS}


def metrics(backend: Any, task: Path, in_chat: bool = False) -> dict[str, float]:
    manager = TaskManager(include_path=str(task.parent), include_defaults=False)
    how = {"apply_chat_template": in_chat, "bootstrap_iters": 0, "log_samples": False}
    results = simple_evaluate(backend, tasks=[task.stem], task_manager=manager, **how)["results"]
    names = [each["metric"] for each in _TASKS[task.stem]["metric_list"]]
    return {name: float(results[task.stem][f"{name},none"]) for name in names}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="prose in UTF-8")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--documents", type=int, default=32, help="in each task")
    parser.add_argument("--chat", action="store_true", help="apply the chat template")
    given = parser.parse_args()
    own = f"pretrained={given.model},dtype=float32,device=cpu"
    backends = {
        "tokenrace": get_model("tokenrace").create_from_arg_string(f"{own},draft=none"),
        **{
            f"hf, batch {size}": get_model("hf").create_from_arg_string(f"{own},batch_size={size}")
            for size in (1, 16)
        },
    }
    print("| task | backend | metrics | seconds | over ours |\n|---|---|---|---|---|")
    all_agree = True
    with tempfile.TemporaryDirectory() as folder:
        tasks = write_tasks(given.text.read_text("utf-8"), Path(folder), given.documents, words=48)
        for name, task in tasks.items():
            runs = []
            for label, backend in backends.items():
                start = time.perf_counter()
                found = metrics(backend, task, given.chat)
                runs.append((found, seconds := time.perf_counter() - start))
                ours, our_seconds = runs[0]
                all_agree &= all(math.isclose(found[key], ours[key], rel_tol=1e-4) for key in ours)
                shown = ", ".join(f"{key} {value:.6g}" for key, value in found.items())
                print(
                    f"| {name} | {label} | {shown} | {seconds:.1f} | {seconds / our_seconds:.2f} |"
                )
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
