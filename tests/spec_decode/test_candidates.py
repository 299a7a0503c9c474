"""verify: candidates accepts more than exact does, but only tokens that the target would keep."""

import pytest

from engine import SamplingParams
from tests import command, tiny

PARAMS = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, top_p=1.0, logprobs=0)


@pytest.mark.parametrize(("window", "accepts"), [(2, False), (3, True), (10**12, True)])
def test_the_third_likeliest_token_is_accepted_by_a_window_of_three(tmp_path, window, accepts):
    target = tiny.save(tiny.constant([0, 90, 80, 40]), tmp_path / "target")
    draft = tiny.save(tiny.constant([0, 0, 0, 90]), tmp_path / "draft")
    llm = tiny.load(target, draft=draft, verify="candidates", candidate_window=window)
    output = llm.generate([[0]], PARAMS)[0].outputs[0]
    assert output.token_ids == ([3, 3, 3, 3, 1] * 8 if accepts else [1] * 40)
    assert output.logprobs[0][output.token_ids[0]].rank == (3 if accepts else 1)


def test_it_accepts_more_than_exact_and_leaves_greedy_text_alone(target, draft, drafting, plain):
    lossy = tiny.load(target, draft=draft, draft_tokens=4, verify="candidates")
    ours, exact = (llm.generate([[5, 6]], PARAMS)[0].outputs[0] for llm in (lossy, drafting))
    assert ours.accepted_tokens > exact.accepted_tokens
    greedy = SamplingParams(temperature=0, max_tokens=40)
    assert tiny.ids(lossy.generate([[5, 6]], greedy)) == tiny.ids(plain.generate([[5, 6]], greedy))


@pytest.mark.parametrize("verify", ["exact", "candidates"])
def test_the_summary_says_when_the_text_is_lossy(capfd, target, draft, verify):
    flags = ["--model", target, "--draft", draft, "--verify", verify, "--max-tokens", 5]
    run = command.run(capfd, *flags, "--prompt", "Hi")
    assert (run.status, "lossy" in run.err) == (0, verify == "candidates")
