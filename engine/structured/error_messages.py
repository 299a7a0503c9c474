"""llguidance's errors, in our words."""

import re
from typing import Any


def error_message(matcher: Any) -> str:
    """Its error in one line, without the grammar that we wrote around the user's text."""
    message: str = matcher.get_error()
    if message.startswith("NoExtension"):
        return "no text can match it"
    if syntax := re.search(r"^error: (.*)", message, re.MULTILINE):
        return f"bad regex: {syntax[1]}"
    if "lookarounds not supported" in message:
        return r"bad regex: \b is not supported, and ^ and $ only at its ends"
    if "coerce_one_of" in message:
        return "the branches of a oneOf may overlap; use anyOf, or give each a `const` tag"
    line = message.splitlines()[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", line)[:200]
