"""An operation's weights as tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engine.modeling import ops
from engine.modeling.graph import Graph
from engine.modeling.weights.weight import Weight

# The matrices on a device, so that one that is tied, or that two graphs share, is held once.
Held = dict[tuple[Weight, ...], Tensor]


def vectors_of(op: ops.Op, weights: Mapping[str, Weight]) -> tuple[Tensor | None, Tensor | None]:
    """The factors and the shifts that an operation takes in float32, on any backend."""

    def read(name: str | None) -> Any:
        return weights[name].read().float() if name else None

    match op:
        case ops.Norm():
            gains = read(op.gain) + op.offset if op.gain else torch.ones(op.size).float()
            return gains * op.scale, read(op.shift)
        case ops.Angles():
            return torch.tensor(op.frequencies, dtype=torch.float32), None
        case ops.Attention():
            return None, read(op.sinks)
        case ops.Experts():
            return read(op.scales), None
        case ops.Scale():
            return read(op.name), None
        case ops.Convolution():
            taps = read(f"{op.name}.weight")[:, 0].T  # [size, width], the oldest token's first
            return taps, read(f"{op.name}.bias") if op.has_bias else None
        case ops.DeltaRule():
            return -read(f"{op.name}.A_log").exp(), read(f"{op.name}.dt_bias")
    return None, None


def tensors_on(
    graph: Graph,
    weights: Mapping[str, Weight],
    dtype: torch.dtype,
    device: torch.device,
    held: Held | None = None,
) -> dict[ops.Op, list[Any]]:
    """Each operation's weight and bias, or else its vectors. Several projections' are joined.

    Experts have the weights and biases of their two layers, each stacked, and then their scales.
    """
    matrices = {} if held is None else held

    def joined(*parts: Weight) -> Tensor | None:
        if not parts or parts in matrices:
            return matrices.get(parts)
        rows = [part.shape[0] for part in parts]
        whole = torch.empty(sum(rows), *parts[0].shape[1:], dtype=dtype, device=device)
        for own, part in zip(whole.split(rows), parts, strict=True):
            for some, numbers in part.chunks():
                own[some].copy_(numbers)
        return matrices.setdefault(parts, whole)

    def weight_and_bias(*layers: ops.Op) -> list[Tensor | None]:
        names = [name for layer in layers for name in layer.weights]
        kinds = ([x for x in names if x.endswith(kind)] for kind in (".weight", ".bias"))
        return [joined(*(weights[name] for name in kind)) for kind in kinds]

    tensors: dict[ops.Op, list[Any]] = {}
    for op in graph.ops:
        vectors = [
            x if x is None else x.contiguous().to(device, copy=True)
            for x in vectors_of(op, weights)
        ]
        if isinstance(op, ops.Experts):
            layers = zip(*map(op.expert, range(op.count)), strict=True)
            stacks = (each for layer in layers for each in weight_and_bias(*layer))
            tensors[op] = [x if x is None else x.unflatten(0, (op.count, -1)) for x in stacks]
            tensors[op].append(vectors[0])
        else:
            is_matrix = isinstance(op, ops.Linear | ops.Embedding)
            tensors[op] = weight_and_bias(op) if is_matrix else vectors
    return tensors
