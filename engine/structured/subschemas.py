"""The schemas within a schema. Those of the wrong shape are passed over here."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Part = dict[str, Any]

HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties"}
HOLD_SCHEMAS |= {"anyOf", "oneOf", "allOf"}


class Parts:
    def __init__(self, schema: Part) -> None:
        self.by_place = dict(within(schema))
        anchored = (part for part in self.by_place.values() if "$anchor" in part)
        self._targets = self.by_place | {f"#{part['$anchor']}": part for part in anchored}

    def target_of(self, part: Part) -> Part | None:
        """What its $ref points to."""
        return self._targets.get(unquote(str(part.get("$ref"))))


def within(schema: Any, place: str = "#") -> Iterator[tuple[str, Part]]:
    """This schema and each in it, with its JSON pointer."""
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from within(item, f"{place}/{index}")
    elif isinstance(schema, bool):
        yield place, {}
    elif isinstance(schema, dict):
        yield place, schema
        for keyword, value in schema.items():
            if keyword in HOLD_SCHEMAS:
                yield from within(value, f"{place}/{keyword}")
            elif keyword in HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                for name, item in value.items():
                    step = name.replace("~", "~0").replace("/", "~1")
                    yield from within(item, f"{place}/{keyword}/{step}")
