import pytest

from engine.errors import InputError
from engine.text.prompts import PromptEncoder
from tests import tiny


def test_a_huge_prompt_is_refused_from_its_start_and_one_that_just_fits_is_not(monkeypatch):
    tokenizer, lengths = tiny.byte_tokenizer(), []
    encoder, encode = PromptEncoder(tokenizer, None, 200_002), tokenizer.encode
    assert len(encoder.encode("a" * 200_000)) == 200_001

    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **how: lengths.append(len(text)) or encode(text, **how)
    )
    with pytest.raises(InputError, match="1,000,000 characters cannot fit"):
        encoder.encode("好" * 10**6)
    assert 0 < sum(lengths) < 200_000
