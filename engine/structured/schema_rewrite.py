"""Changes to a checked schema, after which all that it allows is still valid under the user's."""

from typing import Any

from engine.structured.subschemas import Part, Parts, within

_INERT = {"type", "$defs", "definitions", "$anchor"}

# llguidance's own formats admit the year 0, and a leap day or second at any time.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DATE = rf"((\d\d{_FOURS}|{_FOURS}00)-02-29|{_YEAR}-(02-([01]\d|2[0-8])|(0[13-9]|1\d)-\d\d))"
_TIME = r"\d\d:\d\d:[0-5]"
_CALENDAR = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}.{_TIME}"}


def narrow(parts: Parts) -> None:
    combined = _combined(parts)
    may_rename = not any("/oneOf" in str(part.get("$ref")) for part in parts.by_place.values())
    for part in parts.by_place.values():
        _move_whole_bounds(part)
        if part.get("format") in _CALENDAR:
            part.setdefault("pattern", _CALENDAR[part["format"]])
        if id(part) not in combined:
            _close(part)
            if (tag := _tag_of(part, parts)) is not None:
                _require_tag(part, tag, parts, combined)
                if may_rename:  # llguidance cannot prove a recursive oneOf
                    part["anyOf"] = part.pop("oneOf")
        _type_branches(part, parts)


def _move_whole_bounds(part: Part) -> None:
    """llguidance lets 0 into the range (0, 0.5], so an exclusive whole bound moves inward."""
    for plain, step in (("minimum", 1e-9), ("maximum", -1e-9)):
        keyword = f"exclusive{plain.title()}"
        bound: Any = part.get(plain if part.get(keyword) is True else keyword)  # True in draft 4
        if type(bound) in (int, float) and bound % 1 == 0:
            part[keyword] = bound + step


def _close(part: Part) -> None:
    """Free to add keys of its own, a model may never end an object."""
    names, required = part.get("properties"), part.get("required", [])
    if names and all(name in names for name in required):
        part.setdefault("additionalProperties", False)


def _combined(parts: Parts) -> set[int]:
    """The parts whose value another part describes too, and may give more keys."""
    waiting = [part for part in parts.by_place.values() if _combines(part, parts)]
    found: set[int] = set()
    while waiting:
        if id(outer := waiting.pop()) not in found:
            inner = [part for _, part in within(outer)]
            found.update(map(id, inner))
            waiting += filter(None, map(parts.target_of, inner))
    return found


def _combines(part: Part, parts: Parts) -> bool:
    keywords = part.keys() - _INERT
    if keywords == {"oneOf"} and _tag_of(part, parts) is not None:
        return False
    has_sibling = len(keywords) > 1 and keywords & {"$ref", "anyOf", "const", "enum"}
    return bool(has_sibling or keywords & {"allOf", "oneOf", "patternProperties"})


def _tag_of(part: Part, parts: Parts) -> str | None:
    """The property whose value tells the objects of a oneOf apart, if there is one."""
    branches = part.get("oneOf")
    if not branches or not all(isinstance(each, dict) for each in branches):
        return None
    objects = [parts.target_of(each) or {} if [*each] == ["$ref"] else each for each in branches]
    if not all(each.get("type") == "object" and "$ref" not in each for each in objects):
        return None
    for name in objects[0].get("properties", {}):
        lists = [_tag_values(each.get("properties", {}).get(name)) for each in objects]
        if all(lists) and sum(map(len, lists)) == len(set().union(*lists)):
            return str(name)
    return None


def _tag_values(part: Any) -> list[str | int]:
    if not isinstance(part, dict):
        return []
    values = [part["const"]] if "const" in part else part.get("enum", [])
    return values if all(isinstance(value, str | int) for value in values) else []


def _require_tag(union: Part, tag: str, parts: Parts, combined: set[int]) -> None:
    """Pydantic leaves a tag optional if it has a default, and without it the branches overlap."""
    for branch in union["oneOf"]:
        target = parts.target_of(branch) or branch
        if tag not in (required := target.get("required", [])):
            (branch if id(target) in combined else target)["required"] = [*required, tag]


def _type_branches(part: Part, parts: Parts) -> None:
    """llguidance sees that the $refs of a tagged union cannot overlap only if a type leads each."""
    for branch in part.get("oneOf", []):
        if isinstance(branch, dict) and "type" in (target := parts.target_of(branch) or {}):
            branch.setdefault("type", target["type"])
            branch["$ref"] = branch.pop("$ref")
