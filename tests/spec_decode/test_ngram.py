"""draft: ngram copies from the prompt and the output."""

import random

import pytest

from engine import SamplingParams
from engine.spec_decode.ngram import SIZES, NgramIndex
from tests import tiny


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("abcd", ""),
        ("abcdXa", "bcdX"),
        ("ab1ab2ab", "2ab2"),  # the latest place
        ("xab1ab2xab", "1ab2"),  # but first the longest match
        ("aa", "aaaa"),
    ],
)
def test_the_draft_is_what_followed_the_longest_and_latest_match(text, expected):
    assert bytes(NgramIndex(list(text.encode())).continuation(4)).decode() == expected


def test_a_growing_index_finds_what_a_search_of_the_whole_text_finds():
    rng, text = random.Random(0), []
    index = NgramIndex(text)
    for _ in range(150):
        text += rng.choice([rng.choices(range(4), k=rng.randint(1, 3)), text[5:25] or [9]])
        matches = [
            (size, end)
            for size in SIZES
            for end in range(size, len(text))
            if text[end - size : end] == text[-size:]
        ]
        assert index.match() == index.match() == max(matches, default=(0, 0))


def test_a_text_with_no_match_is_fed_one_token_a_step(tmp_path):
    llm = tiny.load(
        tiny.save(tiny.constant(range(20), eos_token_id=None), tmp_path),
        draft="ngram",
        draft_tokens=4,
    )
    calls = tiny.embedded(llm)
    llm.generate([[0]], SamplingParams(temperature=0, presence_penalty=100, max_tokens=5))
    assert calls == [[0], [19], [18], [17], [16]]


def test_each_row_is_penalized_for_the_copied_tokens_before_it(tmp_path):
    target = tiny.save(tiny.constant([3, 2.5, 0.2], eos_token_id=None), tmp_path)
    llm = tiny.load(target, draft="ngram", draft_tokens=7)
    expected = [0, 1, 0, 1, 0, 1, 2, 0]
    params = SamplingParams(temperature=0, frequency_penalty=1, max_tokens=8)
    calls = tiny.embedded(llm)
    assert tiny.ids(llm.generate([[2, 2, *expected, 2, 2]], params)) == [expected]
    assert calls[0][12:15] == expected[:3]


def test_a_copied_candidate_wins_under_lossy_verification(tmp_path):
    target = tiny.save(tiny.constant([0, 90, 80, 40], eos_token_id=None), tmp_path)
    llm = tiny.load(target, draft="ngram", draft_tokens=3, verify="candidates", candidate_window=3)
    results = llm.generate([[3, 3], [0, 0], [2]], SamplingParams(seed=1, max_tokens=4))
    assert tiny.ids(results) == [[3, 3, 3, 1], [1] * 4, [1] * 4]


def test_a_folder_named_ngram_is_reached_by_its_path(target, tmp_path, monkeypatch):
    tiny.save(tiny.model(), tmp_path / "ngram")
    monkeypatch.chdir(tmp_path)
    for name, drafted in [("ngram", 0), ("./ngram", 1), (tmp_path.joinpath("ngram"), 1)]:
        llm = tiny.load(target, draft=name, draft_tokens=1)
        llm.generate([[5]], SamplingParams(seed=1, max_tokens=2, ignore_eos=True))
        assert llm.stats.drafted_tokens == drafted
