import gc
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch

from engine import LLM
from tests import emulator, tiny


def pytest_addoption(parser):
    parser.addoption("--need-gpu", action="store_true", help="fail GPU tests if there is no GPU")


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, which its children would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would visit all that the imports made


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports frozen objects as leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        (pytest.fail if item.config.getoption("need_gpu") else pytest.skip)("there is no GPU")
    if item.get_closest_marker("thousands_of_rows") and "emulator" in item.name:
        pytest.skip("too many rows for the emulator")


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Where the CUDA backend runs."""
    if request.param == "gpu":
        return "cuda"
    emulator.install(monkeypatch, "random")
    return "cpu"


@pytest.fixture(scope="session")
def known_answers():
    return json.loads((Path(__file__).parent / "known-answers.json").read_text())


@pytest.fixture(scope="session")
def gpt2():
    return tiny.load(tiny.GPT2)


@pytest.fixture(scope="session")
def gpt2_with_draft():
    return LLM(tiny.GPT2, draft=tiny.DISTILGPT2, draft_tokens=4, device="cpu")


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """The folder of a tiny Llama with a byte tokenizer and a chat template."""
    return tiny.save(tiny.model(), tmp_path_factory.mktemp("target"), tiny.byte_tokenizer())


@pytest.fixture
def folder(target, tmp_path):
    """A copy of `target` to change."""
    return shutil.copytree(target, tmp_path / "model")


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    """The folder of a model that agrees with `target` on some tokens, and not on others."""
    return tiny.save(tiny.blurred(tiny.model()), tmp_path_factory.mktemp("draft"))


@pytest.fixture(scope="session")
def plain(target):
    return tiny.load(target)


@pytest.fixture(scope="session")
def drafting(target, draft):
    return tiny.load(target, draft=draft, draft_tokens=4)


@pytest.fixture(scope="session")
def copying(target):
    return tiny.load(target, draft="ngram", draft_tokens=4)


@pytest.fixture(params=["plain", "drafting", "copying"])
def llm(request):
    return request.getfixturevalue(request.param)
