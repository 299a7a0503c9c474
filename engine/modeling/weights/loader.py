"""Finds the weights that a graph names."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from engine.errors import InputError
from engine.modeling.graph import Graph, Part
from engine.modeling.ops import WeightSpec
from engine.modeling.weights.lora import Adapter
from engine.modeling.weights.names import is_of_text_model, usual_name
from engine.modeling.weights.quantized import unpacked
from engine.modeling.weights.views import select_rows, transposed
from engine.modeling.weights.weight import Weight, stored_in


class Conflicts(NamedTuple):
    """Where a checkpoint's weights and its config disagree."""

    unread: list[str]
    is_untied: bool  # the config ties the head, and the weights do not


def open_weights(
    source: Sequence[Path] | Mapping[str, Weight],
    graph: Graph,
    dtype: torch.dtype,
    adapter: Adapter | None = None,
) -> tuple[dict[str, Weight], Conflicts]:
    """`source` is safetensors files, or weights by the names that those would give them.

    As in Transformers, a tied pair may be stored under either name, and a prefix left out.
    """
    if not isinstance(source, Mapping):
        source = stored_weights(source)
    wanted = {*graph.weights, *(part.whole for part in graph.parts.values())}
    stored, unread = {}, []
    for key, weight in source.items():
        name = usual_name(key)
        if (name := name if name in wanted else graph.prefix + name) in wanted:
            stored[name] = weight
        elif is_of_text_model(key) and not usual_name(key).startswith(graph.unused):
            unread.append(key)

    tied = graph.tied or ()
    pair = [stored[name] for name in tied if name in stored]
    is_untied = len(pair) == 2 and not pair[0].equals(pair[1])
    if pair and not is_untied:
        stored |= dict.fromkeys(tied, pair[0])
    if adapter:
        by_column = {name for name, spec in graph.weights.items() if spec.is_transposed}
        stored |= adapter.merge(stored, by_column, () if is_untied else tied, graph.unused)

    weights = find_weights(graph.weights, graph, stored, dtype)
    if tied and stored[tied[0]].equals(stored[tied[1]]):
        weights[tied[1]] = weights[tied[0]]
    return weights, Conflicts(unread, is_untied)


def stored_weights(paths: Sequence[Path]) -> dict[str, Weight]:
    return unpacked({key: x for path in paths for key, x in stored_in(path).items()})


def find_weights(
    names: Iterable[str], graph: Graph, stored: dict[str, Weight], dtype: torch.dtype
) -> dict[str, Weight]:
    return {x: _find(x, graph.weights[x], graph, stored).narrowed(dtype) for x in names}


def no_such_weight(name: str) -> InputError:
    return InputError(f"its weights have no {name} that fits its config.json")


def _find(name: str, spec: WeightSpec, graph: Graph, stored: dict[str, Weight]) -> Weight:
    if weight := stored.get(name):
        if weight.shape == (spec.shape[::-1] if spec.is_transposed else spec.shape):
            return transposed(weight) if spec.is_transposed else weight
    elif (part := graph.parts.get(name)) and (weight := stored.get(part.whole)):
        if weight.shape != part.stored_shape:
            raise no_such_weight(part.whole)
        has_whole_rows = weight.shape[1:] == spec.shape[1:] and not part.is_transposed
        if weight.quantized and has_whole_rows:
            rows = torch.arange(weight.shape[0]).view(*part.shape[:-1], 1)
            return select_rows(weight, rows[part.at].flatten())
        return Weight(
            spec.shape, weight.encoding, lambda rows: _cut(weight, part).reshape(spec.shape)[rows]
        )
    raise no_such_weight(name)


def _cut(whole: Weight, part: Part) -> Tensor:
    if isinstance(expert := part.at[0], int):  # the rest of its stack is not read
        own = whole.rows(slice(expert, expert + 1)).view(part.shape[1:])[part.at[1:]]
    else:
        own = whole.read().view(part.shape)[part.at]
    return own.T if part.is_transposed else own
