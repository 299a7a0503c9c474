"""A prompt template. It is filled by name in one pass, so nothing in a cell is ever read."""

import json
import re
from collections.abc import Mapping
from typing import Any

from engine.errors import InputError

# No JSON object starts like a name.
_NAME = r""" *[^\s{}"'.][^{}"\n]*"""
_SLOT = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self.names = list(dict.fromkeys(name.strip() for _, name in _SLOT.findall(text) if name))
        if not self.names:
            raise InputError("--template names no column; write one in single braces, as in {body}")

    def fill(self, values: Mapping[str, Any]) -> str:
        """`values` has every name."""
        return _SLOT.sub(lambda slot: slot[1] or _as_text(values[slot[2].strip()]), self._text)


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
