"""The kinds of option that hold JSON: a schema, tools, and a chat template's variables."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from engine.errors import one_line
from engine.options.kinds import Kind, none_or, refusal

MAX_CHARACTERS = 2**20
MAX_DEPTH = 100


class JsonText(str):
    """A checked value as compact JSON. Text keeps the order of properties when it is compared,
    cannot change, and is its own key in a cache."""


class JsonObject(Kind):
    metavar = "{FILE,JSON}"
    expected = "a JSON object, as a mapping or as text"

    def check(self, value: Any) -> JsonText:
        if isinstance(value, JsonText):
            return value
        try:
            given = _parsed(value) if isinstance(value, str) else value
            if not self.has_shape(given):
                raise refusal(self.expected, value)
            text = _written(given)
            _check_depth(json.loads(text), 1)
        except RecursionError:
            raise ValueError(f"may nest {MAX_DEPTH} levels at most") from None
        return JsonText(text)

    def has_shape(self, value: Any) -> bool:
        return isinstance(value, Mapping)

    def parse(self, text: str) -> Any:
        return none_or(text)

    def names_file(self, text: str) -> bool:
        return not text.lstrip().startswith(("{", "["))


class JsonSchema(JsonObject):
    """What its keywords mean is for engine/structured to judge."""


class Tools(JsonObject):
    expected = "a JSON list of objects, as a list or as text"

    def check(self, value: Any) -> JsonText:
        value = value.tolist() if hasattr(value, "tolist") else value
        return super().check([*map(_as_tool, value)] if isinstance(value, list | tuple) else value)

    def has_shape(self, value: Any) -> bool:
        return isinstance(value, list) and all(isinstance(each, Mapping) for each in value)


def _as_tool(tool: Any) -> Any:
    """Transformers also takes a function, and describes it by its signature and docstring."""
    if hasattr(tool, "model_dump"):
        return tool.model_dump(exclude_unset=True)
    if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
        return tool
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:
        raise ValueError(f"has a function with no schema: {one_line(error)}") from None


def _parsed(text: str) -> Any:
    _check_size(len(text))
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise ValueError(f"is not valid JSON: {error.msg} ({place})") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"has the key {name!r} twice in one object")
        fields[name] = value
    return fields


def _written(value: Any) -> str:
    """Piece by piece, since a mapping that holds one list many times can expand without end."""
    encoder = json.JSONEncoder(
        ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_json
    )
    pieces, size = [], 0
    try:
        for piece in encoder.iterencode(value):
            pieces.append(piece)
            size += len(piece)
            if size > MAX_CHARACTERS:
                break
    except (TypeError, ValueError) as error:
        raise ValueError(f"must hold only what JSON can: {error}") from None
    _check_size(size)
    return "".join(pieces)


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it has a {type(value).__name__}")


def _check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise ValueError(f"may hold {MAX_CHARACTERS:,} characters at most")


def _check_depth(value: Any, depth: int) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)
