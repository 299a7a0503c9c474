"""Ways to run one CPU kernel by itself."""

import itertools

import torch

from engine.modeling import ops
from engine.modeling.backends.cpu.formats import roundings
from engine.modeling.backends.cpu.kv_cache import CpuKVCache
from engine.modeling.backends.cpu.matrix import Packer
from engine.modeling.backends.cpu.program import Program
from engine.modeling.backends.reference import Interpreter
from engine.modeling.cache_spec import (
    CacheSize,
    KVShape,
)
from engine.modeling.forward_batch import ForwardBatch, SequenceChunk, blocks_for
from engine.modeling.graph import Graph
from engine.modeling.kv_cache import TorchKVCache
from engine.modeling.weights.weight import Weight
from engine.system.pages import Arena
from tests import tiny

CPU = torch.device("cpu")


def compiled(op, tensors, inputs=(), dtype=None, backend="cpu"):
    """A function of the inputs. `tensors` are the weights, in the order that `op` names them."""
    graph = Graph([op], list(inputs))
    weights = dict(
        zip(
            graph.weights,
            (x if isinstance(x, Weight) else Weight.of(x) for x in tensors),
            strict=True,
        )
    )
    if backend == "reference":
        program = Interpreter(graph, weights, torch.float32, CPU)
    else:
        quantization = {torch.int8: "int8", "int4": "int4"}.get(dtype)
        program = Program(graph, Packer(weights, roundings(weights, quantization), Arena()))
    return lambda *x, batch=None: program.run(batch, None, *x)[0]


def linear(weights, dtype, biases=None, activation=None, backend="cpu"):
    x = ops.Input(weights.shape[1])
    op = ops.Linear(x, {"a": weights.shape[0]}, biases is not None, activation)
    return compiled(op, [weights] if biases is None else [weights, biases], [x], dtype, backend)


def norm(width, gains, shifts, epsilon, backend="cpu"):
    x = ops.Input(width)
    op = ops.Norm(x, "gains", len(gains), epsilon, None if shifts is None else "shifts")
    return compiled(op, [gains] if shifts is None else [gains, shifts], [x], backend=backend)


def rotary(width, frequencies, scale, backend="cpu"):
    x = ops.Input(width)
    op = ops.Rotary(
        ops.Linear(x, {"copy": width}),
        ops.Angles(frequencies.tolist(), scale),
        2 * len(frequencies),
    )
    return compiled(op, [torch.eye(width)], [x], backend=backend)


def batch_of(*chunks):
    return ForwardBatch.of(chunks, 1000, CPU)


class Texts:
    """Queries, keys and values of a few sequences, whose blocks lie scattered."""

    def __init__(self, lengths, shape, group, window=None):
        order = iter(torch.randperm(sum(map(blocks_for, lengths))).tolist())
        self.tables = [list(itertools.islice(order, blocks_for(length))) for length in lengths]
        self.size = CacheSize(sum(map(len, self.tables)))
        self.spec = tiny.cache_spec(KVShape(1, 3, 5), shape, window=window)
        heads, key_size, value_size = shape
        sizes = (heads * group, key_size), (heads, key_size), (heads, value_size)
        self.numbers = [[torch.randn(length, *size) for size in sizes] for length in lengths]

    def native(self, dtype=torch.float32):
        cache = CpuKVCache(self.spec, self.size, dtype)
        for blocks in (cache.memory.blocks, cache.memory.window_blocks):
            blocks.fill_(torch.nan)  # as a failed request might leave them
        return cache

    def reference(self, dtype=torch.float32):
        return TorchKVCache(self.spec, self.size, dtype, CPU, torch.float32)

    def attend(self, cache, params, chunk):
        """Feeds `chunk` tokens of every sequence at a time, and returns all results in order."""
        results = [[] for _ in self.numbers]
        for start in range(0, max(len(query) for query, _, _ in self.numbers), chunk):
            parts = {
                number: [x[start : start + chunk] for x in numbers]
                for number, numbers in enumerate(self.numbers)
                if start < len(numbers[0])
            }
            chunks = [
                SequenceChunk([0] * len(part[0]), start, self.tables[n])
                for n, part in parts.items()
            ]
            joined = map(torch.cat, zip(*parts.values(), strict=True))
            mixed = cache.attend(1, batch_of(*chunks), [*joined], params)
            for n, rows in zip(parts, mixed.split([len(f.token_ids) for f in chunks]), strict=True):
                results[n].append(rows)
        return torch.cat([rows for result in results for rows in result])
