"""A model cut down to its distinct layers, which launch every kernel that the whole one does."""

import dataclasses
import itertools
from typing import Any

from engine.modeling import graph as g
from engine.modeling.kv_cache import AttentionLayer


def distinct_layers(graph: g.Graph) -> tuple[g.Graph, list[Any]]:
    """Without each residual branch that repeats an earlier one's shapes; and those shapes."""
    copies, shapes, layers = dict[g.Op, g.Op](), dict[Any, None](), itertools.count()
    for op in graph.ops:
        shape = _shape(op)
        if isinstance(op, g.Linear) and op.residual and shape in shapes:
            copies[op] = copies[op.residual]
            continue
        shapes[shape] = None
        changes = {name: copies[x] for name, x in vars(op).items() if isinstance(x, g.Op)}
        copies[op] = dataclasses.replace(op, **changes)  # type: ignore[type-var]
    cut = g.Graph([copies[op] for op in graph.outputs])
    for op in cut.ops:
        if isinstance(op, g.Attention):
            op.layer, op.params = next(layers), with_plain_scale(op.as_layer).params
    return g.Graph(cut.outputs, tied=graph.tied), list(shapes)


def with_plain_scale(layer: AttentionLayer) -> AttentionLayer:
    """The scale compiles into nothing, and this one suits random weights."""
    return layer._replace(params=layer.params._replace(scale=layer.shape.key_size**-0.5))


def _shape(op: g.Op) -> tuple[Any, ...]:
    """All that its kernels depend on, back to the residual stream."""
    own = {name: x for name, x in vars(op).items() if name not in ("name", "layer", "frequencies")}
    for name, value in own.items():
        if isinstance(value, g.Op):
            is_stream = isinstance(value, g.Embedding) or getattr(value, "residual", None)
            own[name] = "stream" if is_stream else _shape(value)
    if isinstance(op, g.Linear):
        own["projections"] = tuple(op.projections.values())
    if isinstance(op, g.Attention):
        own["params"] = with_plain_scale(op.as_layer).params
    return type(op).__name__, *own.items()
