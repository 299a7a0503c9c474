"""The sizes of a Parquet file's pages. Arrow unpacks a page whole, and does not tell its size.

The footer is read here too, since Arrow aborts the process when asked about a damaged column.
"""

import os
from collections.abc import Iterator
from typing import IO, Any

# Thrift's types, and the numbers of the fields that we need.
_BOOLEANS, _INTEGERS, _WIDTHS, _BINARY, _LIST, _STRUCT = (1, 2), (4, 5, 6), {3: 1, 7: 8}, 8, 9, 12
_ROW_GROUPS, _COLUMNS, _ABOUT_COLUMN, _LENGTH, _FIRST_DATA, _DICTIONARY = 4, 1, 3, 7, 9, 11
_UNPACKED, _PACKED, _DATA, _DATA_V2, _VALUES = 2, 3, 5, 8, 1


def page_sizes(file: IO[bytes]) -> Iterator[int]:
    """For each row group, the bytes of its columns' largest pages together, once unpacked."""
    try:
        file.seek(-8, os.SEEK_END)
        file.seek(-8 - int.from_bytes(file.read(4), "little"), os.SEEK_END)
        for group in _struct(file)[_ROW_GROUPS]:
            yield sum(_largest_page(file, column[_ABOUT_COLUMN]) for column in group[_COLUMNS])
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        raise OSError("a page's header is damaged") from None


def _largest_page(file: IO[bytes], column: dict[int, Any]) -> int:
    position = column.get(_DICTIONARY) or column[_FIRST_DATA]
    end, largest = position + column[_LENGTH], 0
    while position < end:
        file.seek(position)
        header = _struct(file)
        data = header.get(_DATA) or header.get(_DATA_V2) or {_VALUES: 0}
        largest = max(largest, header[_UNPACKED], 8 * data[_VALUES])  # a run packs into nothing
        position = file.tell() + header[_PACKED]
    return largest


def _struct(file: IO[bytes]) -> dict[int, Any]:
    """In Thrift's compact protocol."""
    fields, number = {}, 0
    while byte := file.read(1)[0]:
        step, kind = divmod(byte, 16)
        number = number + step if step else _varint(file) // 2
        fields[number] = None if kind in _BOOLEANS else _value(file, kind)
    return fields


def _value(file: IO[bytes], kind: int) -> Any:
    if kind in _INTEGERS:
        return _varint(file) // 2  # none that we need is negative
    if kind == _STRUCT:
        return _struct(file)
    if kind == _LIST:
        count, kind = divmod(file.read(1)[0], 16)
        return [_value(file, kind) for _ in range(_varint(file) if count == 15 else count)]
    file.seek((_varint(file) if kind == _BINARY else _WIDTHS[kind]) - 1, os.SEEK_CUR)
    return file.read(1)[0]  # skipped, but its last byte must be there


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value
