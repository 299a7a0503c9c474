"""The options that hold JSON: a schema, tools, and a chat template's variables.

Each is stored as compact text, which cannot change, keeps the order of properties when it is
compared, and is its own key in a cache.
"""

import inspect
import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from engine.errors import InputError, one_line
from engine.options.kinds import Kind, or_none

MAX_CHARACTERS = 2**20
MAX_DEPTH = 100
_TOO_LONG = f"may hold {MAX_CHARACTERS:,} characters at most"


def _json(expected: str, has_shape: Callable[[Any], bool], encode: Callable[[Any], Any]) -> Kind:
    def convert(value: Any) -> str | None:
        if not (isinstance(value, str | Mapping | list | tuple) or hasattr(value, "tolist")):
            return None
        try:
            text = _written(_parsed(value) if isinstance(value, str) else value, encode)
            if is_too_deep(plain := json.loads(text)):
                raise RecursionError
        except RecursionError:
            raise InputError(f"may nest {MAX_DEPTH} levels at most") from None
        return text if has_shape(plain) else None

    def names_file(text: str) -> bool:
        return not text.lstrip().startswith(("{", "["))

    return Kind(object, "{FILE,JSON}", expected, convert, or_none(str), names_file)


def json_object() -> Kind:
    return _json("a JSON object, as a mapping or as text", lambda x: type(x) is dict, _as_json)


def schema() -> Kind:
    """A Pydantic class stands for its own."""
    plain = json_object()

    def convert(value: Any) -> Any:
        if isinstance(value, type) and hasattr(value, "model_json_schema"):
            try:
                value = value.model_json_schema()
            except Exception as error:
                raise InputError(f"is a class with no schema: {one_line(error)}") from None
        return plain.convert(value)

    return replace(plain, convert=convert)


def tool_list() -> Kind:
    def has_shape(value: Any) -> bool:
        return type(value) is list and all(type(each) is dict for each in value)

    return _json("a JSON list of objects, as a list or as text", has_shape, _as_tool)


def is_too_deep(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        items = (item for each in level for item in (each.values() if type(each) is dict else each))
        level = [item for item in items if type(item) in (dict, list)]
    return bool(level)


def _as_tool(tool: Any) -> Any:
    """Transformers also takes a function, and describes it by its signature and docstring."""
    if hasattr(tool, "model_dump"):
        return tool.model_dump(exclude_unset=True)
    if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
        return _as_json(tool)
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:
        raise InputError(f"has a function with no schema: {one_line(error)}") from None


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it has a {type(value).__name__}")


def _parsed(text: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            name = Counter(name for name, _ in pairs).most_common(1)[0][0]
            raise InputError(f"has the key {name!r} twice in one object")
        return fields

    if len(text) > MAX_CHARACTERS:
        raise InputError(_TOO_LONG)
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"is not valid JSON: {error.msg} ({place})") from None


def _written(value: Any, encode: Callable[[Any], Any]) -> str:
    """Piece by piece, since a mapping that holds one list many times can expand without end."""
    how: dict[str, Any] = {"ensure_ascii": False, "allow_nan": False, "separators": (",", ":")}
    text = ""
    try:
        for piece in json.JSONEncoder(default=encode, **how).iterencode(value):
            text += piece
            if len(text) > MAX_CHARACTERS:
                raise InputError(_TOO_LONG)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"must hold only what JSON can: {error}") from None
    return text
