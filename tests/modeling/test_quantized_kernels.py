"""The CPU kernels for ggml's types and for int4, in every build."""

import itertools

import gguf
import pytest
import torch
from torch.nn import functional

from engine.modeling import ops
from engine.modeling.backends.cpu.abi import GGML_BITS
from engine.modeling.backends.cpu.program import Program
from engine.modeling.forward_batch import SequenceChunk
from engine.modeling.weights.weight import Weight
from tests import backends
from tests.blocks import random_blocks, random_weight, size_of, weight_of
from tests.exact import bits, threads
from tests.modeling.kernel_calls import batch_of, compiled, linear

pytestmark = pytest.mark.usefixtures("instruction_set")
EACH_TYPE = pytest.mark.parametrize("kind", GGML_BITS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def held(weight, quantization=None):
    """A matrix as the kernels hold it."""
    rows, columns = weight.shape
    embed = compiled(ops.Embedding("words", rows, columns), [weight], dtype=quantization)
    return embed(batch=batch_of(SequenceChunk(range(rows), 0, range(rows))))


def product(x, weights, kind):
    """With each group of inputs rounded to 8 bits."""
    groups = functional.pad(x, (0, -x.shape[1] % 32)).unflatten(
        1, (-1, 16 if kind == "Q6_K" else 32)
    )
    step = groups.abs().amax(2, keepdim=True) / 127
    rounded = (groups * (1 / step)).round().nan_to_num(0).double() * step
    return rounded.flatten(1)[:, : x.shape[1]] @ weights.double().T


def assert_close(ours, expected):
    tolerance = 1e-5 * float(expected.abs().max())
    torch.testing.assert_close(ours.double(), expected, rtol=0, atol=tolerance)


@EACH_TYPE
def test_each_weight_keeps_the_value_that_the_gguf_package_gives_it(kind):
    weight = random_weight(kind, 70, 3 * size_of(kind))
    assert held(weight).equal(weight.read())


def test_mxfp4_keeps_every_scale():
    blocks = random_blocks("MXFP4", 256, 32)
    blocks[:, 0, 0] = torch.arange(256)
    weight = weight_of("MXFP4", blocks)
    assert held(weight).equal(weight.read())


@EACH_TYPE
def test_a_layer_is_a_matrix_product(kind):
    for outputs, blocks in [(1, 1), (33, 2), (70, 5)]:
        weight, biases = random_weight(kind, outputs, blocks * size_of(kind)), torch.randn(outputs)
        x = torch.randn(9, weight.shape[1])
        assert_close(linear(weight, None, biases)(x), product(x, weight.read(), kind) + biases)


@EACH_TYPE
def test_no_sum_overflows_with_or_without_vnni(kind, monkeypatch):
    fills = 0x00, 0xFF, 0x77, 0x7F, 0x80
    weight = weight_of(kind, torch.cat([random_blocks(kind, 1, 256, fill) for fill in fills]))
    x = torch.tensor([[1.0, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [0, 0, 0, 0]]).repeat(1, 64)
    layer = linear(weight, None)
    with_vnni = layer(x)
    assert_close(with_vnni, product(x, weight.read(), kind))
    monkeypatch.setattr(Program, "may_use_vnni", False)
    assert bits(layer(x)) == bits(with_vnni)


@EACH_TYPE
def test_a_rows_bits_depend_on_neither_its_batch_nor_the_threads(kind):
    """With all these rows, the inputs are cut into blocks, and not at a superblock's end."""
    weight, x = random_weight(kind, 35, 97 * 256), torch.randn(50, 97 * 256)
    x[5, 7], x[8, 0] = torch.nan, 1e30
    layer = linear(weight, None)
    together = layer(x)
    assert together.isnan().any(1).nonzero().tolist() == [[5]]
    assert_close(together[-3:], product(x[-3:], weight.read(), kind))
    for count, rows in zip(itertools.cycle([1, 2, 3]), [*range(1, 10), 13]):
        with threads(count):
            assert bits(layer(x[-rows:])) == bits(together[-rows:])


@pytest.mark.parametrize("activation", [None, "gelu_tanh", "swiglu", "clamped_swiglu"])
def test_joined_projections_may_each_have_their_own_type(activation):
    is_gated = activation in ("swiglu", "clamped_swiglu")
    sizes = {"Q4_K": 37, "Q6_K": 37} if is_gated else {"Q4_K": 37, "Q6_K": 5, "Q4_0": 20}
    pairs = [(random_weight(kind, rows, 512), torch.randn(rows)) for kind, rows in sizes.items()]
    x, given = torch.randn(7, 512), ops.Input(512)
    joined = ops.Linear(given, sizes, True, activation)
    ours = compiled(joined, itertools.chain(*pairs), [given])(x)
    apart = torch.cat([linear(weight, None, bias)(x) for weight, bias in pairs], 1)
    identity = torch.eye(apart.shape[1])
    assert bits(ours) == bits(linear(identity, None, None, activation)(apart))


@pytest.mark.parametrize("kind", ["Q4_0", "Q6_K"])
def test_columns_may_be_stored_in_another_order(kind):
    weight = weight_of(kind, random_blocks(kind, 20, 256), (3, 0, 7, 1, 2, 6, 4, 5))
    x = torch.randn(5, 256)
    assert_close(linear(weight, None)(x), product(x, weight.read(), kind))


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K"])
def test_a_rarer_type_is_widened_to_16_bits(kind):
    weight = random_weight(kind, 9, 256)
    assert held(weight).equal(weight.read().half().float())


def test_int4_is_closer_than_q4_0_and_multiplies_what_it_holds():
    weights = torch.randn(40, 600) * torch.logspace(-4, 1, 40)[:, None]
    ours, kind = held(Weight.of(weights), "int4"), gguf.GGMLQuantizationType.Q4_0
    theirs = gguf.dequantize(gguf.quantize(weights[:, :576].numpy(), kind), kind)
    errors = [((x - weights[:, :576]).norm(dim=1)) for x in (ours[:, :576], torch.tensor(theirs))]
    assert (errors[0] / errors[1]).mean() < 0.97
    x = torch.randn(5, 600)
    assert_close(linear(weights, "int4")(x), product(x, ours, "Q4_0"))


def test_int4_keeps_constant_rows_and_a_nan_spoils_only_its_group():
    weights = torch.tensor([0, 1, -0.5, 1, 1])[:, None].repeat(1, 256)
    weights[3, 7], weights[4, 200] = torch.nan, torch.inf
    ours = held(Weight.of(weights), "int4")
    torch.testing.assert_close(ours[:3], weights[:3], rtol=1e-3, atol=0)
    assert ours[3:].isnan().sum(1).tolist() == [32, 32]


def test_int4_has_the_same_codes_in_every_build(monkeypatch):
    weight = Weight.of(torch.randn(20, 300).bfloat16())
    ours = held(weight, "int4")
    for _ in backends.use("portable", monkeypatch):
        assert bits(held(weight, "int4")) == bits(ours)
