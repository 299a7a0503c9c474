"""Each CPU kernel against plain torch, in every build. No size is a multiple of a vector's."""

import itertools

import pytest
import torch
from torch.nn import functional

from engine.modeling import ops
from engine.modeling.backends.cpu.program import Program
from engine.modeling.cache_spec import (
    AttentionParams,
    KVShape,
)
from engine.modeling.forward_batch import BLOCK_SIZE, SequenceChunk
from tests.exact import bits, threads
from tests.modeling import op_cases
from tests.modeling.kernel_calls import Texts, batch_of, compiled, linear, norm, rotary

pytestmark = pytest.mark.usefixtures("instruction_set")

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
FORMATS = [*FLOATS, torch.int8]
BOTH_BACKENDS = pytest.mark.parametrize("backend", ["cpu", "reference"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(ours, expected, tolerance=2e-5):
    torch.testing.assert_close(ours.double(), expected.double(), rtol=tolerance, atol=tolerance)


def random_weights(outputs, inputs, dtype):
    weights = torch.randn(outputs, inputs) / inputs**0.5
    return weights if dtype == torch.int8 else weights.to(dtype)


def in_int8(x, is_weight):
    """Each 64 numbers of a row as multiples of one step. A weight's step is a bfloat16."""
    groups = functional.pad(x.float(), (0, -x.shape[1] % 64)).view(len(x), -1, 64)
    step = groups.abs().amax(2, keepdim=True) / 127
    if is_weight:
        step = ((step.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)
    counts = (groups * (1 / step)).round().nan_to_num(0)
    assert counts.abs().max() <= 127
    return (counts.double() * step).flatten(1)[:, : x.shape[1]]


def reference_linear(x, weights, dtype, biases):
    if dtype == torch.int8:
        x, weights = in_int8(x, is_weight=False), in_int8(weights, is_weight=True)
    return x.double() @ weights.double().T + biases


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_linear_layer_is_a_matrix_product(dtype):
    for rows, outputs, inputs in itertools.product([1, 2, 7, 37], [1, 33, 70], [1, 17, 64, 200]):
        x, biases = torch.randn(rows, inputs), torch.randn(outputs)
        weights = random_weights(outputs, inputs, dtype)
        ours = linear(weights, dtype, biases)(x)
        assert_close(ours, reference_linear(x, weights, dtype, biases))


@pytest.mark.parametrize(
    ("dtype", "backend"), [*((each, "cpu") for each in FORMATS), (torch.bfloat16, "reference")]
)
def test_a_linear_layer_applies_its_activation_and_adds_to_the_residual(dtype, backend):
    x, biases, weights = 5 * torch.randn(9, 50), torch.randn(74), random_weights(74, 50, dtype)
    plain = reference_linear(x, weights, dtype, biases)
    ours = linear(weights, dtype, biases, "gelu_tanh", backend)(x)
    assert_close(ours, functional.gelu(plain, approximate="tanh"))
    ours = linear(weights, dtype, biases, "swiglu", backend)(x)
    assert_close(ours, functional.silu(plain[:, :37]) * plain[:, 37:], 1e-4)

    given = ops.Input(50)
    twice = ops.Linear(given, {"a": 74}, True, residual=ops.Linear(given, {"a": 74}, True))
    assert_close(compiled(twice, [weights, biases], [given], dtype, backend)(x), 2 * plain)


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_rows_bits_depend_on_neither_its_batch_nor_the_threads(dtype):
    layer, x = linear(random_weights(99, 2100, dtype), dtype), torch.randn(300, 2100)
    x[5, 7], x[8, 0] = torch.nan, 1e30
    alone = torch.cat([layer(row) for row in x.split(1)])
    assert alone.isnan().any(1).nonzero().tolist() == [[5]]
    for count, rows in zip(itertools.cycle([1, 2, 3, 7]), [*range(2, 27), 64, 299, 300]):
        with threads(count):
            assert bits(layer(x[-rows:])) == bits(alone[-rows:])


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_sum_keeps_its_bits_when_the_inputs_are_cut_into_blocks(dtype):
    weights, x = random_weights(40, 25_000, dtype), torch.randn(150, 25_000)
    layer = linear(weights, dtype)
    together = layer(x)
    assert_close(together, reference_linear(x, weights, dtype, 0))
    for rows in (1, 13, 33):
        assert bits(layer(x[-rows:])) == bits(together[-rows:])


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_linear_layer_rounds_no_input(dtype):
    x = torch.randn(20, 70) * 10.0 ** torch.randint(-20, 20, (20, 70))
    assert linear(torch.eye(70, dtype=dtype), dtype)(x).equal(x)


def test_int8_gives_the_same_bits_without_vnni_and_never_saturates(monkeypatch):
    weights, x = torch.randn(40, 130), torch.randn(11, 130)
    weights[0], weights[1], weights[2], x[0], x[1], x[2] = 127, -127, 0, 127, -127, 0
    layer = linear(weights, torch.int8)
    with_vnni = layer(x)
    most = 130 * 127 * 127
    assert with_vnni[:3, :3].tolist() == [[most, -most, 0], [-most, most, 0], [0, 0, 0]]
    monkeypatch.setattr(Program, "may_use_vnni", False)
    assert bits(layer(x)) == bits(with_vnni)


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_matrix_may_be_joined_from_parts_and_from_transposed_tensors(dtype):
    weights, biases, x = random_weights(74, 90, dtype), torch.randn(74), torch.randn(3, 90)
    given, sizes = ops.Input(90), {"a": 3, "b": 37, "c": 34}
    parts = (each.split([*sizes.values()]) for each in (weights.T.contiguous().T, biases))
    tensors = itertools.chain(*zip(*parts, strict=True))
    with threads(3):
        joined = compiled(ops.Linear(given, sizes, True, "swiglu"), tensors, [given], dtype)
    assert bits(joined(x)) == bits(linear(weights, dtype, biases, "swiglu")(x))


@pytest.mark.parametrize("dtype", FORMATS)
def test_an_embedding_reads_rows_of_a_matrix(dtype):
    words, places = random_weights(70, 75, dtype), random_weights(9, 75, torch.float32)
    op = ops.Embedding("places", 9, 75, by_position=True, residual=ops.Embedding("words", 70, 75))
    ids = [69, 0, 16, 31, 32]
    held = in_int8(words, is_weight=True) if dtype == torch.int8 else words
    ours = compiled(op, [words, places], dtype=dtype)(batch=batch_of(SequenceChunk(ids, 4, [0])))
    assert ours.equal(held[ids].float() + places[4:])


@BOTH_BACKENDS
@pytest.mark.parametrize("size", [1, 7, 48, 100])
def test_norms_match_torchs(size, backend):
    x, gains, shifts = 3 + torch.randn(5, 3, size), torch.randn(size), torch.randn(size)
    for own, expected in [
        (None, functional.rms_norm(x, [size], gains, 0.1)),
        (shifts, functional.layer_norm(x, [size], gains, shifts, 0.1)),
    ]:
        assert_close(norm(3 * size, gains, own, 0.1, backend)(x.flatten(1)), expected.flatten(1))


@BOTH_BACKENDS
@pytest.mark.parametrize("half", [1, 20, 32])
def test_a_rotation_multiplies_complex_numbers(half, backend):
    x, frequencies = torch.randn(4, 3, 2 * half), torch.rand(half)
    batch = batch_of(SequenceChunk([0] * 4, 100_000, range(7000)))
    turns = torch.polar(torch.tensor(1.5), batch.positions[:, None, None] * frequencies)
    expected = torch.complex(x[..., :half], x[..., half:]) * turns
    ours = rotary(6 * half, frequencies, 1.5, backend)(x.flatten(1), batch=batch)
    assert_close(ours, torch.cat([expected.real, expected.imag], 2).flatten(1))


@pytest.mark.parametrize(
    ("shape", "group", "scoring"),
    [
        (KVShape(3, 64, 64), 3, AttentionParams(0.125)),
        (KVShape(2, 8, 8), 1, AttentionParams(2.0, window=1)),
        (KVShape(1, 24, 9), 7, AttentionParams(0.3, window=21, softcap=2.0)),
        (KVShape(2, 5, 136), 2, AttentionParams(1.0, window=70)),
    ],
)
@pytest.mark.parametrize("dtype", FLOATS)
def test_attention_matches_the_reference_with_the_same_bits_in_any_chunks(
    shape, group, scoring, dtype
):
    texts = Texts([150, 1, BLOCK_SIZE, 67], shape, group, scoring.window)
    whole = texts.attend(texts.native(dtype), scoring, 150)
    assert_close(whole, texts.attend(texts.reference(dtype), scoring, 150))
    for count, chunk in [(1, 1), (2, 2), (3, 5), (7, 33)]:
        with threads(count):
            assert bits(texts.attend(texts.native(dtype), scoring, chunk)) == bits(whole)


@pytest.mark.parametrize("window", [None, 3, 300])
def test_attention_has_the_same_bits_when_threads_share_out_a_long_text(window):
    texts, scoring = Texts([790], KVShape(1, 8, 20), 2, window), AttentionParams(1.0, window)
    with threads(1):
        whole = texts.attend(texts.native(torch.float16), scoring, 790)
    assert_close(whole, texts.attend(texts.reference(torch.float16), scoring, 790))
    with threads(2):
        for chunk in (1, 7, 100):
            assert bits(texts.attend(texts.native(torch.float16), scoring, chunk)) == bits(whole)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_the_cache_rounds_as_torch_does(dtype):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    ties = (halves[1:] + halves[:-1]) / 2
    numbers = torch.cat([halves, ties, ties * 1.0001, torch.tensor([65519.9, 65520, 1e10, 1e-10])])
    texts = Texts([1], KVShape(1, 1, len(numbers)), 1)
    texts.numbers[0][2][0, 0] = numbers
    (stored,) = texts.attend(texts.native(dtype), AttentionParams(1.0), 1)[0]
    torch.testing.assert_close(stored, numbers.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("spoiled", [1, 2], ids=["key", "value"])
def test_a_nan_reaches_only_the_queries_that_see_it(spoiled):
    texts, scoring = Texts([40, 9], KVShape(1, 8, 8), 2, 6), AttentionParams(1.0, window=6)
    sound = texts.attend(texts.native(), scoring, 40)
    texts.numbers[0][spoiled][19] = torch.nan
    ours = texts.attend(texts.native(), scoring, 40)
    others = [*range(19), *range(25, 49)]
    assert ours[19:25].isnan().all()
    assert bits(ours[others]) == bits(sound[others])


@pytest.mark.parametrize("body", op_cases.BODIES)
def test_a_newer_operation_gives_the_references_result_in_any_passes(body):
    op_cases.check_against_reference(op_cases.on_cpu, body)


@pytest.mark.parametrize("renormalizes", [True, False])
@pytest.mark.parametrize("run", [op_cases.on_cpu, op_cases.on_reference])
def test_ties_go_to_the_lower_expert_and_no_other_is_read(run, renormalizes):
    op_cases.check_routing(run, renormalizes)
