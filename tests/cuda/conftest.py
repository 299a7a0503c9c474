import pytest

from engine.modeling.forward_batch import STEP_SIZES, StepSize
from tests import fake_gpu

pytest.importorskip("triton")


@pytest.fixture
def fake(monkeypatch):
    """Interpreting is slow, so steps are small, and attention splits even a short text."""
    from engine.modeling.backends.cuda import kv_cache, tiles
    from tests.fake_gpu import kernels

    monkeypatch.setitem(STEP_SIZES, "cuda", StepSize(sequences=4, tokens=64, scored=16))
    for name, value in {"SPLITS": 2, "RUN_KEYS": 16, "SPLIT_TOKENS": 4}.items():
        monkeypatch.setattr(kv_cache, name, value)
    tile = tiles.attention_tile
    monkeypatch.setattr(tiles, "attention_tile", lambda *layer: tile(*layer)._replace(keys=16))
    with fake_gpu.installed() as gpu:
        kernels.install(monkeypatch, gpu)
        yield gpu


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """The fake GPU, or None on a real one."""
    return request.getfixturevalue("fake") if request.param == "fake" else None
