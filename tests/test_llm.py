"""The public interface: what it takes, and how a bad request fails."""

import numpy
import pytest
import torch

from engine import SamplingParams
from tests import tiny

SHORT = SamplingParams(seed=1, max_tokens=5, ignore_eos=True)
V = tiny.VOCAB_SIZE


def test_a_prompt_is_text_or_ids_alone_or_in_a_list(plain):
    token_ids = plain.tokenizer.encode("Hi")
    expected = plain.generate(["Hi"], SHORT)
    assert expected[0].prompt_token_ids == token_ids
    for form in [
        "Hi",
        token_ids,
        [token_ids],
        numpy.array(token_ids),
        torch.tensor(token_ids),
        torch.tensor([token_ids]),
    ]:
        assert plain.generate(form, SHORT) == expected
    assert plain.generate([]) == []


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        ([5, -1], {}, "prompt has token id -1"),
        ([5, V], {}, f"prompt has token id {V}"),
        ([5, 2**70], {}, f"prompt has token id {2**70}"),
        ([5, 1.5], {}, "whole number"),
        ([True], {}, "whole number"),
        (None, {}, "text or a list"),
        (b"Hi", {}, "text or a list"),
        ("\ud83d", {}, "not valid Unicode"),
        ("a" * 2000, {}, "too long: its 2001 tokens"),
        ("a" * 10**7, {}, "too long: 10,000,000 characters"),
        ("Hi", {"logit_bias": {V: 1}}, f"logit_bias has token id {V}"),
        ("Hi", {"allowed_token_ids": [5, V]}, f"allowed_token_ids has token id {V}"),
        ("Hi", {"banned_token_ids": [V]}, f"banned_token_ids has token id {V}"),
        ("Hi", {"stop_token_ids": [V]}, f"stop_token_ids has token id {V}"),
        ("Hi", {"allowed_token_ids": [5], "banned_token_ids": [5]}, "NO_CANDIDATE"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_fails_alone_with_its_cause(llm, prompt, settings, cause):
    params = [SHORT, SamplingParams(n=2, **settings), SHORT]
    before, bad, after = llm.generate(["Hi", prompt, "Hi"], params)
    assert cause in bad.error
    assert [output.finish_reason for output in bad.outputs] == ["error"] * 2
    assert [before] == [after] == llm.generate("Hi", SHORT)
    with pytest.raises(ValueError, match=cause):
        list(llm.stream(prompt, SamplingParams(**settings)))


@pytest.mark.parametrize("stranger", [{"prompt": "Hi", "role": "user"}, b"Hi", None])
def test_a_bare_value_of_another_type_is_one_bad_request(plain, stranger):
    (result,) = plain.generate(stranger)
    assert "text or a list of token ids" in result.error
    (result,) = plain.chat(stranger)
    assert "messages must be a list" in result.error


def test_a_bad_call_raises(plain, target):
    with pytest.raises(ValueError, match="n=1"):
        plain.stream("Hi", SamplingParams(n=2))
    with pytest.raises(ValueError, match="2 prompts, but 1"):
        plain.generate(["a", "b"], [SHORT])
    with pytest.raises(ValueError, match="max_batch_size"):
        tiny.load(target, max_batch_size=0)


def test_prompt_and_output_together_fit_the_context(target, draft):
    llm = tiny.load(target, draft_tokens=4, draft=draft, max_model_len=32)
    params = SamplingParams(max_tokens=None, ignore_eos=True)
    results = llm.generate([[5] * length for length in (20, 31, 32, 33)], params)
    assert llm.max_model_len == 32
    assert list(map(len, tiny.ids(results))) == [12, 1, 0, 0]
    assert [r.outputs[0].finish_reason for r in results] == ["length"] * 2 + ["error"] * 2


def test_an_empty_prompt_starts_from_bos(gpt2):
    results = gpt2.generate(["", []], SamplingParams(max_tokens=1))
    assert [(result.prompt_token_ids, result.error) for result in results] == [([50256], None)] * 2


def test_a_folder_with_no_tokenizer_and_no_bos_takes_ids_alone(tmp_path):
    llm = tiny.load(tiny.save(tiny.model(bos_token_id=None), tmp_path))
    ids, text, empty = llm.generate([[5], "Hi", []], SHORT)
    assert llm.tokenizer is None
    assert (ids.error, len(ids.outputs[0].token_ids), ids.outputs[0].text) == (None, 5, "")
    assert "no tokenizer" in text.error
    assert "no BOS" in empty.error
    assert "no tokenizer" in llm.generate([[5]], SamplingParams(stop="a"))[0].error


def test_results_are_equal_whatever_was_drafted(target):
    llm, params = tiny.load(target, draft="auto", draft_tokens=2), SHORT.changed({"seed": 1})
    first, again = (llm.generate("a", params)[0] for _ in range(2))
    assert first.outputs[0].accepted_tokens < again.outputs[0].accepted_tokens
    assert first == again


def test_stats_count_since_loading(target, draft):
    llm = tiny.load(target, draft_tokens=4, draft=draft)
    outputs = [llm.generate(prompt, SHORT)[0].outputs[0] for prompt in ("a", "b", "c")]
    assert (llm.stats.generated_tokens, llm.stats.illegal_ids) == (15, 0)
    assert llm.stats.drafted_tokens == sum(output.drafted_tokens for output in outputs) > 0
    assert llm.stats.accepted_tokens == sum(output.accepted_tokens for output in outputs) > 0
