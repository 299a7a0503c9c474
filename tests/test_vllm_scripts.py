"""What a script that was written for vLLM relies on."""

import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine import LLM, SamplingParams, TokensPrompt
from tests import reciting, tiny

SHORT = SamplingParams(max_tokens=8, ignore_eos=True)


def test_a_seed_of_the_llm_repeats_its_requests_and_keeps_them_apart(target):
    def texts(seed):
        llm = tiny.load(target, seed=seed)
        results = llm.generate(["a", "a"], SHORT) + llm.generate("a", SHORT)
        again = llm.generate("a", SHORT.changed({"seed": results[1].seed}))
        assert tiny.ids(again) == tiny.ids(results[1:2])
        return [tuple(ids) for ids in tiny.ids(results)]

    assert texts(0) == texts(0)
    assert len({*texts(0), *texts(1), *texts(None), *texts(None)}) == 12


def test_results_have_vllms_fields(plain):
    params = SHORT.changed({"n": 2, "logprobs": 0, "seed": 1})
    ids = plain.get_tokenizer().encode("Hi")
    results = plain.generate(["Hi", {"prompt": "Hi"}, {"prompt_token_ids": ids}], params)
    assert [result.prompt for result in results] == ["Hi", "Hi", None]
    assert (
        results[0]
        == results[1]
        == results[2]
        == plain.generate({"prompt_token_ids": ids}, params)[0]
    )
    assert len({result.request_id for result in results}) == 3
    output = results[0].outputs[1]
    total = sum(
        at[token].logprob for token, at in zip(output.token_ids, output.logprobs, strict=True)
    )
    assert (output.index, output.cumulative_logprob) == (1, pytest.approx(total))
    assert (
        plain.chat(messages=reciting.CHAT, sampling_params=SHORT)[0].prompt
        == "<s>user: Hi<turn>assistant:"
    )
    assert "multi_modal_data" in plain.generate({"prompt": "a", "multi_modal_data": {}})[0].error


def test_settings_can_be_assigned_and_are_checked_then(folder):
    tiny.edit_config(folder, "generation_config.json", top_k=7, do_sample=True)
    llm = tiny.load(folder, max_model_len=-1)
    params = llm.get_default_sampling_params()
    first, params.max_tokens, params.ignore_eos = params.clone(), 3, True
    pieces = llm.stream(TokensPrompt(prompt_token_ids=[5]), params)
    for name, value in {"top_p": 2, "labels": ["a", "a"]}.items():
        with pytest.raises(ValueError, match=name):
            setattr(params, name, value)
    assert (params.top_k, params.top_p, first.ignore_eos) == (7, 1, False)
    assert len(llm.generate("a", params)[0].outputs[0].token_ids) == 3
    params.n = 2  # too late for the stream
    assert len([*pieces]) <= 3


def test_a_repr_is_short(plain):
    (result,) = plain.generate("a" * 500, SamplingParams(n=9, logprobs=5, max_tokens=100))
    assert len(repr(result)) < 500 and "and 8 more" in repr(result)


@pytest.mark.parametrize("name", ["gpt2", "gpt2_with_draft"])
def test_bad_words_are_those_of_transformers(request, name):
    llm, prompt = request.getfixturevalue(name), "The largest city in the United States is"
    words = ["the South", "where the city", "population"]
    banned = [llm.tokenizer.encode(space + word) for word in words for space in ("", " ")]
    params = SamplingParams(temperature=0, max_tokens=12)
    free, bound = llm.generate([prompt] * 2, [params, params.changed({"bad_words": words})])
    ids = torch.tensor([bound.prompt_token_ids])
    network = AutoModelForCausalLM.from_pretrained(tiny.GPT2)
    expected = network.generate(ids, bad_words_ids=banned, max_new_tokens=12, do_sample=False)
    assert bound.outputs[0].token_ids == expected[0, ids.shape[1] :].tolist()
    assert free.outputs[0].text != bound.outputs[0].text


def test_bad_words_hold_under_a_constraint_and_any_draft(llm, plain):
    params = SamplingParams(regex="[ab]{40}", bad_words=["aa", "bbb"], seed=2, n=4)
    results = llm.generate("abbabb", params)
    assert tiny.essence(results) == tiny.essence(plain.generate("abbabb", params))
    for output in results[0].outputs:
        assert len(output.text) == 40 and "aa" not in output.text and "bbb" not in output.text


def test_the_stop_string_can_stay_in_the_text(tmp_path):
    llm = reciting.load(tmp_path, "one, two<turn>three", reciting.tokenizer(["o, t"]))
    stops = [
        {"stop": ["e, ", "w"]},
        {"stop": "<turn>"},
        {"stop_token_ids": llm.tokenizer.encode("w")[1:]},
    ]
    for own, text in zip(stops, ["one, ", "one, two<turn>", "one, tw"], strict=True):
        params = SamplingParams(temperature=0, include_stop_str_in_output=True, **own)
        assert llm.chat(reciting.CHAT, params)[0].outputs[0].text == text
        assert "".join(llm.stream(reciting.CHAT, params)) == text


def test_a_pydantic_class_is_a_schema(plain):
    import pydantic  # here, since scripts/gpu-check reads this file where there may be none

    class Answer(pydantic.BaseModel):
        is_late: bool

    (result,) = plain.generate("a", SamplingParams(json_schema=Answer))
    assert Answer.model_validate_json(result.outputs[0].text).is_late in (True, False)
    with pytest.raises(ValueError, match="json_schema must be a JSON object"):
        SamplingParams(json_schema=dict)


def test_keywords_that_change_nothing_get_one_notice_and_remote_code_never_runs(folder):
    (folder / "remote.py").write_text("raise SystemExit('it ran')")
    tiny.edit_config(
        folder, auto_map={"AutoConfig": "remote.A", "AutoModelForCausalLM": "remote.B"}
    )
    keywords = {"gpu_memory_utilization": 0.9, "trust_remote_code": True, "quantization": None}
    with pytest.warns(RuntimeWarning) as notices:
        llm = LLM(model=folder, device="cpu", dtype="half", **keywords)
    (notice,) = notices
    assert all(name in str(notice.message) for name in keywords)
    with pytest.warns(RuntimeWarning, match="best_of"):
        assert SamplingParams(n=2, best_of=2, stop=None, bad_words=None) == SamplingParams(n=2)
    with pytest.warns(RuntimeWarning, match="lora_request"):
        assert llm.generate("a", SHORT, lora_request=None)[0].error is None


@pytest.mark.parametrize(
    ("call", "ours"),
    [
        (lambda llm: LLM("any", quantization="awq"), "set quantize"),
        (lambda llm: LLM("any", max_model_length=5), "did you mean max_model_len"),
        (lambda llm: SamplingParams(structured_outputs=object()), "json_schema"),
        (lambda llm: SamplingParams(thinking_token_budget=0), "thinking_budget"),
        (lambda llm: SamplingParams(max_token=4), "did you mean max_tokens"),
        (lambda llm: SamplingParams(best_of=4), "set n"),
        (lambda llm: llm.generate("a", lora_request=object()), "adapter"),
        (lambda llm: llm.generate(prompt_token_ids=[[5]]), '{"prompt_token_ids"'),
        (lambda llm: llm.chat(reciting.CHAT, lora_request=object()), "adapter"),
    ],
)
def test_any_other_keyword_is_refused_with_the_name_of_ours(plain, call, ours):
    with pytest.raises(TypeError, match=ours):
        call(plain)


@pytest.mark.parametrize(
    ("is_terminal", "use_tqdm", "is_shown"),
    [(True, None, True), (False, None, False), (True, False, False), (False, True, True)],
)
def test_a_bar_shows_on_a_terminal(plain, capsys, monkeypatch, is_terminal, use_tqdm, is_shown):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    plain.generate(["a", [-1], "b"], SHORT, use_tqdm=use_tqdm)
    out, err = capsys.readouterr()
    assert (out, "3/3" in err, bool(err)) == ("", is_shown, is_shown)


def test_a_sampling_option_in_the_wrong_place_is_sent_to_sampling_params(plain, target):
    with pytest.raises(TypeError, match="max_tokens goes in SamplingParams"):
        LLM(target, max_tokens=3)
    for method in (plain.chat, plain.stream):
        with pytest.raises(TypeError, match="temperature goes in SamplingParams"):
            method(reciting.CHAT, temperature=1)


def test_a_prompt_that_fills_the_cache_is_not_told_to_lower_max_tokens(target):
    llm = tiny.load(target, kv_cache_tokens=64)
    errors = [result.error for result in llm.generate([[5] * 60, [5] * 64], SHORT)]
    assert "lower max_tokens" in errors[0] and "shorten the prompt" in errors[1]
