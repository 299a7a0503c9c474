import json
from pathlib import Path

import pytest

from engine import LLM
from tests import tiny


@pytest.fixture(scope="session")
def known_answers():
    return json.loads((Path(__file__).parent / "known-answers.json").read_text())


@pytest.fixture(scope="session")
def gpt2():
    return LLM(tiny.GPT2, device="cpu")


@pytest.fixture(scope="session")
def gpt2_with_draft():
    return LLM(tiny.GPT2, draft=tiny.DISTILGPT2, device="cpu")


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """The folder of a tiny Llama with a byte tokenizer and a chat template."""
    return tiny.save(tiny.model(), tmp_path_factory.mktemp("target"), tiny.byte_tokenizer())


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    """The folder of a model that agrees with `target` on some tokens, and not on others."""
    return tiny.save(tiny.blurred(tiny.model()), tmp_path_factory.mktemp("draft"))


@pytest.fixture(scope="session")
def plain(target):
    return tiny.load(target)


@pytest.fixture(scope="session")
def drafting(target, draft):
    return tiny.load(target, draft=draft)


@pytest.fixture(params=["plain", "drafting"])
def llm(request):
    return request.getfixturevalue(request.param)
