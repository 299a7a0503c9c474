"""Reads the files that the command line names. A bad one is refused before anything is timed."""

import json
import random
from pathlib import Path

from engine.errors import InputError


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path} is not valid text; save it as UTF-8") from None
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text


def read_questions(path: Path) -> list[str]:
    """Each line's "prompt", in a fixed shuffled order, since files are often sorted by kind."""
    questions = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            questions.append(_question(line, f"{path}, line {number}"))
    random.Random(0).shuffle(questions)
    return questions


def _question(line: str, where: str) -> str:
    try:
        row = json.loads(line.removeprefix("\ufeff"))  # joined files keep their BOMs
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: not valid JSON: {getattr(error, 'msg', error)}") from None
    question = row.get("prompt") if isinstance(row, dict) else None
    if not isinstance(question, str) or not question.strip():
        raise InputError(f'{where}: expected an object with text, such as {{"prompt": "Why?"}}')
    try:
        question.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: the prompt is not valid Unicode") from None
    return question
