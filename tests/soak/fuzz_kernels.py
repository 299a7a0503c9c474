"""Random calls of the models' kernels. A sound row must keep its bits beside hostile ones."""

from collections import Counter

import torch

from engine.modeling import ops
from engine.modeling.backends.cpu.abi import ACTIVATIONS, FORMATS, GGML_BITS
from engine.modeling.backends.cpu.program import Program
from engine.modeling.backends.cuda.check import random_weights
from engine.modeling.cache_spec import (
    AttentionParams,
    KVShape,
)
from engine.modeling.forward_batch import SequenceChunk
from engine.modeling.graph import Graph
from engine.modeling.weights.weight import Weight
from tests.blocks import random_weight, size_of
from tests.exact import bits, threads
from tests.modeling import op_cases
from tests.modeling.kernel_calls import CPU, Texts, batch_of, compiled, linear, norm, rotary
from tests.soak.hostile import hostile_rows


def fuzz(rng, shapes):
    counts = Counter()
    for _ in range(shapes):
        kernel = rng.choice(
            [
                _linear,
                _linear,
                _embedding,
                _norm,
                _rotation,
                _attention,
                _attention,
                _experts,
                _recurrence,
            ]
        )
        Program.may_use_vnni = rng.random() < 0.5
        with threads(rng.choice([1, 1, 2, 3])):
            kernel(rng)
        counts[f"shapes of {kernel.__name__[1:]}"] += 1
    return dict(sorted(counts.items()))


def _size(rng, *limits):
    return rng.randint(1, rng.choice(limits))


def _weights(rng, *shape):
    weights = hostile_rows(rng, *shape) if rng.random() < 0.3 else torch.randn(shape)
    weights = weights.to(rng.choice(FORMATS[:3]))
    return weights.T.contiguous().T if rng.random() < 0.5 else weights


def _check_rows(rng, width, run):
    """`run` takes rows, and the number of the first."""
    x = hostile_rows(rng, _size(rng, 3, 14, 80), width)
    x[row := rng.randrange(len(x))] = torch.randn(width)
    assert bits(run(x, 0)[row]) == bits(run(x[row : row + 1].clone(), row)[0])


def _linear(rng):
    inputs, activation = _size(rng, 5, 70, 300, 2200), rng.choice([None, "gelu_tanh", "swiglu"])
    outputs = _size(rng, 5, 70, 200) * (1 + (activation == "swiglu"))
    biases = rng.choice([None, torch.randn(outputs)])
    weights, kind = _weights(rng, outputs, inputs), rng.choice([*FORMATS, "int4", *GGML_BITS])
    if kind in GGML_BITS:
        inputs += -inputs % size_of(kind)
        weights = random_weight(kind, outputs, inputs)
    layer = linear(weights, kind, biases, activation)
    _check_rows(rng, inputs, lambda x, _: layer(x))


def _embedding(rng):
    size, width = _size(rng, 5, 200), _size(rng, 5, 200)
    ids = [size - 1, *rng.choices(range(size), k=rng.randrange(size))]
    op = ops.Embedding(
        "places", len(ids), width, True, residual=ops.Embedding("words", size, width)
    )
    tables = _weights(rng, size, width), _weights(rng, len(ids), width)
    run = compiled(ops.Select(op), tables, dtype=rng.choice([*FORMATS, "int4"]))
    whole, last = (run(batch=batch_of(SequenceChunk(ids, 0, range(13), n))) for n in (len(ids), 1))
    assert bits(last) == bits(whole[-1:])


def _norm(rng):
    size, heads = _size(rng, 5, 200), _size(rng, 1, 4)
    gains, shifts = hostile_rows(rng, 2, size) if rng.random() < 0.3 else torch.randn(2, size)
    run = norm(size * heads, gains, rng.choice([None, shifts]), rng.choice([0, 1e-5, 1e30]))
    _check_rows(rng, size * heads, lambda x, _: run(x))


def _rotation(rng):
    half, start = _size(rng, 5, 70), rng.choice([0, 1000, 100_000])
    width = 2 * half * _size(rng, 1, 4)
    frequencies = hostile_rows(rng, 1, half)[0] if rng.random() < 0.3 else torch.rand(half)
    rotate = rotary(width, frequencies, rng.choice([1, 1e30]))

    def run(x, first):
        return rotate(x, batch=batch_of(SequenceChunk([0] * len(x), start + first, range(7000))))

    _check_rows(rng, width, run)


def _attention(rng):
    shape = KVShape(_size(rng, 3), _size(rng, 5, 140), _size(rng, 5, 140))
    lengths = [_size(rng, 3, 40, 130, 600) for _ in range(rng.randint(2, 4))]
    window, softcap = rng.choice([None, 1, 21, 2**40]), rng.choice([None, 1e-30, 30])
    texts = Texts(lengths, shape, _size(rng, 1, 8), window)
    scoring = AttentionParams(rng.choice([0.1, 1e-30, 1e30]), window, softcap)
    dtype = rng.choice(FORMATS[:3])
    sound = texts.attend(texts.native(dtype), scoring, max(lengths))[: lengths[0]]
    for numbers in texts.numbers[1:]:
        for x in rng.sample(numbers, rng.randint(1, 3)):
            x.copy_(hostile_rows(rng, len(x), x[0].numel()).view_as(x))
    chunk = rng.randint(-(-max(lengths) // 8), max(lengths))
    assert bits(texts.attend(texts.native(dtype), scoring, chunk)[: lengths[0]]) == bits(sound)


def _experts(rng):
    x, count = ops.Input(_size(rng, 5, 70, 1200)), _size(rng, 3, 20)
    scores = ops.Linear(x, {"router": count})
    how = rng.choice(ACTIVATIONS[-3:]), rng.random() < 0.5, rng.random() < 0.5
    op = ops.Experts(x, scores, "experts", _size(rng, 5, 70), rng.randint(1, count), *how)
    tensors = [
        _weights(rng, *spec.shape) if spec.shape[1:] else torch.randn(spec.shape)
        for spec in Graph([op], [x]).weights.values()
    ]
    run = compiled(op, tensors, [x], rng.choice([*FORMATS, "int4"]))
    _check_rows(rng, x.width, lambda rows, _: run(rows))


def _recurrence(rng):
    heads, group, key_size, value_size = (
        _size(rng, *each) for each in ([2], [3], [5, 40], [5, 70])
    )
    op = op_cases.recurrence(heads, group, key_size, value_size, taps=_size(rng, 5))
    graph = Graph([op])
    weights = random_weights(graph, torch.float32, CPU)
    if rng.random() < 0.5:  # the words of the other text
        words = weights["words.weight"].read()
        words[op_cases.OTHER] = hostile_rows(rng, 1, words.shape[1])[0]
        weights["words.weight"] = Weight.of(words)
    whole, cut = (op_cases.on_cpu(graph, weights, passes) for passes in op_cases.WAYS)
    assert bits(cut) == bits(whole)
