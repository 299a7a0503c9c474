"""Finds each of a graph's weights among a GGUF file's tensors. The two must agree exactly."""

import re
from typing import NamedTuple

from engine.errors import InputError
from engine.modeling.gguf import rope
from engine.modeling.gguf.names import JOINED, stored_name
from engine.modeling.gguf.settings import Settings
from engine.modeling.gguf.tensor import StoredTensor
from engine.modeling.graph import Graph
from engine.modeling.weights.weight import FLOATS

Shape = tuple[int, ...]
_KEYS_AND_VALUES = re.compile(r"blk\.(\d+)\.attn_[kv](_norm)?\.(weight|bias)")


class _Rows(NamedTuple):
    """Where a weight's rows are in a tensor, or in each expert's share of one."""

    tensor: str
    first: int
    of: int


def find_tensors(file: Settings, graph: Graph) -> dict[str, StoredTensor]:
    """By the checkpoint's names. Each matrix has a row for each output, and a tied head is absent.

    A tensor that a whole model leaves over is refused, since the model may be another without it.
    """
    shapes = _shapes(graph)
    names = {name: stored_name(name, file.architecture, file.layers) for name in shapes}
    places = _places(file, {names[name][0]: shape[0] for name, shape in shapes.items()})
    found = {}
    for name, (stored, expert) in names.items():
        place, shape = places[stored], shapes[name]
        stack = () if expert is None else (file.experts,)
        tensor = _checked(file, place.tensor, (*stack, place.of, *shape[1:]))
        if tensor.type.name not in FLOATS and (len(shape), shape[-1]) != (2, tensor.shape[-1]):
            raise InputError(f"its tensor {place.tensor} is {tensor.type.name}, and not a matrix")
        found[name] = tensor.part((expert or 0) * place.of + place.first, shape)
    for name in sorted(file.tensors.keys() - {each.tensor for each in places.values()}):
        if not graph.inputs and not _is_unused(name, file, graph):
            raise InputError(f"it has the tensor {name}, for which its definition has no place")
    return found


def _shapes(graph: Graph) -> dict[str, Shape]:
    """Experts stand alone. Any other part is cut from its whole later, once that has an adapter."""
    shapes = {}
    for name, spec in graph.weights.items():
        if ".experts." not in name and (part := graph.parts.get(name)):
            shapes[part.whole] = part.stored_shape
        elif not (graph.tied and name == graph.tied[1]):
            shapes[name] = spec.shape
    return shapes


def _places(file: Settings, rows: dict[str, int]) -> dict[str, _Rows]:
    places = {name: _Rows(name, 0, count) for name, count in rows.items()}
    for name in file.tensors.keys() - rows.keys():
        stem, _, kind = name.rpartition(".")
        block, _, module = stem.rpartition(".")
        parts = [f"{block}.{each}.{kind}" for each in JOINED.get(module, ())]
        if all(each in rows and each not in file.tensors for each in parts):
            counts = [rows[each] for each in parts]
            places |= {x: _Rows(name, sum(counts[:n]), sum(counts)) for n, x in enumerate(parts)}
    return places


def _checked(file: Settings, name: str, shape: Shape) -> StoredTensor:
    """The converter drops some dimensions of size 1."""
    tensor = file.tensor(name)
    if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
        raise InputError(
            f"its tensor {name} has the shape {tensor.shape}, and its keys call for {shape}"
        )
    return tensor


def _is_unused(name: str, file: Settings, graph: Graph) -> bool:
    """Some files keep the keys and values of a layer that shares an earlier one's."""
    layer = _KEYS_AND_VALUES.fullmatch(name)
    is_shared = bool(layer and f"model.layers.{layer[1]}.self_attn.k_" in graph.unused)
    return is_shared or name in rope.TENSORS or name.startswith(file.unused)
