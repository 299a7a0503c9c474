"""The Arrow type that holds a column's JSON values unchanged, if there is one."""

from collections import defaultdict
from typing import Any

_DEEPEST = 16  # levels of lists and objects; readers of Parquet refuse many more


class ValueType:
    def __init__(self) -> None:
        self._kinds: set[type] = set()
        self._largest = 0  # of its whole numbers
        self._keys: set[frozenset[str]] = set()  # two at most, which is enough to differ
        self._parts = defaultdict[str | None, ValueType](ValueType)  # None is a list's items

    def add(self, value: Any, depth: int = 0) -> None:
        if value is None:
            return
        self._kinds.add(type(value))
        if depth == _DEEPEST:
            self._kinds.add(object)
        elif type(value) is int:
            self._largest = max(self._largest, value, ~value)
        elif type(value) is list:
            for item in value:
                self._parts[None].add(item, depth + 1)
        elif type(value) is dict and len(self._keys) < 2:
            self._keys.add(frozenset(value))
            for key, item in value.items():
                self._parts[key].add(item, depth + 1)

    def arrow_type(self) -> Any:
        """None for mixed kinds, huge numbers, deep nesting, and objects whose keys differ."""
        import pyarrow as pa

        kinds = self._kinds
        if kinds <= {str}:
            return pa.string()
        if kinds == {bool}:
            return pa.bool_()
        if kinds == {int} and self._largest < 2**63:
            return pa.int64()
        if kinds <= {int, float} and self._largest < 2**53:
            return pa.float64()
        if kinds == {list}:
            return (item := self._parts[None].arrow_type()) and pa.list_(item)
        if kinds == {dict} and len(self._keys) == 1 and self._parts:
            fields = {key: part.arrow_type() for key, part in self._parts.items()}
            return pa.struct(fields) if None not in fields.values() else None
        return None
