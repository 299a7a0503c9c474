"""Refuses what llguidance would pass over in a schema, or enforce only roughly."""

import difflib
import json
from typing import Any

from engine.errors import InputError
from engine.structured.subschemas import HOLD_NAMED_SCHEMAS, HOLD_SCHEMAS, Part, Parts, within

_COUNTS = {"minProperties", "maxProperties", "minItems", "maxItems", "minLength", "maxLength"}
_BOUNDS = {"exclusiveMinimum", "exclusiveMaximum"}  # in draft 4, these are booleans
_NUMBERS = {"multipleOf", "minimum", "maximum", *_BOUNDS}
_TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]
_FORMATS = ["date-time", "date", "time", "duration", "email", "hostname"]
_FORMATS += ["ipv4", "ipv6", "uuid", "uri"]
_ENFORCED = HOLD_NAMED_SCHEMAS | HOLD_SCHEMAS | _NUMBERS | _COUNTS | {"const", "enum", "type"}
_ENFORCED |= {"$ref", "$anchor", "required", "pattern", "format"}
# None of these makes a value invalid. Without $schema, no old draft hides a newer keyword.
_ANNOTATIONS = {"$schema", "$id", "id", "$comment", "title", "description", "default", "examples"}
_ANNOTATIONS |= {"deprecated", "readOnly", "writeOnly", "contentMediaType", "contentEncoding"}
_ANNOTATIONS |= {"example", "nullable", "discriminator"}  # OpenAPI's

_SCHEMA = (dict, bool)
_LARGEST_INTEGER = 2**53  # llguidance holds numbers as doubles


def keep_enforced(parts: Parts) -> None:
    """Takes the annotations out of a schema, and refuses it unless all the rest is enforced."""
    for place, part in parts.by_place.items():
        if place != "#" and _moves_refs(part):
            raise InputError(f"'$id' at {place} gives the $refs in it another root; remove it")
        for keyword, value in list(part.items()):
            if _is_annotation(keyword, value):
                del part[keyword]
            elif fault := _fault(keyword, part, parts):
                raise InputError(f"{keyword!r} at {place} {fault}")
            elif keyword in _COUNTS:
                part[keyword] = int(value)  # 12.0 is a whole number in JSON Schema


def _moves_refs(part: Part) -> bool:
    is_root = not str(part.get("$id", "#")).startswith("#")
    return is_root and any("$ref" in inner for _, inner in within(part))


def _is_annotation(keyword: str, value: Any) -> bool:
    if keyword == "uniqueItems":
        return value is False
    if keyword == "propertyNames":
        return bool(value == {"type": "string"})
    return keyword in _ANNOTATIONS or (keyword.startswith("x-") and keyword != "x-guidance")


def _fault(keyword: str, part: Part, parts: Parts) -> str | None:
    value = part[keyword]
    if keyword not in _ENFORCED:
        guesses = difflib.get_close_matches(
            keyword[:100], _ENFORCED | _ANNOTATIONS, n=1, cutoff=0.85
        )
        return "is not supported" + (f"; did you mean {guesses[0]!r}?" if guesses else "")
    if expected := _expected(keyword, value):
        return f"must be {expected}, not {json.dumps(value):.60}"
    if keyword == "$ref" and parts.target_of(part) is None:
        return "must point to a part of this schema, such as #/$defs/name; nothing is fetched"
    if keyword in (*_NUMBERS, "const", "enum") and _has_large_integer(value):
        return f"has a number past ±{_LARGEST_INTEGER}, which would be rounded"
    if keyword == "minProperties":
        required = part.get("required")
        if value > max(1, len(required) if isinstance(required, list) else 0):
            return "is more than `required` lists, so a key written twice could meet it"
    return None


def _expected(keyword: str, value: Any) -> str | None:
    """What the value should have been, if it is wrong. llguidance would not say where it is."""
    is_number, is_list = type(value) in (int, float), isinstance(value, list)
    items = value if is_list else [value]
    if keyword in _COUNTS and not (is_number and value >= 0 and value % 1 == 0):
        return "a whole number from 0"
    if keyword in _NUMBERS and not (is_number or (keyword in _BOUNDS and type(value) is bool)):
        return "a number"
    if keyword == "type" and not all(item in _TYPES for item in items):
        return f"one or more of {', '.join(_TYPES)}"
    if keyword == "format" and value not in _FORMATS:
        return f"one of {', '.join(_FORMATS)}"
    if keyword == "required" and not (is_list and _are(str, items)):
        return "a list of names, beside `properties`"
    if keyword in ("enum", "prefixItems", "anyOf", "oneOf", "allOf") and not is_list:
        return "a list"
    if keyword in HOLD_SCHEMAS and not _are(_SCHEMA, items):
        return "made of schemas"
    if keyword in HOLD_NAMED_SCHEMAS and not (
        type(value) is dict and _are(_SCHEMA, value.values())
    ):
        return "an object with a schema under each name"
    return None


def _are(kind: Any, values: Any) -> bool:
    return all(isinstance(value, kind) for value in values)


def _has_large_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_large_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > _LARGEST_INTEGER
