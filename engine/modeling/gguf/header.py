"""Parses a GGUF file's header. Each count and length is checked before anything is made of it."""

import os
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from engine.errors import InputError
from engine.modeling.gguf.tensor import TYPES, StoredTensor, type_name
from engine.modeling.hub import refuse_pointer

# A file of many gigabytes has room for any damaged count, so these bound the memory and the time.
# A vocabulary of 262,144 tokens, with its merges, takes a quarter of the first and third.
MOST_BYTES, MOST_ENTRIES, MOST_VALUES = 64 << 20, 1 << 16, 5 << 20

_VERSIONS = 2, 3
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(path: Path) -> Header:
    refuse_pointer(path)
    with path.open("rb") as file:
        return _Parser(path, file).header()


def read_split(paths: list[Path]) -> Header:
    """One model's files, in order. The first has its metadata."""
    whole = Header({}, {})
    for number, path in enumerate(paths):
        metadata, tensors = read_header(path)
        stated = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if stated != (number, len(paths)):
            raise InputError(
                f"{path.name} has split.no {stated[0]!r:.20} and split.count {stated[1]!r:.20}, "
                f"but its name makes it part {number + 1} of {len(paths)}; "
                "the parts' names must end as in -00001-of-00003.gguf"
            )
        if twice := tensors.keys() & whole.tensors.keys():
            raise InputError(f"{path.name} has the tensor {min(twice)}, as an earlier part does")
        whole = Header(whole.metadata or metadata, whole.tensors | tensors)
        if len(whole.tensors) > MOST_ENTRIES:
            raise InputError(f"its parts have more than {MOST_ENTRIES:,} tensors")
    count = len(whole.tensors)
    if (stated_count := whole.metadata.get("split.tensors.count", count)) != count:
        raise InputError(f"it claims {stated_count!r:.20} tensors, and its parts have {count}")
    return whole


class _Parser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._size = path, file, os.fstat(file.fileno()).st_size
        self._end = min(self._size, MOST_BYTES)
        self._values_left = MOST_VALUES
        self._reading = "its header"

    def header(self) -> Header:
        self._check_version()
        tensor_count, key_count = self._numbers("Q", 2)
        for count, what in ((tensor_count, "tensors"), (key_count, "keys")):
            if count > MOST_ENTRIES:
                raise self._damaged(f"its header claims {count:,} {what}")
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._name("key", metadata)
            metadata[key] = self._value()
        tensors: dict[str, StoredTensor] = {}
        for _ in range(tensor_count):
            name = self._name("tensor", tensors)
            tensors[name] = self._tensor()
        return Header(metadata, self._placed(tensors, metadata.get("general.alignment", 32)))

    def _check_version(self) -> None:
        name = self._path.name
        if (magic := self._file.read(4)) != b"GGUF":
            start = f"it starts with {magic!r}" if magic else "it is empty"
            raise InputError(f"{name} is not a GGUF file: {start}")
        version = self._read(4)
        if int.from_bytes(version, "big") in _VERSIONS:
            raise InputError(f"{name} is big-endian, and only little-endian GGUF files load")
        if (number := int.from_bytes(version, "little")) not in _VERSIONS:
            raise InputError(f"{name} has GGUF version {number}, and only 2 and 3 load")

    def _name(self, kind: str, earlier: dict[str, Any]) -> str:
        self._reading = f"the name of {kind} {len(earlier) + 1}"
        (name,) = self._strings(1)
        if not (0 < len(name) < 1024 and name.isprintable()) or "\ufffd" in name:
            raise self._damaged(f"{self._reading} is {name[:40]!r}")
        if name in earlier:
            raise self._damaged(f"it has the {kind} {name} twice")
        self._reading = f"its {kind} {name}"
        return name

    def _value(self) -> Any:
        (kind,) = self._numbers("I", 1)
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        (kind,), (count,) = self._numbers("I", 1), self._numbers("Q", 1)
        if kind == _ARRAY:
            raise self._damaged(f"{self._reading} is an array of arrays")
        return self._values(kind, count)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind != _STRING and kind not in _NUMBERS:
            raise self._damaged(f"{self._reading} has the unknown type {kind}")
        self._values_left -= count
        if self._values_left < 0:
            raise self._damaged(f"{self._reading} claims {count:,} values")
        return self._strings(count) if kind == _STRING else self._numbers(_NUMBERS[kind], count)

    def _tensor(self) -> StoredTensor:
        (rank,) = self._numbers("I", 1)
        if rank > 4:
            raise self._damaged(f"{self._reading} claims {rank:,} dimensions")
        shape = tuple(reversed(self._numbers("Q", rank))) or (1,)
        (number,), (offset,) = self._numbers("I", 1), self._numbers("Q", 1)
        if not (kind := TYPES.get(number)):
            problem = f"{self._reading} has the type {type_name(number)}, which does not load"
            raise InputError(f"in {self._path.name}, {problem}")
        if 0 in shape or shape[-1] % kind.block_size:
            raise self._damaged(f"{self._reading} cannot be {kind.name} of the shape {shape}")
        return StoredTensor(self._path, offset, kind, shape)

    def _placed(self, tensors: dict[str, StoredTensor], alignment: Any) -> dict[str, StoredTensor]:
        """Tensors follow each other with no gap but padding, so no byte can count twice."""
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"its general.alignment is {alignment!r:.20}")
        end = self._file.tell()
        start, placed = end + -end % alignment, {}
        for name, tensor in tensors.items():
            end += -end % alignment
            if start + tensor.offset != end:
                offsets = f"{tensor.offset:,}, where {end - start:,} is next"
                raise self._damaged(f"its tensor {name} has the offset {offsets}")
            placed[name] = tensor._replace(offset=end)
            end += tensor.bytes
        if end > self._size:
            raise self._truncated(f"its tensors end at byte {end:,}")
        return placed

    def _strings(self, count: int) -> list[str]:
        """Most of a header is its vocabulary, so this loop does not go through `_read`."""
        read, unpack, strings = self._file.read, _LENGTH.unpack, []
        at, end = self._file.tell(), self._end
        for _ in range(count):
            length = unpack(read(8))[0] if at + 8 <= end else 0
            if (at := at + 8 + length) > end:
                raise self._past_the_end(at)
            strings.append(read(length).decode(errors="replace"))
        return strings

    def _numbers(self, code: str, count: int) -> list[Any]:
        layout = f"<{count}{code}"
        return list(struct.unpack(layout, self._read(struct.calcsize(layout))))

    def _read(self, length: int) -> bytes:
        if (end := self._file.tell() + length) > self._end:
            raise self._past_the_end(end)
        return self._file.read(length)

    def _past_the_end(self, end: int) -> InputError:
        claim = f"{self._reading} ends at byte {end:,}"
        if end > self._size:
            return self._truncated(claim)
        return self._damaged(f"{claim}, and a header may take {MOST_BYTES >> 20} MiB")

    def _truncated(self, claim: str) -> InputError:
        sizes = f"{claim}, and the file has {self._size:,}"
        return InputError(f"{self._path.name} is truncated or damaged: {sizes}")

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"{self._path.name} is damaged: {cause}")
