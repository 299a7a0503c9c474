"""Puts the CPU kernels in the place of a Transformers model's linear layers."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from engine.errors import InputError
from engine.modeling import ops
from engine.modeling.backends.cpu.formats import roundings
from engine.modeling.backends.cpu.matrix import Packer
from engine.modeling.backends.cpu.program import Program
from engine.modeling.backends.transformers.forward import Module
from engine.modeling.graph import Graph
from engine.modeling.weights.weight import Weight
from engine.system.pages import Arena, return_freed_pages


class PackedLinear(torch.nn.Module):
    def __init__(
        self, name: str, original: Module, rounded: Mapping[str, str], arena: Arena
    ) -> None:
        super().__init__()
        weight = original.weight.T if isinstance(original, Conv1D) else original.weight
        weights = {f"{name}.weight": Weight(weight.shape, narrowest(weight), weight.__getitem__)}
        if original.bias is not None:
            weights[f"{name}.bias"] = Weight.of(original.bias)
        x = ops.Input(weight.shape[1])
        graph = Graph([ops.Linear(x, {name: len(weight)}, original.bias is not None)], [x])
        self._program = Program(graph, Packer(weights, rounded, arena))
        # Models ask a weight for its type or its device. One that reads it gets NaN, and is caught.
        self.weight = weight.new_tensor(torch.nan).expand_as(original.weight)
        self.bias = original.bias

    def forward(self, x: Tensor) -> Tensor:
        (result,) = self._program.run(None, None, x.reshape(-1, x.shape[-1]))
        return result.view(*x.shape[:-1], result.shape[1])


@torch.no_grad()
def pack_linear_layers(model: Module, quantization: str | None, run: Callable[[], Tensor]) -> int:
    """Replaces the layers that `run` calls, and returns the bytes that they now take."""
    names = {m: name for name, m in model.named_modules() if type(m) in (torch.nn.Linear, Conv1D)}
    called: set[str] = set()
    hooks = [m.register_forward_pre_hook(lambda m, _: called.add(names[m])) for m in names]
    before = run()
    for hook in hooks:
        hook.remove()
    names.clear()  # so that each original is freed in turn

    arena, rounded = Arena(), roundings([f"{name}.weight" for name in called], quantization)
    for name in sorted(called):
        model.set_submodule(name, PackedLinear(name, model.get_submodule(name), rounded, arena))
        return_freed_pages()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()  # one view of the file would keep all of it resident
    if (before.isfinite() & run().isnan()).any():
        raise InputError("it both calls a linear layer and reads its weights")
    return arena.used


def narrowest(weight: Tensor) -> torch.dtype:
    """Transformers has widened the weights. The kernels widen as they go, and so read less."""
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(rows.to(dtype).float(), rows) for rows in weight.split(256)):
            return dtype
    return torch.float32
