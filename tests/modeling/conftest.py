import pytest

from engine.system import native
from tests import backends


@pytest.fixture(params=native.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    yield from backends.use(request.param, monkeypatch)
