"""Each kernel against torch in float32 or SciPy, at sizes that fill no tile."""

import math

import pytest
import scipy
import torch

from engine.modeling import ops
from engine.modeling.backends.cuda.check import random_weights
from engine.modeling.backends.cuda.kv_cache import TritonKVCache
from engine.modeling.backends.cuda.logprobs import logprob_table
from engine.modeling.backends.cuda.program import Program
from engine.modeling.backends.reference import Interpreter
from engine.modeling.cache_spec import (
    AttentionParams,
    CacheSize,
    KVShape,
)
from engine.modeling.forward_batch import ForwardBatch, SequenceChunk
from engine.modeling.graph import Graph
from engine.modeling.kv_cache import TorchKVCache
from tests.fake_gpu.tensors import GPU
from tests.modeling import op_cases

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}
CHUNKS = [SequenceChunk(range(3, 21), 0, [2, 0], 2, range(4, 7)), SequenceChunk([9], 0, [1], 1)]


def gpt2_like():
    x = ops.Embedding("places", 30, 75, by_position=True, residual=ops.Embedding("words", 21, 75))
    normed = ops.Norm(x, "gains", 75, 1e-5, "shifts")
    wide = ops.Linear(normed, {"wide": 130}, has_bias=True, activation="gelu_tanh")
    return ops.Linear(wide, {"narrow": 75}, has_bias=True, residual=x)


def llama_like():
    x, angles = ops.Embedding("words", 21, 70), ops.Angles([1, 0.3, 0.1, 1e-2, 1e-3], 1.2)
    query, key, value = ops.split(ops.Linear(x, {"q": 60, "k": 20, "v": 20}), 60, 20, 20)
    query, key = (
        ops.Rotary(ops.Norm(query, "q_norm", 10, 1e-6), angles, 10),
        ops.Rotary(key, angles, 10),
    )
    mixed = ops.Attention(query, key, value, 0, KVShape(2, 10, 10), AttentionParams(0.3))
    return ops.Linear(mixed, {"gate": 67, "up": 67}, has_bias=True, activation="swiglu")


def olmo_like():
    """A product reads the residual stream itself, which is float32."""
    x = ops.Embedding("words", 21, 70)
    return ops.Norm(ops.Linear(x, {"branch": 70}), "gains", 70, 1e-6, residual=x)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("body", [gpt2_like, llama_like, olmo_like])
def test_every_operation_gives_the_references_result(gpu, body, dtype):
    graph = Graph([ops.Linear(ops.Select(body()), {"head": 37})])
    weights = random_weights(graph, dtype, CPU)
    plain = TorchKVCache(graph.cache_spec, CacheSize(3), torch.float32, CPU)
    reference = Interpreter(graph, weights, torch.float32, CPU)
    (expected,) = reference.run(ForwardBatch.of(CHUNKS, 21, CPU), plain)
    cache = TritonKVCache(graph.cache_spec, CacheSize(3), dtype, GPU)
    ours = Program(graph, weights, dtype, GPU, 64)(ForwardBatch.of(CHUNKS, 21, GPU), cache).cpu()
    assert ours.shape == (6, 37)
    assert (ours - expected).norm() < TOLERANCES[dtype] * expected.norm()


def on_gpu(graph, weights, passes):
    program = Program(graph, weights, torch.float32, GPU, 64)
    cache = TritonKVCache(graph.cache_spec, op_cases.SIZE, torch.float32, GPU)
    return op_cases.fed(lambda batch: program(batch, cache).cpu(), passes, GPU)


@pytest.mark.parametrize("body", op_cases.BODIES)
def test_a_newer_operation_gives_the_references_result_in_any_passes(gpu, body):
    op_cases.check_against_reference(on_gpu, body)


@pytest.mark.parametrize("renormalizes", [True, False])
def test_ties_go_to_the_lower_expert_and_no_other_is_read(gpu, renormalizes):
    op_cases.check_routing(on_gpu, renormalizes)


def table_of(logits, rows, token_ids, count):
    there = (torch.tensor(each).to(GPU) for each in (logits, rows, token_ids))
    return logprob_table(*there, count).tolist()


@pytest.mark.parametrize(("size", "count"), [(9000, 12), (7, 7), (300, 0)])
def test_logprobs_are_scipys_and_ties_go_by_id(gpu, size, count):
    logits = torch.randint(-3, 3, (3, size), generator=torch.Generator().manual_seed(0)).float()
    logits[:, 2], logits[:, 5::4096] = -math.inf, 4  # the best share a lane
    rows, token_ids = [2, 0, 0], [size - 1, 2, 5]
    table = table_of(logits.tolist(), rows, token_ids, count)
    for row, token, line in zip(logits[rows].double(), token_ids, table, strict=True):
        order = sorted(range(size), key=(-row).tolist().__getitem__)
        assert [line[0], *line[1::2]] == [order.index(token) + 1, token, *order[:count]]
        expected = scipy.special.log_softmax(row.numpy())[[token, *order[:count]]]
        assert line[2::2] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_logit_or_id_gives_nan_or_the_nearest_id_and_reads_nothing_else(gpu, bad):
    spoiled, sound = table_of([[0, bad, 1], [0.0, 0, 0]], [0, 1], [-7, 2**40], 3)
    assert math.isnan(spoiled[2])
    assert sound[:3] == [3, 2, pytest.approx(-math.log(3))]
