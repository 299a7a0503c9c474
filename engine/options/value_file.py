"""A flag or a config may name the file of a schema, tools or a chat template.

A row or a keyword never opens one.
"""

import json
from typing import Any

from engine.errors import InputError
from engine.options.declare import Option
from engine.options.json_kinds import MAX_CHARACTERS

_MAX_BYTES = 4 * MAX_CHARACTERS


def checked(option: Option, value: Any, files: list[str]) -> Any:
    """The value, or that in the file that it names, which `files` then gains."""
    if not (isinstance(value, str) and option.kind.names_file(value)):
        return option.check(value)
    files.append(value)
    try:
        with open(value, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        what = "JSON" if option.kind.stores is object else "a Jinja template"
        raise InputError(
            f"{option.name} is neither {what} nor a file that opens: {value[:200]}: {cause}"
        ) from None
    if len(data) > _MAX_BYTES:
        raise InputError(f"{value}: {option.name} may hold {MAX_CHARACTERS:,} characters at most")
    try:
        return option.check(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f"{value}, line {line}: not valid {error.encoding}; save it as UTF-8"
        ) from None
    except InputError as error:
        raise InputError(f"{value}: {error}") from None
