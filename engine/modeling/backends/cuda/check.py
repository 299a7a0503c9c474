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
from engine.modeling import logprobs, ops
from engine.modeling.backends.cuda.graphs import GraphRunner, buckets
from engine.modeling.backends.cuda.kv_cache import SPLIT_TOKENS, TritonKVCache
from engine.modeling.backends.cuda.logprobs import logprob_table
from engine.modeling.backends.cuda.program import Program
from engine.modeling.backends.reference import Interpreter
from engine.modeling.cache_spec import AttentionLayer, CacheSize, CacheSpec
from engine.modeling.forward_batch import (
    ForwardBatch,
    SequenceChunk,
    StateSpan,
    StepSize,
    blocks_for,
)
from engine.modeling.graph import Graph
from engine.modeling.kv_cache import TorchKVCache
from engine.modeling.weights.weight import Weight

# Of a row's error as a share of its length: on average, and for the worst row five times that.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 0.008, torch.bfloat16: 0.06}
DRAFTED = 2  # tokens that recurrent state replays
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
    weights, rng, spec = random_weights(graph, dtype, device), random.Random(0), graph.cache_spec
    known = min(x.rows for x in graph.ops if isinstance(x, ops.Embedding) and not x.by_position)
    ids, blocks = rng.choices(range(known), k=length), _shuffled_blocks(length)
    windows = blocks[::-1] if spec.window else []
    room = CacheSize(len(blocks), len(windows), spec.has_state * (size.sequences + 1), DRAFTED)

    def batch_of(spans: Sequence[range], since: int = 0, drafted: int = 0) -> ForwardBatch:
        """With `since`, each span has a slot of its own, after the first."""
        chunks = [SequenceChunk(ids[x.start : x.stop], x.start, blocks, len(x)) for x in spans]
        for slot, chunk in enumerate(chunks, since > 0):
            chunk.window_blocks = windows
            chunk.state = StateSpan(slot, since, chunk.end - drafted) if spec.has_state else None
        return ForwardBatch.of(chunks, known, device)

    whole = batch_of([range(length)])
    plain = TorchKVCache(
        spec, room._replace(state_slots=int(spec.has_state)), torch.float32, device
    )
    expected = Interpreter(graph, weights, torch.float32, device).run(whole, plain)[0]
    cache = _poisoned(TritonKVCache(spec, room, dtype, device), spec)
    program = Program(graph, weights, dtype, device, buckets(size)[-1])
    eager = program(whole, cache)
    has_experts = any(isinstance(op, ops.Experts) for op in graph.ops)
    yield from _far(eager, expected, dtype, "the logits", has_experts)

    # Recurrent state is of one position, so there all spans start at that.
    start = length // 3 if spec.has_state else None
    since = max(1, start - DRAFTED) if start else 0
    if start:
        program(batch_of([range(start)], drafted=start - since), cache)
    runner = GraphRunner(program, cache, size, length)
    for bucket in buckets(size):
        spans = _spans(rng, bucket - bucket // 4, size.sequences, length, start)
        rows, batch = [at for span in spans for at in span], batch_of(spans, since)
        cache.state.slots[1:] = cache.state.slots[:1]
        if not runner(batch, _poisoned(cache, spec, batch)).equal(eager[rows]):
            yield f"a replay of {len(rows)} tokens differs from one pass over their text"

    call = eager, whole.positions[:4], whole.token_ids[:4], min(5, eager.shape[1])
    if not logprob_table(*call).allclose(logprobs.logprob_table(*call), rtol=0, atol=1e-3):
        yield "the logprobs differ from torch's"


def attention_faults(
    device: torch.device, layers: list[AttentionLayer], dtype: torch.dtype, length: int
) -> Iterator[str]:
    blocks = _shuffled_blocks(length)
    for layer in layers:
        (heads, key_size, value_size), group, params, has_sinks = layer
        spec, room = CacheSpec([layer]), CacheSize(len(blocks))
        sinks = torch.randn(heads * group, device=device) if has_sinks else None
        sizes = (heads * group, key_size), (heads, key_size), (heads, value_size)
        qkv = [(GAIN * torch.randn(length, *size, device=device)).to(dtype) for size in sizes]
        plain = TorchKVCache(spec, room, torch.float32, device)
        cache = _poisoned(TritonKVCache(spec, room, dtype, device), spec)
        for start in (0, max(0, length - SPLIT_TOKENS)):
            batch = ForwardBatch.of(
                [SequenceChunk([0] * (length - start), start, blocks)], 1, device
            )
            rest = [each[start:] for each in qkv]
            ours, expected = (
                x.attend(0, batch, rest, params, sinks).flatten(1) for x in (cache, plain)
            )
            yield from _far(ours, expected, dtype, "attention's results")


def random_weights(graph: Graph, dtype: torch.dtype, device: torch.device) -> dict[str, Weight]:
    """Each chunk is drawn again whenever it is read, so that a small GPU holds it only once."""

    offsets = {op.gain: op.offset for op in graph.ops if isinstance(op, ops.Norm)}
    offsets |= {op.name: 0 for op in graph.ops if isinstance(op, ops.Scale)}
    offsets |= {op.scales: 0 for op in graph.ops if isinstance(op, ops.Experts)}

    def weight(seed: int, name: str, shape: tuple[int, ...]) -> Weight:
        def rows(part: slice) -> Tensor:
            own = range(shape[0])[part]
            torch.manual_seed(hash((seed, own.start)) % 2**32)
            numbers = torch.randn(len(own), *shape[1:], dtype=dtype, device=device)
            numbers *= GAIN * shape[-1] ** -0.5 if shape[1:] else 0.2
            return numbers + (1 - offsets.get(name, 1))  # a gain is about 1

        return Weight(shape, dtype, rows)

    specs = enumerate(graph.weights.items())
    weights = {name: weight(seed, name, spec.shape) for seed, (name, spec) in specs}
    return weights | dict.fromkeys(graph.tied, weights[graph.tied[0]]) if graph.tied else weights


def _shuffled_blocks(length: int) -> list[int]:
    return random.Random(0).sample(range(count := blocks_for(length)), count)


def _poisoned(
    cache: TritonKVCache, spec: CacheSpec, batch: ForwardBatch | None = None
) -> TritonKVCache:
    """So that a pass is right only if it stores its own keys and values."""
    for layer, keys, values in zip(spec.layers, cache.keys, cache.values, strict=True):
        slots = batch.within(layer.params.window).slot_mapping if batch else slice(None)
        keys[slots] = values[slots] = torch.nan
    if not batch:
        cache.state.slots.fill_(torch.nan)
    return cache


def _spans(
    rng: random.Random, tokens: int, most: int, length: int, start: int | None
) -> list[range]:
    """Stretches of the text, mostly as short as decoding and drafts make them."""
    spans = list[range]()
    while tokens and len(spans) < most:
        least = -(-tokens // (most - len(spans)))
        count = min(tokens, length - (start or 0), max(least, rng.choice([1, 1, 1, 2, 5, 21])))
        first = rng.randint(0, length - count) if start is None else start
        spans.append(range(first, first + count))
        tokens -= count
    return spans


def _far(
    ours: Tensor, expected: Tensor, dtype: torch.dtype, name: str, has_experts: bool = False
) -> Iterator[str]:
    errors, most = (ours - expected).norm(dim=1) / expected.norm(dim=1), TOLERANCES[dtype]
    if has_experts:  # a rounding may swap two of them, which throws a row far off
        is_close = errors.median() <= most and errors.isfinite().all()
    else:
        is_close = errors.mean() <= most and errors.max() <= 5 * most
    if not is_close:
        yield f"{name} in {dtype} are off by up to {float(errors.max()):.2%}"


if __name__ == "__main__":
    print("\n" + verdict(sys.stdin.buffer.read()), flush=True)
    os._exit(0)  # after an illegal address, CUDA may crash as it shuts down
