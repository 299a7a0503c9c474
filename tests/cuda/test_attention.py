"""The Triton attention, and the reference beside it."""

import pytest
import torch

from engine.modeling.backends.cuda.kv_cache import TritonKVCache
from engine.modeling.cache_spec import AttentionParams, CacheSize, KVShape
from engine.modeling.forward_batch import ForwardBatch, SequenceChunk
from engine.modeling.kv_cache import TorchKVCache
from tests import tiny

TABLES = [[7, 2, 9, 0, 11, 5], [3, 10], [6]]
STEPS = [(70, 17, 1), (71, 21, 2), (90, 22, 3)]  # each sequence's length after each pass
TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def dense(query, key, value, params):
    """One whole sequence in float64, a query at a time over exactly its own keys."""
    group = query.shape[1] // key.shape[1]
    key, value = (each.double().repeat_interleave(group, 1) for each in (key, value))
    results = []
    for at, own in enumerate(query.double()):
        seen = slice(max(0, at + 1 - (params.window or at + 1)), at + 1)
        scores = (key[seen] * own).sum(2) * params.scale
        if params.softcap:
            scores = params.softcap * (scores / params.softcap).tanh()
        results.append((scores.softmax(0)[..., None] * value[seen]).sum(0))
    return torch.stack(results)


def sequences(shape, group, dtype):
    generator = torch.Generator().manual_seed(0)
    heads, key_size, value_size = shape
    sizes = (heads * group, key_size), (heads, key_size), (heads, value_size)
    return [
        [torch.randn(length, *size, generator=generator).to(dtype) for size in sizes]
        for length in STEPS[-1]
    ]


def paged(kind, inputs, shape, params):
    """Each sequence's results, fed in STEPS over a cache that starts as NaN."""
    device = "cuda" if kind is TritonKVCache else "cpu"
    attention = kind(
        tiny.cache_spec(shape), CacheSize(12), inputs[0][0].dtype, torch.device(device)
    )
    attention.keys[0].fill_(torch.nan), attention.values[0].fill_(torch.nan)
    passes = []
    for starts, ends in zip([(0, 0, 0), *STEPS], STEPS, strict=False):
        spans = list(zip(starts, ends, strict=True))
        chunks = [
            SequenceChunk([0] * (b - a), a, t) for (a, b), t in zip(spans, TABLES, strict=True)
        ]
        flat = [
            torch.cat([own[i][a:b] for own, (a, b) in zip(inputs, spans, strict=True)]).to(device)
            for i in range(3)
        ]
        result = attention.attend(0, ForwardBatch.of(chunks, 1, torch.device(device)), flat, params)
        passes.append(result.cpu().split([b - a for a, b in spans]))
    return [torch.cat(parts) for parts in zip(*passes, strict=True)]


@pytest.mark.parametrize("kind", [TritonKVCache, TorchKVCache])
@pytest.mark.parametrize(
    ("shape", "group", "params", "dtype"),
    [
        (KVShape(2, 64, 64), 3, AttentionParams(0.125), torch.float32),
        (KVShape(1, 24, 10), 1, AttentionParams(0.3, window=8), torch.float32),
        (KVShape(1, 256, 256), 2, AttentionParams(0.2, window=33, softcap=2.0), torch.float32),
        (KVShape(1, 80, 80), 7, AttentionParams(0.1), torch.float16),
        (KVShape(2, 128, 128), 4, AttentionParams(0.1), torch.bfloat16),
        (KVShape(1, 256, 256), 2, AttentionParams(0.1, window=70), torch.bfloat16),
    ],
)
def test_chunks_of_a_batch_attend_as_whole_sequences_do(gpu, kind, shape, group, params, dtype):
    inputs = sequences(shape, group, dtype)
    for ours, own in zip(paged(kind, inputs, shape, params), inputs, strict=True):
        assert (ours.double() - dense(*own, params)).abs().max() < TOLERANCES[dtype]


@pytest.mark.parametrize("kind", [TritonKVCache, TorchKVCache])
@pytest.mark.parametrize(("part", "bad"), [(1, torch.nan), (2, torch.nan), (2, torch.inf)])
def test_a_bad_key_or_value_spoils_only_the_queries_that_see_it(gpu, kind, part, bad):
    shape, params = KVShape(1, 24, 10), AttentionParams(0.3, window=8)
    inputs = sequences(shape, 1, torch.float32)
    inputs[0][part][40, 0, 3] = bad
    results = paged(kind, inputs, shape, params)
    spoiled = [each.isnan().flatten(1).any(1).nonzero().flatten().tolist() for each in results]
    assert spoiled == [list(range(40, 48)), [], []]


@pytest.mark.parametrize("window", [None, 1500])
def test_a_long_context_has_the_same_bits_in_one_program_and_in_one_a_split(gpu, window):
    length, shape, params = 70 if gpu else 9000, KVShape(1, 64, 64), AttentionParams(0.125, window)
    qkv = (
        torch.randn(3, length, 1, 64, generator=torch.Generator().manual_seed(0)).bfloat16().cuda()
    )
    cache = TritonKVCache(tiny.cache_spec(shape), CacheSize(600), qkv.dtype, qkv.device)

    def attend(start, end):
        batch = ForwardBatch.of(
            [SequenceChunk([0] * (end - start), start, range(600))], 1, qkv.device
        )
        return cache.attend(0, batch, qkv[:, start:end], params).cpu()

    whole = attend(0, length)
    for start in range(0, length - 3, length // 11):
        assert attend(start, start + 3).equal(whole[start : start + 3])
    query, key, value = qkv[:, -(window or length) :, 0].cpu().double()
    assert (whole[-1, 0] - (key @ query[-1] / 8).softmax(0) @ value).abs().max() < 0.01
