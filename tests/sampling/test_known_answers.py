import ctypes
from types import SimpleNamespace

import pytest
import torch

from engine.sampling import SamplingBatch, SamplingParams, noise, sample
from engine.system import native
from tests import backends


@pytest.fixture(params=["reference", *native.BUILDS])
def host_backend(request, monkeypatch):
    yield from backends.use(request.param, monkeypatch)


@pytest.fixture
def parts(host_backend):
    """The backend's own Philox, exponential and noise. CUDA compiles the CPU's header."""
    if host_backend == "reference":
        return SimpleNamespace(
            philox=lambda counter, key: noise.philox(torch.tensor(counter).unbind(), key).tolist(),
            exponential=lambda bits: noise.exponential(torch.tensor(bits)).item(),
            noise=lambda key, at, token: noise.noise([key], torch.tensor([at]), 1000)[0, token],
        )
    functions = native.cpu_library().functions
    functions.tokenrace_exponential.restype = functions.tokenrace_noise.restype = ctypes.c_float

    def philox(counter, key):
        words = (ctypes.c_uint32 * 4)(*counter)
        functions.tokenrace_philox(words, ctypes.c_uint64(key[1] << 32 | key[0]))
        return list(words)

    return SimpleNamespace(
        philox=philox,
        exponential=lambda bits: functions.tokenrace_exponential(ctypes.c_uint32(bits)),
        noise=lambda key, at, token: functions.tokenrace_noise(ctypes.c_uint64(key), at, token),
    )


def test_philox_gives_the_known_words(parts, known_answers):
    for case in known_answers["philox"]:
        assert parts.philox(case["counter"], case["key"]) == case["output"]


def test_the_exponential_is_finite_and_positive_for_all_zeros_and_all_ones(parts, known_answers):
    assert {case["r"] for case in known_answers["exponential"]} >= {0, 2**32 - 1}
    for case in known_answers["exponential"]:
        assert parts.exponential(case["r"]) == pytest.approx(case["value"], rel=1e-6, abs=0)


def test_noise_has_the_known_values(parts, known_answers):
    for case in known_answers["noise"]:
        values = [float(parts.noise(case["seed"], case["position"], i)) for i in case["ids"]]
        assert values == pytest.approx(case["values"], rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_draws_are_the_known_tokens(backend, dtype, known_answers):
    logits = ((torch.arange(1000) * 7919 % 1009 // 16) / 8).to(dtype).expand(24, -1)
    for case in known_answers["draws"]["cases"]:
        settings = dict(case["settings"])
        prompt, output = settings.pop("prompt_ids", []), settings.pop("output_ids", [])
        params = SamplingParams(seed=known_answers["draws"]["seed"], **settings)
        batch = SamplingBatch([params] * 24, [prompt] * 24, [output] * 24)
        out = sample(logits, batch, torch.arange(24), backend=backend)
        assert out.token_ids.tolist() == case["token_ids"], case["settings"]


@pytest.mark.parametrize(
    ("seed", "position", "bits"), [(0, 1477427040, 0), (1, 4126510883, 2**32 - 1)]
)
def test_a_masked_token_never_wins_when_the_noise_bits_are_extreme(backend, seed, position, bits):
    assert noise.philox(torch.tensor([0, position, 0, 0]).unbind(), (seed, 0))[0] == bits
    # Row i has token i alone, so the first block's luckiest token is masked in all rows but one.
    logits = torch.full((65, 65), -torch.inf).fill_diagonal_(0)
    batch = SamplingBatch([SamplingParams(seed=seed)] * 65)
    assert sample(logits, batch, position, backend=backend).token_ids.tolist() == list(range(65))
