"""Small graphs of experts, recurrences and their like, which every backend must compute alike."""

import math

import torch

from engine.modeling import ops
from engine.modeling.backends.cpu.kv_cache import CpuKVCache
from engine.modeling.backends.cpu.matrix import Packer
from engine.modeling.backends.cpu.program import Program
from engine.modeling.backends.cuda.check import random_weights
from engine.modeling.backends.reference import Interpreter
from engine.modeling.cache_spec import AttentionParams, CacheSize, KVShape
from engine.modeling.forward_batch import ForwardBatch, SequenceChunk, StateSpan
from engine.modeling.graph import Graph
from engine.modeling.kv_cache import TorchKVCache
from engine.modeling.weights.weight import Weight
from engine.system.pages import Arena
from tests.exact import bits
from tests.modeling.kernel_calls import CPU

SIZE = CacheSize(3, 3, state_slots=2, lookahead=3)
TEXT, OTHER, WORDS = [*range(19)], 20, 21
# Each pass's tokens of the text, the wrong ones drafted after them, and its state's span.
WHOLE = [(19, 0, 0, 19)]
CUT = [(1, 0, 0, 1), (9, 2, 1, 9), (1, 3, 9, 11), (4, 0, 11, 12), (4, 0, 12, 19)]
WAYS = WHOLE, CUT


def words(width=35):
    return ops.Embedding("words", WORDS, width, scale=1.5)


def mixture():
    x = words()
    y = ops.Experts(x, ops.Linear(x, {"a": 6}), "first", 21, 2, "geglu", scales="scales")
    return ops.Experts(
        y, ops.Linear(y, {"b": 5}, True), "second", 33, 3, "clamped_swiglu", True, False, residual=x
    )


def gates():
    x = words()
    y = ops.Multiply(ops.Linear(x, {"a": 35}), ops.Linear(x, {"b": 1}), "sigmoid")
    y = ops.Multiply(ops.Norm(y, None, 7, 1e-6, scale=0.5), ops.Linear(x, {"c": 35}), "silu")
    y = ops.Norm(ops.Scale(y, "scalar"), "gains", 35, 1e-6, offset=1, residual=x)
    return ops.Linear(y, {"capped": 37}, scale=3, softcap=2)


def attention():
    """With sinks, a window, a part of each head turned, and a layer that shares keys and values."""
    query, key, value = ops.split(ops.Linear(words(), {"q": 40, "k": 20, "v": 20}), 40, 20, 20)
    angles, shape = ops.Angles([1, 0.1, 1e-2], 1.1, growth=0.3, period=4), KVShape(2, 10, 10)
    query, key = (ops.Rotary(each, angles, 10) for each in (query, key))
    params = AttentionParams(0.3, window=5)
    first = ops.Attention(query, key, value, 0, shape, params, sinks="sinks")
    return ops.Attention(
        ops.Linear(first, {"again": 40}), None, None, 0, shape, params, None, first
    )


def recurrence(heads=2, group=2, key_size=6, value_size=37, taps=4):
    widths = *[heads * key_size] * 2, heads * group * value_size
    x = words()
    mixed = ops.Convolution(ops.Linear(x, {"qkv": sum(widths)}), "taps", taps, True, "silu")
    query, key, value = ops.split(mixed, *widths)
    key = ops.Norm(key, None, key_size, 1e-6, scale=key_size**-0.5)
    return ops.DeltaRule(
        query, key, value, ops.Linear(x, {"ba": 2 * heads * group}), "rule", key_size
    )


BODIES = [mixture, gates, attention, recurrence]


def fed(forward, passes, device=CPU):
    """The text's rows of the result. In all but one whole pass, another text goes before it."""
    rows, start = [], 0
    for number, (count, wrong, since, settled) in enumerate(passes):
        ids = TEXT[start : start + count] + [OTHER] * wrong
        chunks = [
            SequenceChunk([OTHER], number, [1], 1, state=StateSpan(0, number, number + 1)),
            SequenceChunk(ids, start, [2, 0], len(ids), state=StateSpan(1, since, settled)),
        ][passes is WHOLE :]
        for chunk in chunks:
            chunk.window_blocks = chunk.blocks
        rows.append(forward(ForwardBatch.of(chunks, WORDS, device))[-len(ids) :][:count])
        start += count
    return torch.cat(rows)


def on_reference(graph, weights, passes):
    program = Interpreter(graph, weights, torch.float32, CPU)
    cache = TorchKVCache(graph.cache_spec, SIZE, torch.float32, CPU)
    return fed(lambda batch: program.run(batch, cache)[0], passes)


def on_cpu(graph, weights, passes):
    program = Program(graph, Packer(weights, {}, Arena()))
    cache = CpuKVCache(graph.cache_spec, SIZE, torch.float32)
    return fed(lambda batch: program.run(batch, cache.memory)[0], passes)


def check_against_reference(run, body):
    graph = Graph([ops.Linear(ops.Select(body()), {"head": 37})])
    weights = random_weights(graph, torch.float32, CPU)
    whole, cut = (run(graph, weights, passes) for passes in WAYS)
    torch.testing.assert_close(whole, on_reference(graph, weights, WHOLE), rtol=2e-5, atol=2e-5)
    assert bits(cut) == bits(whole)


def check_routing(run, renormalizes):
    """A word is its own scores, and expert n gives unit vector n, so a result shows the shares."""
    x = ops.Embedding("words", WORDS, 5)
    scores = ops.Linear(x, {"copy": 5})
    mixed = ops.Experts(x, scores, "e", 3, 2, has_bias=True, renormalizes=renormalizes)
    graph = Graph([ops.Linear(ops.Select(mixed), {"head": 5})])
    tensors = {name: torch.zeros(spec.shape) for name, spec in graph.weights.items()}
    tensors |= {f"e.{n}.down_proj.bias": unit for n, unit in enumerate(torch.eye(5))}
    tensors |= {"copy.weight": torch.eye(5), "head.weight": torch.eye(5)}
    tensors["e.4.up_proj.weight"][:] = math.nan
    odds = [[1, 1, 1, 1, 1], [1, 2, 1, 6, 2], [3, 1, math.nan, 2, 1]]
    tensors["words.weight"][:3] = torch.tensor(odds).log()

    shares = run(graph, {name: Weight.of(each) for name, each in tensors.items()}, WHOLE)
    totals = torch.tensor([[2], [8]] if renormalizes else [[5], [12]])
    expected = torch.tensor([[1, 1, 0, 0, 0], [0, 2, 0, 6, 0]]) / totals
    torch.testing.assert_close(shares[:2], expected)
    assert shares.isnan().any(1).nonzero().tolist() == [[2]]
