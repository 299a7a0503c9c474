"""The first-use check, on random weights in a model's own shapes. first_use.py runs it.

The kernels must come close to torch in float32, and give each token the same bits in every batch.
"""

import os
import pickle
import random
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from engine.errors import one_line
from engine.modeling import logprobs
from engine.modeling.backends.cuda.graphs import GraphRunner, buckets
from engine.modeling.backends.cuda.kv_cache import SPLIT_TOKENS, TritonKVCache
from engine.modeling.backends.cuda.logprobs import logprob_table
from engine.modeling.backends.cuda.program import Program
from engine.modeling.backends.reference import Interpreter
from engine.modeling.forward_batch import ForwardBatch, SequenceChunk, StepSize, blocks_for
from engine.modeling.graph import Graph
from engine.modeling.kv_cache import AttentionLayer, TorchKVCache
from engine.modeling.weights import Weight

# Of a row's error as a share of its length: on average, and for the worst row five times that.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 0.008, torch.bfloat16: 0.06}
GAIN = 1.5  # of a matrix, so that attention is far from uniform


def verdict(job: bytes) -> str:
    """Empty if all is well. An error that is not the kernels' own is raised."""
    device, kind, *arguments = pickle.loads(job)
    torch.manual_seed(0)
    try:
        with torch.inference_mode(), torch.cuda.device(device):
            faults = (model_faults if kind == "model" else attention_faults)(device, *arguments)
            return next(faults, "")
    except RuntimeError as error:
        if not any(word in str(error) for word in ("illegal", "misaligned")):
            raise
        return one_line(error)


def model_faults(
    device: torch.device, graph: Graph, dtype: torch.dtype, size: StepSize, length: int
) -> Iterator[str]:
    weights, rng = random_weights(graph, dtype, device), random.Random(0)
    vocab_size, blocks = graph.outputs[0].width, _shuffled_blocks(length)
    ids = rng.choices(range(vocab_size), k=length)

    def batch_of(spans: Sequence[range]) -> ForwardBatch:
        chunks = [SequenceChunk(ids[x.start : x.stop], x.start, blocks, len(x)) for x in spans]
        return ForwardBatch.of(chunks, vocab_size, device)

    whole = batch_of([range(length)])
    plain = TorchKVCache(graph.kv_shapes, len(blocks), torch.float32, device)
    expected = Interpreter(graph, weights, torch.float32, device).run(whole, plain)[0]
    cache = _poisoned(TritonKVCache(graph.kv_shapes, len(blocks), dtype, device))
    program = Program(graph, weights, dtype, device, buckets(size)[-1])
    eager = program(whole, cache)
    yield from _far(eager, expected, dtype, "the logits")

    runner = GraphRunner(program, cache, size, length)
    for bucket in buckets(size):
        spans = _spans(rng, bucket - bucket // 4, size.sequences, length)
        rows = [at for span in spans for at in span]
        batch = batch_of(spans)
        if not runner(batch, _poisoned(cache, batch.slot_mapping)).equal(eager[rows]):
            yield f"a replay of {len(rows)} tokens differs from one pass over their text"

    call = eager, whole.positions[:4], whole.token_ids[:4], min(5, vocab_size)
    if not logprob_table(*call).allclose(logprobs.logprob_table(*call), rtol=0, atol=1e-3):
        yield "the logprobs differ from torch's"


def attention_faults(
    device: torch.device, layers: list[AttentionLayer], dtype: torch.dtype, length: int
) -> Iterator[str]:
    blocks = _shuffled_blocks(length)
    for shape, group, params in layers:
        heads, key_size, value_size = shape
        sizes = (heads * group, key_size), (heads, key_size), (heads, value_size)
        qkv = [(GAIN * torch.randn(length, *size, device=device)).to(dtype) for size in sizes]
        plain = TorchKVCache([shape], len(blocks), torch.float32, device)
        cache = _poisoned(TritonKVCache([shape], len(blocks), dtype, device))
        for start in (0, max(0, length - SPLIT_TOKENS)):
            batch = ForwardBatch.of(
                [SequenceChunk([0] * (length - start), start, blocks)], 1, device
            )
            rest = [each[start:] for each in qkv]
            ours, expected = (x.attend(0, batch, rest, params).flatten(1) for x in (cache, plain))
            yield from _far(ours, expected, dtype, "attention's results")


def random_weights(graph: Graph, dtype: torch.dtype, device: torch.device) -> dict[str, Weight]:
    """Each is drawn again whenever it is read, so that a small GPU holds it only once."""

    def weight(seed: int, name: str, shape: tuple[int, ...]) -> Weight:
        def rows(part: slice) -> Tensor:
            torch.manual_seed(seed)
            numbers = torch.randn(shape, dtype=dtype, device=device)[part]
            numbers *= GAIN * shape[1] ** -0.5 if len(shape) == 2 else 0.2
            is_gain = len(shape) == 1 and name.endswith(".weight")
            return numbers + 1 if is_gain else numbers

        return Weight(shape, dtype, rows)

    specs = enumerate(graph.weights.items())
    weights = {name: weight(seed, name, spec.shape) for seed, (name, spec) in specs}
    return weights | dict.fromkeys(graph.tied, weights[graph.tied[0]]) if graph.tied else weights


def _shuffled_blocks(length: int) -> list[int]:
    return random.Random(0).sample(range(count := blocks_for(length)), count)


def _poisoned(cache: TritonKVCache, slots: Tensor | None = None) -> TritonKVCache:
    """So that a pass is right only if it stores its own keys and values."""
    for tensor in (*cache.keys, *cache.values):
        tensor[slice(None) if slots is None else slots] = torch.nan
    return cache


def _spans(rng: random.Random, tokens: int, most: int, length: int) -> list[range]:
    """Stretches of the text, mostly as short as decoding and drafts make them."""
    spans = list[range]()
    while tokens and len(spans) < most:
        least = -(-tokens // (most - len(spans)))
        count = min(tokens, length, max(least, rng.choice([1, 1, 1, 2, 5, 21])))
        start = rng.randint(0, length - count)
        spans.append(range(start, start + count))
        tokens -= count
    return spans


def _far(ours: Tensor, expected: Tensor, dtype: torch.dtype, name: str) -> Iterator[str]:
    errors = (ours - expected).norm(dim=1) / expected.norm(dim=1)
    if not (errors.mean() <= TOLERANCES[dtype] and errors.max() <= 5 * TOLERANCES[dtype]):
        yield f"{name} in {dtype} are off by up to {float(errors.max()):.2%}"


if __name__ == "__main__":
    print("\n" + verdict(sys.stdin.buffer.read()), flush=True)
    os._exit(0)  # after an illegal address, CUDA may crash as it shuts down
