"""Merges a LoRA adapter into a Transformers model."""

import torch
from transformers.pytorch_utils import Conv1D

from engine.modeling.backends.transformers.forward import Module
from engine.modeling.weights.loader import no_such_weight
from engine.modeling.weights.lora import Adapter
from engine.modeling.weights.names import usual_name
from engine.modeling.weights.weight import Weight


@torch.no_grad()
def merge_into(model: Module, adapter: Adapter, vocab_size: int, stored: torch.dtype) -> None:
    shapes = {name: each.shape for name, each in model.named_parameters(remove_duplicate=False)}
    if adapter.vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    named = dict(model.named_parameters(remove_duplicate=False))
    own_names, head = {usual_name(name): name for name in named}, model.get_output_embeddings()
    base = {
        name: Weight(named[own].shape, stored, named[own].__getitem__)
        for name, own in own_names.items()
    }
    conv1d = {usual_name(f"{n}.weight") for n, m in model.named_modules() if type(m) is Conv1D}
    tied = tuple(name for name, own in own_names.items() if named[own] is head.weight)
    changed = adapter.merge(base, conv1d, tied)
    for name, own in own_names.items():
        if named[own].shape != shapes[own] and name not in changed:  # its new rows are random
            raise no_such_weight(name)
    for name, weight in changed.items():
        if weight.shape != base[name].shape:
            raise no_such_weight(name)
        module, _, kind = own_names[name].rpartition(".")
        old = named.pop(own_names[name])
        merged = torch.nn.Parameter(weight.read().to(old.dtype, copy=True), requires_grad=False)
        setattr(model.get_submodule(module), kind, merged)
