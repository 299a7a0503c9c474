"""A model cut down to its distinct layers, which launch every kernel that the whole one does."""

import dataclasses
import itertools
from typing import Any

from engine.modeling import ops
from engine.modeling.cache_spec import AttentionLayer
from engine.modeling.graph import Graph, in_order
from engine.modeling.ops import Op

TABLE_ROWS = 1024  # of an embedding that is no head too; they compile into nothing
_NAMES = ("name", "gain", "shift", "sinks", "scales")


def distinct_layers(graph: Graph) -> tuple[Graph, list[Any]]:
    """Without each residual branch that repeats an earlier one's shapes; and those shapes."""
    copies, shapes, layers = dict[Op, Any](), dict[Any, None](), itertools.count()
    for op in graph.ops:
        shape = _shape(op)
        if (stream := _stream_before(op)) and shape in shapes:
            copies[op] = copies[stream]
            continue
        shapes[shape] = None
        changes = {name: copies[x] for name, x in vars(op).items() if isinstance(x, Op)}
        if isinstance(op, ops.Embedding) and not op.weights.keys() & {*(graph.tied or ())}:
            changes["rows"] = min(op.rows, TABLE_ROWS)
        copies[op] = dataclasses.replace(op, **changes)  # type: ignore[type-var]
    outputs = [copies[op] for op in graph.outputs]
    for op in in_order(outputs):
        if isinstance(op, ops.Attention):
            op.layer = op.shares.layer if op.shares else next(layers)
            op.params = with_plain_scale(op.as_layer).params
    return Graph(outputs, tied=graph.tied), list(shapes)


def standing_alone(head: Graph) -> Graph:
    """A draft head as a model, which makes up all that the target would give it."""
    copies, layers = dict[Op, Any](), itertools.count()
    for op in head.ops:
        changes = {name: copies[x] for name, x in vars(op).items() if isinstance(x, Op)}
        if isinstance(op, ops.Input):
            copies[op] = ops.Embedding("hidden", TABLE_ROWS, op.width)
            continue
        if isinstance(op, ops.Attention) and not op.key:
            layer, (heads, key_size, value_size) = next(layers), op.shape
            widths = op.query.width, heads * key_size, heads * value_size
            qkv = ops.split(ops.Embedding(f"qkv.{layer}", TABLE_ROWS, sum(widths)), *widths)
            changes["shares"] = ops.Attention(qkv[0], qkv[1], qkv[2], layer, op.shape, op.params)
        copies[op] = dataclasses.replace(op, **changes)  # type: ignore[type-var]
    return Graph([copies[op] for op in head.outputs], tied=head.tied)


def with_plain_scale(layer: AttentionLayer) -> AttentionLayer:
    """The scale compiles into nothing, and this one suits random weights."""
    return layer._replace(params=layer.params._replace(scale=layer.shape.key_size**-0.5))


def _stream_before(op: Op) -> Op | None:
    return op.x if isinstance(op, ops.Scale) else getattr(op, "residual", None)


def _shape(op: Op) -> tuple[Any, ...]:
    """All that its kernels depend on, back to the residual stream."""
    own = {name: x for name, x in vars(op).items() if name != "layer"}
    for name, value in own.items():
        if isinstance(value, Op):
            is_stream = isinstance(value, ops.Embedding) or _stream_before(value)
            own[name] = "stream" if is_stream else _shape(value)
        elif name in (*_NAMES, "frequencies"):
            own[name] = bool(value)
    if isinstance(op, ops.Columns):
        own["start"] %= 16  # its alignment
    if isinstance(op, ops.Linear):
        own["projections"] = tuple(op.projections.values())
    if isinstance(op, ops.Attention):
        own["params"] = with_plain_scale(op.as_layer).params
    return type(op).__name__, *own.items()
