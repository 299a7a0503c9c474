"""An edit: a file is repeated with one variable renamed."""

import difflib

from bench.engine.job import Job
from bench.engine.models import Model
from bench.engine.workloads import PROGRAM

OLD_NAME, NEW_NAME = "stock", "shelf"


def renamed_program() -> str:
    return PROGRAM.read_text().replace(OLD_NAME, NEW_NAME)


def renamed_start() -> str:
    """The reply is begun up to the first new name. Left alone, a small model renames nothing."""
    return renamed_program().partition(NEW_NAME)[0] + NEW_NAME


def copying(model: Model, new_tokens: int | None) -> Job:
    """By default, as many tokens as the rest of the renamed file has."""
    question = (
        f"```python\n{PROGRAM.read_text()}```\n\n"
        f"Repeat this whole file, with the variable `{OLD_NAME}` renamed to `{NEW_NAME}`."
    )
    prompt = model.ask(question, reply_start=f"```python\n{renamed_start()}")
    rest = model.encode(renamed_program().removeprefix(renamed_start()))
    return Job([prompt], new_tokens or len(rest), seed=0, greedy=True)


def describe_copy(text: str) -> str:
    wanted = [line for line in renamed_program().splitlines() if line]
    matcher = difflib.SequenceMatcher(a=wanted, b=text.splitlines(), autojunk=False)
    right = sum(block.size for block in matcher.get_matching_blocks())
    new, old = NEW_NAME, OLD_NAME
    return (
        f"has {right} of the renamed file's {len(wanted)} lines of code exactly, "
        f"with `{new}` {text.count(new)} times and `{old}` {text.count(old)} times"
    )
