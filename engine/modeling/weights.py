"""A checkpoint's tensors by name, read from safetensors a few rows at a time."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import safe_open
from torch import Tensor

from engine.errors import InputError
from engine.modeling.graph import Angles, Graph, Op, WeightSpec

_ENCODINGS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_CHUNK_NUMBERS = 4 << 20


@dataclass(frozen=True, eq=False)
class Weight:
    """One tensor of a checkpoint. `rows` reads some of its rows, in `encoding`."""

    shape: tuple[int, ...]
    encoding: torch.dtype
    rows: Callable[[slice], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.__getitem__)

    def read(self) -> Tensor:
        return self.rows(slice(None))

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        count = max(1, _CHUNK_NUMBERS // self.shape[-1])
        for start in range(0, self.shape[0], count):
            yield slice(start, start + count), self.rows(slice(start, start + count))


class Conflicts(NamedTuple):
    """Where a checkpoint's weights and its config disagree."""

    unread: list[str]
    is_untied: bool  # the config ties the head, and the weights do not


def narrowed(stored: torch.dtype | None, dtype: torch.dtype) -> torch.dtype:
    """A weight stays as it is stored, unless that is wider than `dtype`."""
    if stored and stored in _ENCODINGS.values() and stored.itemsize <= dtype.itemsize:
        return stored
    return dtype


def open_weights(
    paths: Sequence[Path], graph: Graph, dtype: torch.dtype
) -> tuple[dict[str, Weight], Conflicts]:
    """All that the graph names. As in Transformers, a tied pair may be stored under either name."""
    stored = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118, it is not a dict
                header = file.get_slice(key)
                encoding = narrowed(_ENCODINGS.get(header.get_dtype()), dtype)
                shape = tuple(header.get_shape())
                stored[key.removeprefix(graph.prefix)] = _Stored(path, key, shape, encoding)

    weights = {
        name: found.as_weight(name, spec)
        for name, spec in graph.weights.items()
        if (found := stored.pop(name.removeprefix(graph.prefix), None))
    }
    pair = [weights[name] for name in graph.tied or () if name in weights]
    is_untied = len(pair) == 2 and not _are_equal(*pair)
    if pair and not is_untied:
        weights |= dict.fromkeys(graph.tied or (), pair[0])
    for name in graph.weights:
        if name not in weights:
            raise no_such_weight(name)
    return weights, Conflicts([each.key for each in stored.values()], is_untied)


def tensors_on(
    graph: Graph, weights: Mapping[str, Weight], dtype: torch.dtype, device: torch.device
) -> dict[Op, list[Any]]:
    """Each operation's weight and its bias, or None. Those of several projections are joined."""

    @functools.cache  # a tied weight is held once
    def joined(*parts: Weight) -> Tensor | None:
        if not parts:
            return None
        rows = [part.shape[0] for part in parts]
        whole = torch.empty(sum(rows), *parts[0].shape[1:], dtype=dtype, device=device)
        for own, part in zip(whole.split(rows), parts, strict=True):
            own.copy_(part.read())
        return whole

    tensors: dict[Op, list[Any]] = {}
    for op in graph.ops:
        kinds = [[x for x in op.weights if x.endswith(kind)] for kind in (".weight", ".bias")]
        tensors[op] = [joined(*(weights[name] for name in names)) for names in kinds]
        if isinstance(op, Angles):
            tensors[op][0] = torch.tensor(op.frequencies, dtype=torch.float32).to(device)
    return tensors


def no_such_weight(name: str) -> InputError:
    return InputError(f"its weights have no {name} that fits its config.json")


class _Stored(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]
    encoding: torch.dtype

    def as_weight(self, name: str, spec: WeightSpec) -> Weight:
        if self.shape != (spec.shape[::-1] if spec.is_transposed else spec.shape):
            raise no_such_weight(name)

        def rows(part: slice) -> Tensor:
            """A view of the file. The pages that are read stay resident until it is dropped."""
            with safe_open(self.path, "pt") as file:
                tensor: Tensor = file.get_tensor(self.key)
            return (tensor.T if spec.is_transposed else tensor)[part].to(self.encoding)

        return Weight(spec.shape, self.encoding, rows)


def _are_equal(first: Weight, second: Weight) -> bool:
    return all(torch.equal(rows, second.rows(part)) for part, rows in first.chunks())
