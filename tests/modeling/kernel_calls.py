"""Ways to run one CPU kernel by itself."""

import itertools

import torch

from engine.modeling.attention import KVShape, ReferenceAttention
from engine.modeling.backends.cpu.attention import NativeAttention
from engine.modeling.backends.cpu.matrix import Matrix
from engine.modeling.backends.cpu.program import Program
from engine.modeling.forward_batch import ForwardBatch, SequenceChunk
from engine.scheduling.block_manager import blocks_for
from engine.system.pages import Arena

CPU = torch.device("cpu")


def packed(weights, dtype, biases=None, is_gated=False):
    matrix = Matrix(len(weights) // (1 + is_gated), weights.shape[1], dtype, Arena(), is_gated)
    matrix.fill(0, weights, biases)
    return matrix


def linear(x, matrix, **how):
    do = Program()
    return do.finish(do.linear(do.given(x.shape[1]), matrix, **how)).run(x)


def batch_of(*chunks):
    return ForwardBatch.of(chunks, 1000, CPU)


class Texts:
    """Queries, keys and values of a few sequences, whose blocks lie scattered."""

    def __init__(self, lengths, shape, group):
        order = iter(torch.randperm(sum(map(blocks_for, lengths))).tolist())
        self.tables = [list(itertools.islice(order, blocks_for(length))) for length in lengths]
        self.blocks, self.shapes = sum(map(len, self.tables)), [KVShape(1, 3, 5), shape]
        heads, key_size, value_size = shape
        sizes = (heads * group, key_size), (heads, key_size), (heads, value_size)
        self.numbers = [[torch.randn(length, *size) for size in sizes] for length in lengths]

    def native(self):
        attention = NativeAttention(self.shapes, self.blocks)
        attention.cache.numbers.fill_(torch.nan)  # as a failed request might leave it
        return attention

    def reference(self):
        return ReferenceAttention(self.shapes, self.blocks, torch.float32, CPU)

    def attend(self, attention, scoring, chunk):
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
            mixed = attention(1, batch_of(*chunks), *joined, scoring)
            for n, rows in zip(parts, mixed.split([len(f.token_ids) for f in chunks]), strict=True):
                results[n].append(rows)
        return torch.cat([rows for result in results for rows in result])
