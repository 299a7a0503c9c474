"""The emulator catches what it is there to catch, and the kernel is clean under the sanitizers."""

import ctypes
import os
import signal
import sys

import pytest
import torch

from engine.sampling import SamplingBatch, SamplingParams, cuda, sample
from tests import backends, emulator
from tests.native_builds import ROOT, run_sanitized

BARRIERS = [
    f"csrc/sampler/cuda/{file.name}:{number}"
    for file in sorted((ROOT / "csrc/sampler/cuda").iterdir())
    for number, line in enumerate(file.read_text().splitlines(), 1)
    if "__syncthreads()" in line
]


@pytest.fixture(scope="module")
def call():
    """Rows that go through every phase of the kernel, and the reference's tokens for them."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(8, 13_000, generator=generator)
    settings = {"top_p": 0.8, "repetition_penalty": 2, "frequency_penalty": -1}
    prompts, outputs = torch.randint(13_000, (2, 8, 2000), generator=generator)
    params = [SamplingParams(seed=i, top_k=(30, 150, 1)[i % 3], **settings) for i in range(8)]
    batch = SamplingBatch(params, prompts, outputs)
    return logits, batch, sample(logits, batch, backend="reference").token_ids.tolist()


def is_right_in_a_child(logits, batch, expected):
    """A kernel that lacks a barrier may also crash or hang."""
    if (child := os.fork()) == 0:
        try:
            signal.alarm(10)
            torch.set_num_threads(1)  # the parent's pool is gone
            os._exit(sample(logits, batch, backend="cuda").token_ids.tolist() != expected)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("barrier", ["", *BARRIERS])
def test_the_kernel_is_right_with_all_its_barriers_and_wrong_without_any_one(
    monkeypatch, call, barrier
):
    assert BARRIERS
    emulator.install(monkeypatch, "forward")
    monkeypatch.setattr(cuda, "why_unusable", lambda device: None)
    outcomes = []
    for order in emulator.ORDERS:
        emulator.configure(order, barrier)
        outcomes.append(is_right_in_a_child(*call))
    assert all(outcomes) == (barrier == "")


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        (0, "a barrier cannot complete"),
        (1, "a warp waits at both"),
        (2, "leaves out a lane"),
        (3, "misaligned"),
        (4, "invalid argument"),
    ],
)
def test_what_a_gpu_would_hang_on_or_refuse_fails_the_launch(mistake, fault):
    launch = ctypes.CDLL(emulator.build("tests/emulator/mistakes.cu")).launch_with
    launch.restype = ctypes.c_char_p
    assert fault in launch(mistake).decode()
    assert launch(-1) is None


def test_the_copies_that_a_real_gpu_gets_keep_their_layout(monkeypatch):
    emulator.install(monkeypatch, "forward")
    monkeypatch.setattr(cuda, "sample_rows", backends.on_device(cuda.sample_rows, "cpu"))
    logits = torch.randn(9, 300, generator=torch.Generator().manual_seed(0))[1::2, 3::2]
    batch = SamplingBatch([SamplingParams(seed=1, presence_penalty=-3)] * 4, None, [[7, 9]] * 4)
    expected = sample(logits, batch, backend="reference").token_ids
    assert sample(logits, batch, backend="cuda").token_ids.equal(expected)


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="preloads ASan's runtime")
def test_the_contract_holds_under_asan_and_ubsan():
    emulator.build(sanitize=True)
    names = ("adjustments", "agreement", "candidates", "cuda", "filters", "known_answers", "sample")
    files = (f"tests/sampling/test_{name}.py" for name in names)
    chosen = "emulator-random or (test_cuda.py and emulator)"
    run = run_sanitized("-m", "pytest", "-qsx", "-m", "", "-k", chosen, *files)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="preloads ASan's runtime")
def test_asan_sees_a_write_one_byte_past_shared_memory():
    path = emulator.build("tests/emulator/mistakes.cu", sanitize=True)
    run = run_sanitized("-c", f"import ctypes; ctypes.CDLL({path!r}).launch_with(5)")
    assert "heap-buffer-overflow" in run.stderr
