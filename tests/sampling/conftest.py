import dataclasses

import pytest
import torch

from engine.sampling import SamplingBatch, SamplingParams, Status, sample
from tests import backends


@pytest.fixture(params=["reference", *backends.NATIVE])
def backend(request, monkeypatch):
    yield from backends.use(request.param, monkeypatch)


@pytest.fixture(params=backends.NATIVE)
def native_backend(request, monkeypatch):
    yield from backends.use(request.param, monkeypatch)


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
