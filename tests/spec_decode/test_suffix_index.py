import os
import random
import weakref
from collections import Counter
from itertools import pairwise

import pytest

from engine.spec_decode.suffix_index import MAX_CAPACITY, MAX_DRAFT, SuffixIndex
from engine.system import native


def add(index, token_ids):
    text = index.text()
    index.extend(text, list(token_ids))
    return text


def drafted(*texts, most=8, capacity=4096):
    """For the last of the texts."""
    index = SuffixIndex(capacity)
    return index.draft([add(index, each) for each in texts][-1], most)[0]


def span(start, count):
    return list(range(start, start + count))


@pytest.mark.parametrize("token_ids", [[], [0], [1, 2, 3]])
def test_nothing_is_drafted_without_a_match(token_ids):
    assert drafted([7, 8, 9], token_ids) == []


def test_a_text_copies_from_itself():
    assert drafted([1, 2, 3, 4, 5, 6, 9, 1, 2, 3, 4], most=3) == [5, 6, 9]


def test_a_copy_of_another_text_stops_at_its_end():
    assert drafted([1, 2, 3, 4, 5, 6], [7, 8], [1, 2, 3, 4]) == [5, 6]


@pytest.mark.parametrize("loop", [[0], [1, 2], [1, 2, 3]])
def test_a_loop_goes_on_copying_itself(loop):
    assert drafted(loop * 20, most=12) == (loop * 12)[:12]


@pytest.mark.parametrize("most", [-1, 0, 1, 64, 1000])
def test_a_draft_is_no_longer_than_asked(most):
    assert len(drafted([5] * 100, most=most)) == max(0, min(most, MAX_DRAFT))


def test_the_most_frequent_continuation_beats_the_latest():
    assert drafted([1, 2, 3], [1, 2, 3], [1, 2, 3], [1, 2, 4], [1, 2]) == [3]


def test_a_long_match_beats_several_short_ones():
    assert drafted([1, 2, 3, 4, 5, 6], [7, 5, 9], [8, 5, 9], [1, 2, 3, 4, 5]) == [6]


def test_a_copy_goes_on_past_a_changed_token():
    before = span(100, 12)
    assert drafted([*before, 1, 2, 3], [*span(200, 12), 5, 2, 4], [*before, 9, 2]) == [3]


def drafted_in_a_reply(prompt, reply, most):
    return drafted([*prompt, 999, *reply], most=most)


def test_a_copy_resumes_at_the_nearest_place():
    start = span(100, 20)
    # The 2 that follows the deleted 6 outvotes four later ones.
    prompt = [*start, 6, 2, 3, 4, *[7, 2, 5] * 4]
    assert drafted_in_a_reply(prompt, [*start, 2], most=2) == [3, 4]


@pytest.mark.parametrize(("old", "new"), [([1], [2]), ([1], [2, 3]), ([1, 4, 5], [2])])
def test_an_edit_is_repeated_and_the_copy_goes_on(old, new):
    a, b, c = span(100, 20), span(200, 10), span(300, 3)
    reply = [*a, *new, *b[:-1]]
    wanted = [b[-1], *new, *c]
    assert drafted_in_a_reply([*a, *old, *b, *old, *c], reply, len(wanted)) == wanted


def test_an_edit_is_dropped_once_its_token_is_kept():
    a, b, c = span(100, 20), span(200, 10), span(300, 10)
    assert drafted_in_a_reply([*a, 1, *b, 1, *c, 1, 7], [*a, 2, *b, 1, *c], most=2) == [1, 7]


def test_a_draft_passes_from_one_text_to_another():
    name, keys = span(10, 8), span(50, 4)
    row = [*span(30, 8), name[-1], *keys]
    assert drafted(name, row, name[:-1], most=3) == [name[-1], *keys[:2]]


def test_other_texts_do_not_crowd_out_a_prompt():
    index = SuffixIndex()
    text = add(index, [1, 2, 3, 4])
    for other in range(1000):
        add(index, [2, 100 + other])
    index.extend(text, [1, 2, 3, 4, 1, 2])
    assert index.draft(text, 1)[0] == [3]


def test_a_batch_in_step_drafts_from_an_earlier_row():
    index, row = SuffixIndex(), span(1, 12)
    add(index, row)
    texts = [index.text() for _ in range(1024)]
    for length in range(1, 9):
        for text in texts:
            index.extend(text, row[:length])
    assert all(index.draft(text, 4)[0] == row[8:] for text in texts)


def test_copies_of_a_long_prompt_push_nothing_out():
    index, prompt = SuffixIndex(1 << 16), span(1000, 8000)
    first = add(index, [1, 2, 3, 4, 5])
    samples = [add(index, prompt) for _ in range(100)]
    index.extend(first, [1, 2, 3, 4, 5, 1, 2, 3])
    assert index.draft(first, 2)[0] == [4, 5]
    for text in samples:
        index.extend(text, prompt + prompt[:20])
        assert index.draft(text, 4)[0] == prompt[20:24]


def test_a_shared_prompt_is_added_again_before_it_is_forgotten():
    index, prompt = SuffixIndex(4096), span(1000, 600)
    for row in range(100):
        token_ids = prompt + span(10_000 + 300 * row, 300) + prompt[:20]
        assert index.draft(add(index, token_ids), 2)[0] == prompt[20:22]


def test_the_oldest_tokens_are_forgotten():
    old, filler = [1, 2, 3, 4], span(100, 64)
    assert drafted(old, filler[:40], old[:3], capacity=64) == [4]
    assert drafted(old, filler, old[:3], capacity=64) == []


def test_a_text_longer_than_the_ring_drafts_from_its_end():
    token_ids = span(1, 1000)
    assert drafted(token_ids + token_ids[-30:-20], most=3, capacity=64) == token_ids[-20:-17]


def test_a_text_outlives_its_tail():
    index = SuffixIndex(16)
    text = add(index, [1, 2])
    add(index, [*span(100, 40), 1, 2, 3, 4, 5])
    index.extend(text, [1, 2, 3])
    assert index.draft(text, 2)[0] == [4, 5]


def fingerprint(token):
    """The 4 bits by which the index compares earlier tokens."""
    x = (token + 1) * 0x9E3779B97F4A7C15 % 2**64
    return (x ^ x >> 32) * 0xD6E8FEB86659FD93 % 2**64 >> 60


def votes_by_brute_force(lists, own):
    def history(token_ids):
        return ([fingerprint(token) for token in reversed(token_ids)] + [0] * 16)[:16]

    votes = Counter()
    for token_ids in lists:
        for end in range(1, len(token_ids)):
            if token_ids[end - 1] == own[-1]:
                same = [a == b for a, b in zip(history(token_ids[:end]), history(own), strict=True)]
                match = [*same, False].index(False)
                votes[token_ids[end]] += match * sum(same) * (2 if token_ids is own else 1)
    return votes


def test_the_first_token_wins_the_vote_of_every_earlier_place():
    rng, checked = random.Random(0), 0
    for _ in range(200):
        index = SuffixIndex(4096)
        # A token comes up 8 times at most, so no search is cut short.
        phrases = [rng.sample(range(4 * at, 4 * at + 4), 3) for at in range(4)] * 8
        rng.shuffle(phrases)
        texts = [(index.text(), []) for _ in range(3)]
        for phrase in phrases:
            text, token_ids = rng.choice(texts)
            token_ids += phrase[: rng.randint(1, 3)]
            index.extend(text, token_ids)
        votes = votes_by_brute_force([each for _, each in texts], token_ids)
        for token in index.draft(text, 1)[0]:
            assert votes[token] == max(votes.values())
            checked += 1
    assert checked > 150


@pytest.mark.parametrize("capacity", [1, 2, 7, 64, 512])
def test_each_drafted_token_was_put_in_and_may_follow_the_one_before_it(capacity):
    rng, index = random.Random(capacity), SuffixIndex(capacity)
    vocabulary = [2**31, *rng.sample(range(1, 2**31), 11)]
    # Either token of a pair may follow either of the pair before, so a repeated edit fits too.
    pairs = [vocabulary[at : at + 2] for at in range(0, 12, 2)]
    followers = {t: rng.sample(b, 2) for a, b in pairwise([*pairs, pairs[0]]) for t in a}
    texts, seen = [(index.text(), [token]) for token in vocabulary], set()
    for _ in range(2000):
        text, token_ids = rng.choice(texts)
        for _ in range(rng.choice([0, 1, 1, 1, 3, 40])):
            token_ids.append(rng.choices(followers[token_ids[-1]], [9, 1])[0])
        seen.update(token_ids)
        index.extend(text, token_ids)
        draft, chances = index.draft(text, MAX_DRAFT)
        assert seen.issuperset(draft)
        assert all(b in followers[a] for a, b in pairwise([token_ids[-1], *draft]))
        assert len(chances) == len(draft)
        assert all(a >= b > 0.079 for a, b in pairwise([1, *chances]))


def promised_and_right(index, rng, fidelity):
    """Over rows that follow one template, each token with the chance `fidelity`."""
    promised = right = 0
    for _ in range(60):
        row = [x if rng.random() < fidelity else rng.randrange(100, 10**6) for x in range(100)]
        text, length = index.text(), 1
        while length < len(row):
            index.extend(text, row[:length])
            draft, chances = index.draft(text, 8)
            hits = [a == b for a, b in zip(draft, row[length:], strict=False)]
            accepted = [*hits, False].index(False)
            promised += sum(chances)
            right += accepted
            length += accepted + 1
    return promised, right


def test_the_chances_follow_the_work():
    rng, index = random.Random(0), SuffixIndex()
    for fidelity in (0.95, 0.5, 0.8, 0.3, 1):
        promised_and_right(index, rng, fidelity)
        promised, right = promised_and_right(index, rng, fidelity)
        assert promised == pytest.approx(right, rel=0.2)


def test_drafts_stop_where_they_miss_and_come_back_where_they_would_hit():
    index = SuffixIndex()

    def row(start, hit):
        token_ids = [start, start + 1, start]
        text = add(index, token_ids)
        draft, _ = index.draft(text, 1)
        index.extend(text, [*token_ids, start + (1 if hit else 2)])
        return draft

    assert not [row(start, hit=False) for start in range(0, 3000, 3)][-1]
    assert [row(start, hit=True) for start in range(3000, 3300, 3)][-1]


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_process_writes_to_its_own_copy():
    index = SuffixIndex()
    add(index, [1, 2, 3])
    if not (child := os.fork()):
        try:
            add(index, [4, 5, 6])
            os._exit(index.draft(add(index, [1, 2]), 1)[0][0])
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert index.draft(add(index, [4, 5]), 1) == ([], [])


def test_a_text_does_not_keep_its_index_alive():
    index = SuffixIndex()
    text, alive = add(index, [1, 2, 3]), weakref.ref(index)
    del index
    assert text.length == 3 and alive() is None


@pytest.mark.parametrize("capacity", [0, MAX_CAPACITY + 1])
def test_a_capacity_out_of_range_is_refused(capacity):
    with pytest.raises(ValueError, match="capacity must be"):
        SuffixIndex(capacity)


def test_a_missing_library_is_unavailable(monkeypatch):
    native.lookup_library.cache_clear()
    monkeypatch.setattr(native.importlib.metadata, "distributions", lambda name: [])
    with pytest.raises(native.UnavailableError, match="the lookup library is not built"):
        SuffixIndex()
