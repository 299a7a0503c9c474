"""Undoes what llama.cpp's converter does to weights, so that they are as a checkpoint has them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine.modeling import ops
from engine.modeling.gguf.names import WITH_INTERLEAVED_ROPE
from engine.modeling.graph import Graph
from engine.modeling.weights.views import select_columns, select_rows, transposed
from engine.modeling.weights.weight import Weight


def restore(weights: dict[str, Weight], graph: Graph, config: Any, architecture: str) -> None:
    for op in graph.ops:
        if isinstance(op, ops.Norm) and op.gain and op.offset:  # the file's gains have it added
            weights[op.gain] = _mapped(weights[op.gain], torch.sub, op.offset)
        elif isinstance(op, ops.DeltaRule):
            _restore_delta_net(weights, op.name, config)
    for name, weight in weights.items():
        if name in graph.weights and graph.weights[name].is_transposed:
            weights[name] = transposed(weight)
        elif architecture in WITH_INTERLEAVED_ROPE and (".q_proj." in name or ".k_proj." in name):
            # In the file, the two halves of a head alternate.
            order = _numbers(weight.shape[0]).view(-1, config.head_dim // 2, 2).mT
            weights[name] = select_rows(weight, order.flatten())


def _restore_delta_net(weights: dict[str, Weight], at: str, config: Any) -> None:
    """The file has the first value head of every key head, then the second, and so on."""
    weights[f"{at}.A_log"] = _mapped(weights[f"{at}.A_log"], lambda x: x.neg().log())
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    if key_heads in (1, heads):
        return

    def order(head_size: int) -> Tensor:
        return _numbers(heads * head_size).view(-1, key_heads, head_size).transpose(0, 1).flatten()

    values, keys = order(config.linear_value_head_dim), 2 * key_heads * config.linear_key_head_dim
    after_keys = torch.cat([_numbers(keys), keys + values])
    orders = {"in_proj_qkv.weight": after_keys, "conv1d.weight": after_keys}
    orders["in_proj_z.weight"] = values
    orders |= dict.fromkeys(("in_proj_b.weight", "in_proj_a.weight", "A_log", "dt_bias"), order(1))
    for name, rows in orders.items():
        weights[f"{at}.{name}"] = select_rows(weights[f"{at}.{name}"], rows)
    weights[f"{at}.out_proj.weight"] = select_columns(weights[f"{at}.out_proj.weight"], values)


def _mapped(weight: Weight, change: Callable[..., Tensor], *arguments: float) -> Weight:
    return Weight(
        weight.shape, torch.float32, lambda part: change(weight.rows(part).float(), *arguments)
    )


def _numbers(count: int) -> Tensor:
    return torch.arange(count, device="cpu")
