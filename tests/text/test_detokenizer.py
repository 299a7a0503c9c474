import random

import pytest
from transformers import AutoTokenizer

from engine import SamplingParams
from engine.text.detokenizer import Detokenizer, Vocabulary
from tests import tiny


@pytest.fixture(scope="module", params=["gpt2", "bytes", "sentencepiece"])
def tokenizer(request):
    if request.param == "gpt2":
        return AutoTokenizer.from_pretrained(tiny.GPT2)
    return tiny.byte_tokenizer() if request.param == "bytes" else tiny.sentencepiece_tokenizer()


def pieces(tokenizer, prompt, output, skip_special=True):
    detokenizer = Detokenizer(Vocabulary(tokenizer), prompt, skip_special)
    return [*map(detokenizer.push, output), detokenizer.flush()]


@pytest.mark.parametrize(
    "text", ["a😀😀 b", "a  b , a 's .\n\n b", "日本語のテキストはとても長いです b語"]
)
def test_pieces_complete_the_prompt_wherever_it_is_cut(tokenizer, text):
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    for cut in range(1, len(token_ids)):
        starts = (tokenizer.decode(token_ids[:end]) for end in range(cut, -1, -1))
        whole_characters = next(start for start in starts if text.startswith(start))
        added = "".join(pieces(tokenizer, token_ids[:cut], token_ids[cut:]))
        assert whole_characters + added == text


def test_a_broken_character_at_the_prompts_end_is_not_repeated(tokenizer):
    prompt = tokenizer.encode("a\ufffd", add_special_tokens=False)
    output = tokenizer.encode("a b", add_special_tokens=False)
    assert "".join(pieces(tokenizer, prompt, output)).strip() == "a b"
    assert pieces(tokenizer, prompt, []) == [""]


def test_only_an_unfinished_character_is_held_back():
    tokenizer = AutoTokenizer.from_pretrained(tiny.GPT2)
    token_ids = tokenizer.encode(" 😀!")
    assert len(token_ids) == 3  # the space shares a token with the emoji's first bytes
    assert pieces(tokenizer, [0], token_ids) == [" ", "😀", "!", ""]


def test_random_bytes_join_to_the_one_shot_decode():
    tokenizer, rng = tiny.byte_tokenizer(), random.Random(0)
    for _ in range(200):
        output = rng.choices(range(tiny.VOCAB_SIZE), k=30)
        expected = tokenizer.decode(output, skip_special_tokens=True)
        assert "".join(pieces(tokenizer, [70], output)) == expected


def test_a_leading_space_survives_the_prompts_end_and_skipped_tokens():
    tokenizer = tiny.sentencepiece_tokenizer()
    word = tokenizer.convert_tokens_to_ids("▁b")
    prompt, output = [word] + [tiny.TURN] * 30, [word, tiny.TURN, word]
    assert "".join(pieces(tokenizer, prompt, output)) == " b b"
    assert "".join(pieces(tokenizer, prompt, output, skip_special=False)) == " b<turn> b"
    assert Vocabulary(tokenizer).spell(word) == " b"


def test_the_bytes_of_a_texts_tokens_join_to_its_utf8(tokenizer):
    text = "b a " + "".join(map(chr, range(0x800))) + "\ufffd 語 🙂"
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    joined = b"".join(map(Vocabulary(tokenizer).token_bytes, ids))
    assert joined.removeprefix(b" ") == text.encode()  # SentencePiece puts a space first


def test_the_engine_keeps_a_sentencepiece_space(tmp_path):
    tokenizer = tiny.sentencepiece_tokenizer()
    llm = tiny.load(tiny.save(tiny.model(vocab_size=len(tokenizer)), tmp_path, tokenizer))
    params = SamplingParams(allowed_token_ids=tokenizer.encode("b")[1:], max_tokens=2)
    assert list(llm.stream("a", params)) == [" b", " b"]
    assert llm.generate("a", params)[0].outputs[0].text == " b b"


def test_a_stream_joins_to_the_text_of_generate(llm):
    for seed in range(10):
        params = SamplingParams(seed=seed, max_tokens=40, stop=["ab", "q"])
        assert "".join(llm.stream("Hi", params)) == llm.generate("Hi", params)[0].outputs[0].text


def test_a_run_of_broken_characters_takes_work_in_proportion(tokenizer, monkeypatch):
    (byte, *_) = tokenizer.encode("語", add_special_tokens=False)[-1:]
    decode, work = tokenizer.decode, []
    assert decode([byte]) == "\ufffd"
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, **how: work.append(len(ids)) or decode(ids, **how)
    )
    totals = []
    for count in (500, 5000):
        assert "".join(pieces(tokenizer, [], [byte] * count)) == "\ufffd" * count
        totals.append(sum(work) - sum(totals))
    assert totals[1] < 10.5 * totals[0]


def test_long_runs_of_broken_and_split_characters_join_to_the_one_shot_decode():
    tokenizer, rng = AutoTokenizer.from_pretrained(tiny.GPT2), random.Random(0)
    parts = [
        token for token in range(len(tokenizer)) if tokenizer.decode([token]).endswith("\ufffd")
    ]
    for _ in range(30):
        output = rng.choices(parts, k=150)
        assert "".join(pieces(tokenizer, [70], output)) == tokenizer.decode(output)
