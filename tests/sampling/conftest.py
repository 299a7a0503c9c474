import dataclasses

import pytest
import torch

from engine import native
from engine.sampling import SamplingBatch, SamplingParams, Status, sample


def _use(name, monkeypatch):
    if name != "reference":
        if name not in native.supported_instruction_sets():
            pytest.skip(f"this processor does not run {name}")
        monkeypatch.setenv(native.OVERRIDE, name)
        native.cpu_library.cache_clear()
        assert native.cpu_library().instruction_set == name
    yield "reference" if name == "reference" else "cpu"
    native.cpu_library.cache_clear()


@pytest.fixture(params=["reference", *native.INSTRUCTION_SETS])
def backend(request, monkeypatch):
    yield from _use(request.param, monkeypatch)


@pytest.fixture(params=native.INSTRUCTION_SETS)
def native_backend(request, monkeypatch):
    yield from _use(request.param, monkeypatch)


@pytest.fixture
def draws(backend):
    """Draws from one row of logits at `count` positions."""

    def draw(logits, count=300, **settings):
        params = dataclasses.replace(SamplingParams(seed=1), **settings)
        rows = torch.as_tensor(logits)[None].expand(count, -1)
        out = sample(rows, SamplingBatch([params] * count), torch.arange(count), backend=backend)
        assert (out.status == Status.OK).all()
        return out.token_ids.tolist()

    return draw
