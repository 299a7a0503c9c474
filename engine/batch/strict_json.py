"""Values as strict JSON can hold them."""

import base64
import datetime
import math
from collections.abc import Mapping
from typing import Any

from engine.errors import InputError
from engine.options.json_kinds import MAX_DEPTH

TOO_DEEP = f"nested too deeply: the limit is {MAX_DEPTH} levels"


def finite_logprob(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else -9999.0  # as OpenAI writes -inf


def plain(value: Any, keep_infinity: bool = False, depth: int = 1) -> Any:
    """A copy in strict JSON's types. The row itself is the first level of nesting."""
    if value is None or type(value) in (str, int, bool):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) or (keep_infinity and math.isinf(value)) else None
    if isinstance(value, list) and value and all(map(_is_pair, value)):
        value = {str(key): item for key, item in value}  # how Arrow gives a map
    if not isinstance(value, Mapping | list | tuple):
        return _scalar(value)
    if depth > MAX_DEPTH:
        raise InputError(TOO_DEEP)
    if isinstance(value, Mapping):
        return {str(key): plain(item, keep_infinity, depth + 1) for key, item in value.items()}
    return [plain(item, keep_infinity, depth + 1) for item in value]


def without_nulls(value: Any) -> Any:
    """Arrow gives a nested object the keys of every row's, with null where it had none."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2


def _scalar(value: object) -> object:
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat() if value == value else None  # pandas' NaT equals nothing
    return str(value)
