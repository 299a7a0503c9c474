"""The jobs of each suite. Each round has its own seed and its own prompts."""

import random
from collections.abc import Sequence
from pathlib import Path

from bench.engine.job import Job
from bench.engine.models import Model

# Each calls for a long answer, so that little of the text comes after an end token.
QUESTIONS = [
    "Explain to a new gardener how compost is made, and what goes wrong most often.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Write a short story about a lighthouse keeper who finds a letter in a bottle.",
    "A train covers 180 km in 2 hours, then 120 km in 3. Find its mean speed, step by step.",
    "Compare renting a flat with buying one, and say whom each of them suits.",
    "Write an email that asks a supplier why an order is late and what happens next.",
    "Describe how a vaccine teaches the body to fight a virus that it has never met.",
    "Plan three days in Lisbon for a family with two small children.",
]
PROGRAM = Path(__file__).with_name("program.txt")
BATCH_PROMPT_TOKENS = 64
SHARED_TOKENS, OWN_TOKENS = 500, 16


def asking(model: Model, questions: Sequence[str], index: int, rows: int, new_tokens: int) -> Job:
    """The next `rows` of the questions, which start over when they run out."""
    chosen = [questions[(index * rows + row) % len(questions)] for row in range(rows)]
    return Job([model.ask(question) for question in chosen], new_tokens, seed=index)


def batch(
    model: Model, index: int, rows: int, new_tokens: int, length: int = BATCH_PROMPT_TOKENS
) -> Job:
    return Job(_excerpts(model, index, rows, length), new_tokens, seed=index)


def reading(model: Model, index: int, length: int, new_tokens: int, cached: bool = False) -> Job:
    """The round's number comes first, so that no earlier round has left a block to reuse."""
    (excerpt,) = _excerpts(model, index, 1, length)
    prompt = (model.encode(f"{index}. ") + excerpt)[:length]
    return Job([prompt], new_tokens, seed=index, cached=cached)


def sharing(model: Model, index: int, rows: int, new_tokens: int) -> Job:
    (shared,) = reading(model, index, SHARED_TOKENS, new_tokens).prompts
    endings = _excerpts(model, index, rows, OWN_TOKENS)
    return Job([shared + ending for ending in endings], new_tokens, seed=index)


def _excerpts(model: Model, seed: int, count: int, length: int) -> list[list[int]]:
    """Of the questions and the program, each from another place as far as there are places."""
    tokens = model.encode("\n".join([*QUESTIONS, PROGRAM.read_text()]))
    starts = random.Random(seed).sample(range(len(tokens)), len(tokens))
    return [
        [tokens[(starts[row % len(starts)] + offset) % len(tokens)] for offset in range(length)]
        for row in range(count)
    ]
