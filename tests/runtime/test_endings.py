"""A text ends where it should, or says that it did not."""

import json
import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from engine import SamplingParams
from engine.text.stops import is_loop
from engine.text.turn_end import TurnEnd
from tests import tiny
from tests.command import run
from tests.tiny import END, TURN, edit_config

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = SamplingParams(seed=1, temperature=5, banned_token_ids=[END])
LONG_LIST = {"type": "array", "items": {"type": "boolean"}, "minItems": 40, "maxItems": 40}


def only(results):
    (result,) = results
    return result.outputs[0]


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """It always writes "a"."""
    tokenizer, logits = tiny.byte_tokenizer(), torch.zeros(tiny.VOCAB_SIZE)
    logits[tokenizer.convert_tokens_to_ids("a")] = 100
    return tiny.save(tiny.constant(logits), tmp_path_factory.mktemp("parrot"), tokenizer)


@pytest.mark.parametrize("token", [END, 7, 8, 9])
def test_the_end_tokens_of_all_of_a_models_files_count(folder, token):
    edit_config(folder, eos_token_id=7)
    edit_config(folder, "generation_config.json", eos_token_id=[8, 9])
    output = only(tiny.load(folder).chat(HI, SamplingParams(allowed_token_ids=[token])))
    assert (output.token_ids, output.finish_reason) == ([token], "stop")


def test_an_end_token_that_only_the_configs_class_implies_does_not_count(folder):
    settings = json.loads((folder / "config.json").read_text())
    del settings["eos_token_id"]  # for a Llama, Transformers then takes 2
    (folder / "config.json").write_text(json.dumps(settings))
    params = SamplingParams(allowed_token_ids=[TURN], max_tokens=3)
    assert only(tiny.load(folder).generate("Hi", params)).finish_reason == "length"


def test_only_a_plain_completion_has_128_tokens_by_default(target):
    llm = tiny.load(target, max_model_len=400)
    assert len(only(llm.generate("Hi", ENDLESS)).token_ids) == SamplingParams().max_tokens == 128
    assert len(only(llm.generate("Hi", replace(ENDLESS, min_tokens=150))).token_ids) == 150
    (chat,) = llm.chat(HI, ENDLESS)
    assert len(chat.prompt_token_ids + chat.outputs[0].token_ids) == 400
    assert len(only(llm.chat(HI, replace(ENDLESS, max_tokens=128))).token_ids) == 128
    assert (
        len(json.loads(only(llm.generate("Hi", replace(ENDLESS, json_schema=LONG_LIST))).text))
        == 40
    )


@pytest.mark.parametrize("options", [{}, {"draft": "ngram", "draft_tokens": 4}])
def test_the_cache_never_sets_a_length(target, plain, options):
    llm = tiny.load(target, kv_cache_tokens=64, **options)
    short = replace(ENDLESS, regex="[ab]{20}")
    ended, outgrown = llm.chat([HI, HI], [short, ENDLESS])
    assert tiny.essence([ended]) == tiny.essence(plain.chat(HI, short))
    assert "outgrew the cache of 64; raise kv_cache_tokens" in outgrown.error
    assert outgrown.outputs[0].finish_reason == "error"


@pytest.mark.parametrize("options", [{}, {"draft": "ngram", "draft_tokens": 7}])
@pytest.mark.parametrize(
    ("settings", "length", "reason"),
    [
        ({}, 272, "repetition"),
        ({"max_tokens": None}, 272, "repetition"),
        ({"min_tokens": 300}, 304, "repetition"),
        ({"max_tokens": 300}, 300, "length"),
        ({"max_tokens": 300, "stop_loops": True}, 272, "repetition"),
        ({"stop_loops": False}, 380, "length"),
    ],
)
def test_a_loop_ends_a_text_that_has_no_max_tokens(parrot, options, settings, length, reason):
    output = only(
        tiny.load(parrot, max_model_len=400, **options).chat(HI, SamplingParams(**settings))
    )
    assert (output.text, output.finish_reason) == ("a" * length, reason)


@pytest.mark.parametrize("period", [1, 7, 64, 200, 1024])
def test_a_loop_is_four_patterns_and_over_256_tokens_of_the_output(period):
    rng = random.Random(period)
    start, pattern = rng.sample(range(2000, 9000), 50), rng.sample(range(2000), period)
    output = start + pattern * (6000 // period)
    found = next(n for n in range(len(output)) if is_loop(pattern * 9 + output[:n], 9 * period))
    assert 0 <= found - len(start) - max(256 + period, 4 * period) < 16


@pytest.mark.parametrize(
    ("settings", "reason", "cause"),
    [
        (
            {"json_schema": LONG_LIST, "max_tokens": 10},
            "length",
            "max_tokens after 10 tokens; raise",
        ),
        ({"regex": "[a-z]{9},[a-z]", "stop": [","]}, "stop", "the stop string ','"),
        ({"regex": "a{390}b{99}", "stop_loops": False}, "length", "the context of 400"),
        ({"regex": "a{390}b"}, "repetition", "stop_loops"),
    ],
)
def test_a_constrained_text_that_is_cut_is_an_error(target, settings, reason, cause):
    (result,) = tiny.load(target, max_model_len=400).generate("Hi", SamplingParams(**settings))
    assert f"it was cut by {cause}" in result.error
    assert (result.outputs[0].finish_reason, bool(result.outputs[0].text)) == (reason, True)


@pytest.mark.parametrize(
    "settings",
    [
        {"regex": "a+", "max_tokens": 3, "min_tokens": 3},
        {"regex": "a(,a)?", "stop": [","], "min_tokens": 1},
    ],
)
def test_a_cut_text_that_is_a_whole_match_is_no_error(plain, settings):
    assert plain.generate("Hi", SamplingParams(ignore_eos=True, **settings))[0].error is None


def test_the_command_says_what_was_cut(capfd, parrot, tmp_path):
    call = ["--model", parrot, "--device", "cpu"]
    cut = [*call, "--json-schema", json.dumps(LONG_LIST), "--max-tokens", 10]
    done = run(capfd, *cut, "--prompt", "Hi", "--n", 2)
    assert (done.status, "error: the text does not match json_schema" in done.err) == (3, True)
    assert "2 cut by max_tokens" in done.err.splitlines()[-1]
    assert "1 cut in a loop" in run(capfd, *call, "--prompt", "Hi", "--chat").err

    (source := tmp_path / "in.jsonl").write_text(json.dumps({"messages": HI}))
    done = run(capfd, *cut, "--input", source)
    assert (done.status, "cut by max_tokens" in done.records[0]["error"]) == (3, True)
    assert "0 cut by max_tokens, 1 cut in a loop" in run(capfd, *call, "--input", source).err
    short = ["--input", source, "--max-model-len", 50]
    assert "0 cut by max_tokens, 1 cut by the context" in run(capfd, *call, *short).err

    source.write_text(json.dumps({"custom_id": "a", "body": {"messages": HI}}))
    for flags, tokens in [(cut, 10), (call, 272)]:
        done = run(capfd, *flags, "--input", source)
        response = done.records[0]["response"]
        assert (response["status_code"], "0 failed, 1 cut" in done.err) == (200, True)
        assert response["body"]["choices"][0]["finish_reason"] == "length"
        assert response["body"]["usage"]["completion_tokens"] == tokens


AUTHORS = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.01, "repetition_penalty": 1.5}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({}, AUTHORS),
        ({"repetition_penalty": 1}, AUTHORS | {"repetition_penalty": 1}),
        ({"temperature": 1}, {}),
        ({"top_k": 0}, {}),
        ({"top_p": 0.9}, {"top_p": 0.9}),
        ({"min_p": 0}, {}),
    ],
)
def test_the_generation_config_counts_unless_the_user_sets_the_draw(folder, plain, given, meant):
    edit_config(folder, "generation_config.json", **AUTHORS)
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
    expected = plain.generate("Hi", replace(params, **meant))
    assert tiny.load(folder).generate("Hi", replace(params, **given)) == expected


def test_the_summary_names_what_the_generation_config_gave(capfd, folder):
    edit_config(folder, "generation_config.json", temperature=0.6, top_k=20, top_p=1.0, min_p=None)
    call = ["--model", folder, "--device", "cpu", "--prompt", "Hi", "--max-tokens", 2]
    assert "generation config: temperature 0.6, top_k 20 |" in run(capfd, *call).err
    assert "generation config" not in run(capfd, *call, "--config", "full_distribution").err
    edit_config(folder, "generation_config.json", top_k=-5)
    with pytest.warns(RuntimeWarning, match="is not used: top_k must be"):
        assert run(capfd, *call).status == 0


def test_a_chat_ends_where_the_next_turn_opens_if_no_file_names_its_end(tmp_path):
    tokenizer, logits = tiny.byte_tokenizer(), torch.full([tiny.VOCAB_SIZE], -100.0)
    script = tokenizer.encode("a<turn>us!", add_special_tokens=False)  # the template has "user"
    logits[script] = -torch.arange(5.0)
    llm = tiny.load(tiny.save(tiny.constant(logits), tmp_path, tokenizer))
    params = SamplingParams(temperature=0, presence_penalty=9, max_tokens=5)
    output = only(llm.chat(HI, params))
    assert (output.text, output.finish_reason, "".join(llm.stream(HI, params))) == (
        "a",
        "stop",
        "a",
    )
    assert only(llm.chat(HI, replace(params, ignore_eos=True))).text == "aus!"
    within = replace(params, banned_token_ids=script[3:4], max_tokens=4)
    assert "".join(llm.stream(HI, within)) == "au!"


def test_blanks_and_a_repeated_marker_may_lie_between_two_turns():
    closes, opens, blank = 1, 2, 3
    advance = TurnEnd([closes, opens], frozenset([blank])).advance
    tokens = [blank, opens, closes, 9, closes, blank, closes, opens]
    assert [*accumulate(tokens, advance, initial=0)][1:] == [0, 0, 1, 0, 1, 1, 1, 2]
