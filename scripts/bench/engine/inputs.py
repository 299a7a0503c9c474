"""Reads the files of --prompts and --text. A bad one is refused before anything is timed."""

import io
import json
import random
from collections.abc import Sequence
from pathlib import Path

from bench.engine.models import Model
from engine.errors import InputError


def read_questions(path: Path, models: Sequence[Model], new_tokens: int) -> dict[str, str]:
    """Each line's "prompt", to its "category". They are shuffled, since files are often sorted."""
    questions = []
    for number, line in enumerate(_read(path).split("\n"), 1):
        if line.strip():
            try:
                question, category = _question(line)
                questions.append((question, category))
                for model in models:
                    model.check_room(len(model.ask(question)), new_tokens)
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
    random.Random(0).shuffle(questions)
    return dict(questions)


def read_windows(path: Path, model: Model, count: int, length: int) -> list[list[int]]:
    """`count` runs of `length` tokens, spread evenly over the text so that their topics differ."""
    tokens = model.encode(_read(path))
    if len(tokens) < count * length:
        raise InputError(f"{path} has {len(tokens):,} tokens, too few for {count} times {length}")
    model.check_room(length, 0)
    step = len(tokens) // count
    return [tokens[index * step :][:length] for index in range(count)]


def _read(path: Path) -> str:
    """Every kind of line end becomes a newline."""
    try:
        data = path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path} is not valid text; save it as UTF-8") from None
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text


def _question(line: str) -> tuple[str, str]:
    try:
        row = json.loads(line.removeprefix("\ufeff"))  # joined files keep their BOMs
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON: {getattr(error, 'msg', error)}") from None
    question = row.get("prompt") if isinstance(row, dict) else None
    if not isinstance(question, str) or not question.strip():
        raise InputError('expected an object with text, such as {"prompt": "Why?"}')
    try:
        question.encode()
    except UnicodeEncodeError:
        raise InputError("the prompt is not valid Unicode") from None
    return question, str(row.get("category", ""))
