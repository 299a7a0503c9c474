"""Times `labels` beside one token, and beside Transformers, whose shares it must match first.

.venv/bin/python scripts/bench_labels.py [--model NAME] [--rounds N]
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from bench.common import machine
from bench.engine.workloads import QUESTIONS
from transformers import AutoModelForCausalLM

from engine import LLM, SamplingParams
from engine.console import quiet_transformers

LABELS = [" positive", " negative", " neutral", " mixed feelings"]
PROMPT_TOKENS = 200


@torch.inference_mode()
def by_transformers(network: Any, prompt: list[int], endings: list[list[int]]) -> list[float]:
    """As fast as it can be written there: the prompt once, and then the labels as one batch."""
    cache = network(torch.tensor([prompt[:-1]]), logits_to_keep=1).past_key_values
    cache.batch_repeat_interleave(len(endings))
    width = max(map(len, endings))
    rows = [[prompt[-1], *ending, *[0] * width][:width] for ending in endings]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of the cache's name
        logprobs = network(torch.tensor(rows), past_key_values=cache).logits.float().log_softmax(-1)
    totals = [each[range(len(ids)), ids].sum() for each, ids in zip(logprobs, endings, strict=True)]
    return torch.stack(totals).softmax(0).tolist()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    quiet_transformers()
    llm = LLM(args.model, device="cpu", prefix_cache=False, draft="none")
    prompt = llm.tokenizer.encode(" ".join(QUESTIONS * 3))[:PROMPT_TOKENS]
    endings = [llm.tokenizer.encode(label, add_special_tokens=False) for label in LABELS]
    wide, narrow = (
        AutoModelForCausalLM.from_pretrained(args.model, dtype=x) for x in ("float32", "bfloat16")
    )

    def shares() -> list[float]:
        (result,) = llm.generate(prompt, SamplingParams(labels=LABELS), use_tqdm=False)
        return [*(result.outputs[0].label_probs or {}).values()]

    pairs = zip(shares(), by_transformers(wide, prompt, endings), strict=True)
    if (error := max(abs(ours - theirs) for ours, theirs in pairs)) > 1e-4:
        raise SystemExit(f"the shares differ from Transformers' by {error:.1e}")
    work: dict[str, Callable[[], object]] = {
        "one token": lambda: llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False),
        "four labels": shares,
        "four labels, Transformers float32": lambda: by_transformers(wide, prompt, endings),
        "four labels, Transformers bfloat16": lambda: by_transformers(narrow, prompt, endings),
    }
    _, *rounds = ([*map(seconds, work.values())] for _ in range(1 + args.rounds))
    print(f"- {machine.hardware()}\n- {machine.software()}\n- shares within {error:.0e}\n")
    print("| work | ms | / one token |\n|---|---|---|")
    for at, name in enumerate(work):
        ratio = statistics.median(each[at] / each[0] for each in rounds)
        print(f"| {name} | {1000 * statistics.median(x[at] for x in rounds):.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
