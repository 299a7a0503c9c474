"""The entry point: statuses, layouts, independence of rows, and refusals."""

import math
import mmap
import subprocess
import sys

import pytest
import torch

from engine.sampling import SamplingBatch, SamplingParams, Status, sample
from engine.sampling.running_batch import RunningBatch
from engine.sampling.sampler import choose_sampler
from engine.scheduling.sequence import Sequence
from engine.system import native


def seeded(rows, **settings):
    return SamplingBatch(SamplingParams(seed=row, **settings) for row in range(rows))


def gaussian(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("size", [1, 3, 33, 1025, 32_000])
@pytest.mark.parametrize("garbage", [1057103872, -1062346752])  # the bits of 0.508 and -5.43
def test_the_only_finite_logit_wins_whatever_the_output_held(backend, size, garbage):
    winners = torch.tensor([0, size // 2, size - 1])
    logits = torch.full((3, size), -math.inf).scatter(1, winners[:, None], 0.0)
    batch = seeded(3, top_k=2**30, top_p=1)
    out = sample(logits, batch, backend=backend)
    out.token_ids.fill_(garbage)
    out.status.fill_(garbage)
    assert sample(logits, batch, backend=backend, out=out) is out
    assert out.token_ids.equal(winners)
    assert out.status.tolist() == [Status.OK] * 3


@pytest.mark.parametrize(
    ("spoil", "status"),
    [
        (lambda row: row.fill_(math.nan), Status.BAD_LOGITS),
        (lambda row: row[-1].fill_(math.nan), Status.BAD_LOGITS),
        (lambda row: row[7].fill_(math.nan), Status.BAD_LOGITS),  # although 7 is banned
        (lambda row: row.fill_(-math.inf)[99].fill_(math.inf), Status.BAD_LOGITS),
        (lambda row: row.fill_(-math.inf), Status.NO_CANDIDATE),
    ],
)
def test_a_bad_row_fails_alone(backend, spoil, status):
    logits, batch = gaussian(3, 200), seeded(3, top_p=0.9, banned_token_ids=[7])
    first, _, last = sample(logits, batch, backend=backend).token_ids.tolist()
    spoil(logits[1])
    out = sample(logits, batch, backend=backend)
    assert out.token_ids.tolist() == [first, 0, last]
    assert out.status.tolist() == [Status.OK, status, Status.OK]


def test_the_largest_finite_logits_are_not_taken_for_infinite(backend):
    logits = torch.full((1, 100_000), torch.finfo(torch.float32).max)
    assert sample(logits, seeded(1), backend=backend).status == Status.OK


def test_padding_is_never_looked_at(backend):
    logits = gaussian(50, 16)
    logits[:, 14], logits[:, 15] = 100, math.nan
    out = sample(logits, seeded(50), vocab_size=12, backend=backend)
    assert (out.status == Status.OK).all()
    assert out.token_ids.equal(
        sample(logits[:, :12].clone(), seeded(50), backend=backend).token_ids
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[::2, 1:300],
        lambda x: x[:9, ::3],
        lambda x: x.T[:20],
        lambda x: x[:1].T.expand(-1, 70),
    ],
    ids=["sliced", "stepped", "transposed", "broadcast"],
)
def test_any_strides_give_the_tokens_of_a_packed_copy(backend, dtype, view):
    whole = gaussian(100, 333).to(dtype)
    logits, untouched = view(whole), whole.clone()
    batch = seeded(len(logits), top_k=40, logit_bias={3: 1.0})
    expected = sample(logits.contiguous(), batch, backend=backend).token_ids
    assert sample(logits, batch, backend=backend).token_ids.equal(expected)
    assert whole.equal(untouched)


def test_a_row_may_start_past_element_2_to_the_31(backend):
    stride = 2**31 + 5
    untouched_pages = mmap.mmap(-1, 2 * (stride + 100))
    storage = torch.frombuffer(untouched_pages, dtype=torch.float16)
    logits = storage.as_strided((2, 100), (stride, 1)).copy_(gaussian(2, 100))
    expected = sample(logits.contiguous(), seeded(2), backend=backend).token_ids
    assert sample(logits, seeded(2), backend=backend).token_ids.equal(expected)


def test_no_rows_give_empty_results(backend):
    batch = SamplingBatch([])
    out = sample(torch.empty(0, 10), batch, backend=backend)
    batch.append(out.token_ids)
    assert out.token_ids.shape == out.status.shape == (0,)


@pytest.mark.parametrize("seed", [0, 2**63, 2**64 - 1])
def test_a_seeded_row_gives_one_token_wherever_it_stands(backend, seed):
    logits = gaussian(3, 5000)
    ours = SamplingParams(seed=seed, top_p=0.9)
    others = [SamplingParams(top_k=3, presence_penalty=2), SamplingParams(allowed_token_ids=[4])]
    alone = sample(logits[:1], SamplingBatch([ours]), 9, backend="reference").token_ids[0]
    for place in range(3):
        batch = SamplingBatch([*others[:place], ours, *others[place:]], None, [[alone]] * 3)
        assert sample(logits.roll(place, 0), batch, 9, backend=backend).token_ids[place] == alone


def test_rows_with_no_seed_differ_but_one_batch_repeats_itself(backend):
    logits, batch = torch.zeros(20, 10_000), SamplingBatch([SamplingParams()] * 20)
    tokens = sample(logits, batch, backend=backend).token_ids
    assert len(tokens.unique()) > 15
    assert sample(logits, batch, backend=backend).token_ids.equal(tokens)


def test_the_position_is_by_default_the_count_of_output_tokens(backend):
    logits, params = torch.zeros(2, 10_000), [SamplingParams(seed=1)] * 2
    batch = SamplingBatch(params, [[1, 2], []], [[], [5, 6, 7]])
    batch.append(torch.tensor([0, 0]))
    expected = sample(logits, SamplingBatch(params), torch.tensor([1, 4]), backend=backend)
    assert sample(logits, batch, backend=backend).token_ids.equal(expected.token_ids)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("logit_bias", lambda i: SamplingBatch([SamplingParams(logit_bias={i: 1})])),
        ("allowed_token_ids", lambda i: SamplingBatch([SamplingParams(allowed_token_ids=[i])])),
        ("banned_token_ids", lambda i: SamplingBatch([SamplingParams(banned_token_ids=[i])])),
        ("stop_token_ids", lambda i: SamplingBatch([SamplingParams(stop_token_ids=[i])])),
        ("prompt_ids", lambda i: SamplingBatch([SamplingParams()], [[0, i]])),
        ("output_ids", lambda i: SamplingBatch([SamplingParams()], None, [[i]])),
        ("end_token_ids", lambda i: SamplingBatch([SamplingParams()], end_token_ids=[i])),
        ("token_ids", lambda i: (batch := seeded(1), batch.append([i]))[0]),
    ],
)
@pytest.mark.parametrize("token", [-1, 12, 2**32, 2**70])
def test_an_id_outside_the_vocabulary_never_reaches_a_kernel(name, make, token):
    with pytest.raises(ValueError, match=f"{name}.* {token}"):
        sample(torch.zeros(1, 16), make(token), vocab_size=12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": torch.zeros(3, 40)}, r"logits must be \[2, V\]"),
        ({"logits": torch.zeros(2, 40).numpy()}, "must be a torch tensor"),
        ({"logits": torch.zeros(2, 40).double()}, "float32, float16 or bfloat16"),
        ({"logits": torch.zeros(2, 40, device="meta")}, "on meta"),
        ({"vocab_size": 41}, "vocab_size"),
        ({"vocab_size": 0}, "vocab_size"),
        ({"positions": -1}, "positions"),
        ({"positions": 2**32}, "positions"),
        ({"positions": 2**70}, "positions"),
        ({"positions": torch.zeros(2)}, "positions"),
        ({"positions": torch.arange(3)}, "positions"),
        ({"bitmask": torch.ones(2, 1, dtype=torch.int32)}, r"int32 \[2, 2\]"),
        ({"bitmask": torch.ones(2, 2, dtype=torch.int64)}, r"int32 \[2, 2\]"),
        ({"out": sample(torch.zeros(1, 4), seeded(1), backend="reference")}, "out must be"),
        ({"backend": "fast"}, "backend must be"),
        ({"backend": "cuda"}, "cuda sampler cannot read logits on cpu"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        sample(**{"logits": torch.zeros(2, 40), "batch": seeded(2)} | arguments)


def test_auto_is_native_on_a_cpu_and_says_that_another_device_gets_a_host_copy():
    assert choose_sampler("auto", torch.device("cpu"), 10) == "cpu"
    with pytest.warns(RuntimeWarning, match="cpu sampler on a host copy: .* on mps"):
        assert choose_sampler("auto", torch.device("mps"), 10) == "cpu"


def test_with_no_library_auto_warns_and_a_named_backend_raises(monkeypatch):
    monkeypatch.setattr(native.importlib.metadata, "distributions", lambda name: [])
    native.cpu_library.cache_clear()
    with pytest.warns(RuntimeWarning, match="not built"):
        assert sample(torch.tensor([[0.0, 50.0]]), seeded(1)).token_ids == 1
    with pytest.raises(ValueError, match="not built"):
        sample(torch.zeros(1, 2), seeded(1), backend="cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_sampler_needs_neither_transformers_nor_memory_for_each_row():
    program = """
import re, sys, torch
from engine.sampling.running_batch import RunningBatch
from engine.scheduling.sequence import Sequence
from engine.sampling import SamplingBatch, SamplingParams, sample
logits = torch.randn(1, 151_936).expand(2000, -1)  # 1.2 GB, if it were copied
params = SamplingParams(top_k=500, top_p=0.9, repetition_penalty=1.2, allowed_token_ids=range(999))
batch = SamplingBatch([params] * 2000, [[1, 2, 3]] * 2000)
peak = lambda: int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1])
before = peak()
sample(logits, batch)
assert peak() < 1.05 * before
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_off_the_cpu_only_a_public_batch_has_room_for_a_graphs_appends():
    params = SamplingParams(repetition_penalty=2)
    assert SamplingBatch([params], [[5, 6]], device="meta").history.shape == (1, 2 + 32_768)
    running = RunningBatch(torch.device("meta"))
    running.update([Sequence([5, 6], params, {}, None)], lookahead=4)
    assert running.rows([(0, 0)]).history.shape[1] < 300
