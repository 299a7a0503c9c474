"""What only the CUDA backend has: a self-check, a limit, and histories that stay on the device."""

import contextlib
import math
from unittest import mock

import pytest
import torch

from engine.sampling import (
    SamplingBatch,
    SamplingParams,
    Status,
    cuda,
    reference,
    sample,
    self_check,
)
from engine.sampling.batch import GPU_HISTORY_ROOM
from engine.system import native
from tests.host_reads import host_reads

PENALIZED = SamplingParams(seed=5, top_k=40, top_p=0.9, frequency_penalty=2, logit_bias={3: 1})


def gaussian(*shape, device):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(device)


def loop(logits, backend, steps):
    batch = SamplingBatch([PENALIZED] * len(logits), [[1, 2]] * len(logits), device=logits.device)
    drawn = []
    for _ in range(steps):
        drawn.append(sample(logits, batch, backend=backend).token_ids)
        batch.append(drawn[-1])
    return torch.stack(drawn)


@pytest.fixture
def unchecked():
    cuda.why_unusable.cache_clear()
    yield
    cuda.why_unusable.cache_clear()


def compiled(chip):
    nvrtc = pytest.importorskip("engine.system.nvrtc")
    root = native.installed(cuda.SOURCE, "cuda sampler").parents[2]
    return nvrtc.compile_for(chip, root, cuda.SOURCE, [*cuda.OPTIONS, "--ptxas-options=-v"])


@pytest.mark.parametrize(
    "chip",
    [80, 90, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (75, 86, 89, 100, 120))],
)
def test_the_installed_sources_compile_with_no_warning_and_no_spill(chip):
    image, log = compiled(chip)
    assert image.startswith(b"\x7fELF")
    assert "0 bytes stack frame, 0 bytes spill stores" in log
    assert "warning" not in log


@pytest.mark.exhaustive
def test_a_chip_that_is_newer_than_the_compiler_gets_ptx():
    assert b".entry sample_rows" in compiled(990)[0]


def test_the_self_checks_answers_are_the_references():
    assert self_check.first_fault(reference.sample_rows, torch.device("cpu")) is None


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda logits, out: out.token_ids.add_(1), "a plain draw in torch.float32"),
        (lambda logits, out: out.status.fill_(Status.UNWRITTEN), "a plain draw"),
        (lambda logits, out: out.status.zero_(), "no finite logit"),
        (lambda logits, out: out.token_ids.clamp_(max=65535), "one finite logit"),
        (lambda logits, out: logits.dtype == torch.half and out.token_ids.zero_(), "float16"),
    ],
)
def test_after_a_failed_self_check_auto_warns_and_cuda_raises(
    device, unchecked, monkeypatch, spoil, message
):
    sound = cuda.sample_rows
    monkeypatch.setattr(cuda, "sample_rows", lambda *call: (sound(*call), spoil(call[0], call[4])))
    logits, batch = gaussian(1, 100, device=device), SamplingBatch([PENALIZED], device=device)
    with pytest.warns(RuntimeWarning, match=f"cpu sampler on a host copy.*self-check.*{message}"):
        drawn = sample(logits, batch).token_ids
    assert drawn.equal(sample(logits, batch, backend="reference").token_ids)
    with pytest.raises(ValueError, match="failed its self-check"):
        sample(logits, batch, backend="cuda")


@pytest.mark.parametrize("error", [ImportError, RuntimeError])
def test_a_kernel_that_cannot_be_had_leaves_the_cpu_kernel(device, unchecked, monkeypatch, error):
    logits = gaussian(3, 100, device=device)
    monkeypatch.setattr(cuda, "kernel_on", mock.Mock(side_effect=error("no NVRTC")))
    with pytest.raises(ValueError, match=r"cannot run.*no NVRTC"):
        loop(logits, "cuda", 1)
    with pytest.warns(RuntimeWarning, match="cpu sampler on a host copy.*no NVRTC"):
        assert loop(logits, "auto", 9).equal(loop(logits, "reference", 9))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("settings", [{}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.7}])
def test_a_row_that_several_thread_blocks_scan_draws_the_same(device, dtype, settings):
    logits = (gaussian(6, 40_001, device=device) * 3).to(dtype)
    logits[1, -1], logits[2, 20_000], logits[3] = 30, math.nan, -math.inf
    params = [SamplingParams(seed=seed, **settings) for seed in range(5)]
    rows = [*params, PENALIZED], [[1, 2]] * 6
    ours = sample(logits, SamplingBatch(*rows, device=device), backend="cuda")
    expected = sample(logits.cpu(), SamplingBatch(*rows), backend="reference")
    assert [each.tolist() for each in ours] == [each.tolist() for each in expected]


def test_the_self_check_runs_once_and_never_inside_a_capture(device, unchecked, monkeypatch):
    checks, logits = [], gaussian(1, 100, device=device)
    monkeypatch.setattr(self_check, "first_fault", lambda *_: checks.append(True))
    with monkeypatch.context() as capturing:
        capturing.setattr(cuda, "current_stream", lambda _: contextlib.nullcontext((0, True)))
        with pytest.raises(ValueError, match="once before capturing"):
            loop(logits, "auto", 1)
    loop(logits, "auto", 3)
    assert len(checks) == 1


def test_past_the_widest_vocabulary_auto_warns_and_cuda_raises(device):
    room = cuda.kernel_on(torch.empty(0, device=device).device).most_shared_bytes
    most = (room - 5392) // 19 * 64
    logits = gaussian(1, most + 1, device=device)
    assert loop(logits[:, 1:], "cuda", 1).cpu().equal(loop(logits[:, 1:].cpu(), "reference", 1))
    with pytest.raises(ValueError, match=f"takes {most} logits a row on .*, not {most + 1}"):
        loop(logits, "cuda", 1)
    with pytest.warns(RuntimeWarning, match="cpu sampler on a host copy"):
        assert loop(logits, "auto", 2).cpu().equal(loop(logits.cpu(), "reference", 2))


def test_a_loop_grows_its_histories_with_no_host_read(device):
    logits = gaussian(3, 500, device=device)
    expected = loop(logits.cpu(), "reference", 80)
    loop(logits, "auto", 1)
    with host_reads() as reads:
        drawn = loop(logits, "auto", 80)
    assert reads == []
    assert drawn.cpu().equal(expected)


@pytest.mark.parametrize("backend", ["cuda", "reference"])
@pytest.mark.parametrize("garbage", [-1, 500, 1057103872])
def test_an_illegal_id_that_was_appended_on_the_device_indexes_nothing(device, garbage, backend):
    logits, batch = gaussian(1, 500, device=device), SamplingBatch([PENALIZED], device=device)
    batch.append(sample(logits, batch).token_ids.fill_(garbage))
    expected = sample(logits, SamplingBatch([PENALIZED], device=device), 1).token_ids
    assert sample(logits, batch, backend=backend).token_ids.equal(expected)


def test_any_other_appended_tensor_is_checked(device):
    logits, batch = gaussian(1, 500, device=device), SamplingBatch([PENALIZED], device=device)
    batch.append(sample(logits, batch).token_ids * 0 + 500)
    with pytest.raises(ValueError, match="token id 500"):
        sample(logits, batch)


def test_a_row_that_a_replay_took_past_its_historys_room_gets_no_token(device):
    batch = SamplingBatch([PENALIZED, SamplingParams()], device=device)
    batch.output_lengths += GPU_HISTORY_ROOM + 1
    out = sample(gaussian(2, 500, device=device), batch)
    assert out.status.tolist() == [Status.UNWRITTEN, Status.OK]


def test_a_captured_history_refuses_to_move(device, monkeypatch):
    logits, batch = gaussian(1, 500, device=device), SamplingBatch([PENALIZED], device=device)
    out = sample(logits, batch)
    monkeypatch.setattr(cuda, "current_stream", lambda _: contextlib.nullcontext((0, True)))
    sample(logits, batch, out=out)
    with pytest.raises(ValueError, match="history is full"):
        for _ in range(GPU_HISTORY_ROOM + 1):
            batch.append(out.token_ids)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [50_257, 262_144])
def test_a_cuda_graph_replays_the_steps_of_a_plain_loop(size):
    logits = gaussian(4, size, device="cuda") * 4
    batch = SamplingBatch([PENALIZED] * 4, [[1, 2]] * 4, device="cuda")
    out, graph = sample(logits, batch, backend="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        batch.append(sample(logits, batch, backend="cuda", out=out).token_ids)
    for expected in loop(logits, "reference", 20):
        graph.replay()
        assert out.token_ids.equal(expected)
    logits[1, 7] = math.nan
    graph.replay()
    assert out.status.tolist() == [Status.OK, Status.BAD_LOGITS, Status.OK, Status.OK]


@pytest.mark.gpu
def test_a_call_follows_the_callers_stream_and_neither_waits_nor_allocates():
    source = gaussian(4, 5000, device="cuda")
    logits, positions = torch.zeros_like(source), torch.arange(4, device="cuda")
    batch = SamplingBatch([PENALIZED] * 4, device="cuda")
    expected = sample(source, batch, positions, backend="reference").token_ids
    out = sample(logits, batch, backend="cuda")
    torch.cuda.synchronize()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(2 * 10**9)  # a second or so, in cycles
        sample(logits.copy_(source), batch, positions, backend="cuda", out=out)
    assert not stream.query()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    stream.synchronize()
    assert out.token_ids.equal(expected)
