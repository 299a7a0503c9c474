"""What a constrained text may hold, and how it meets the other options."""

import json
import re

import pytest
import torch
from tokenizers import normalizers

from engine import SamplingParams
from engine.structured import compiler
from tests import tiny
from tests.command import run
from tests.structured.constraints import CONSTRAINTS, TICKET, assert_fits


def only(llm, prompt="Hi", **settings):
    (result,) = llm.generate([prompt], SamplingParams(**{"seed": 0} | settings))
    return result.outputs[0]


def ids_of(llm, text):
    return llm.tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("form", CONSTRAINTS, ids=lambda form: next(iter(form)))
def test_generate_chat_stream_and_the_command_obey_a_form(plain, target, form, capfd):
    params = SamplingParams(seed=1, max_tokens=300, **form)
    results = plain.generate("Hi", params)
    assert_fits(results + plain.chat([{"role": "user", "content": "Hi"}], params), **form)
    text = results[0].outputs[0].text
    assert "".join(plain.stream("Hi", params)) == text
    ((name, value),) = form.items()
    values = {dict: [json.dumps(value)], str: [value], list: value}[type(value)]
    call = ["--model", target, "--device", "cpu", "--prompt", "Hi", "--seed", 1]
    flag = "--" + name.replace("_", "-")
    assert run(capfd, *call, "--max-tokens", 300, flag, *values).out == text


def test_gpt2_writes_a_ticket_as_json_dumps_would_in_its_own_tokens(gpt2):
    params = SamplingParams(seed=1, n=3, json_schema=TICKET)
    (result,) = results = gpt2.generate("A ticket:\n", params)
    assert_fits(results, TICKET)
    for output in result.outputs:
        assert output.text == json.dumps(json.loads(output.text), ensure_ascii=False)
        assert set(ids_of(gpt2, '"priority"')[1:-1]) <= set(output.token_ids)


def test_any_object_is_a_schema(plain):
    closers = dict.fromkeys(ids_of(plain, '"}]'), 4)
    params = SamplingParams(seed=1, n=20, json_schema={"type": "object"}, logit_bias=closers)
    assert_fits(plain.generate("Hi", params), {"type": "object"})


def test_choices_are_drawn_as_the_model_weighs_them(tmp_path):
    tokenizer, logits = tiny.byte_tokenizer(), torch.zeros(tiny.VOCAB_SIZE)
    logits[tokenizer.convert_tokens_to_ids("a")] = torch.tensor(3.0).log()
    llm = tiny.load(tiny.save(tiny.constant(logits), tmp_path, tokenizer))
    (result,) = llm.generate("x", SamplingParams(seed=0, n=800, choices=["a", "b"]))
    assert sum(each.text == "a" for each in result.outputs) == pytest.approx(600, abs=40)


MARKUP = ['"a" | "b"', "/a+/", "a\nstart: /b/", "\\", "\\n", "%json {}", "<[1]>", "\0\x7f\u2028\r"]
MARKUP += ["<turn>", "a</s>b", " a", "  b ", "\ufffd", "e\u0301", "🙂"]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "normalizing"])
def test_a_choice_or_literal_comes_out_exactly_and_never_as_a_special_token(kind, tmp_path):
    tokenizer = tiny.sentencepiece_tokenizer() if kind == "sentencepiece" else tiny.byte_tokenizer()
    if kind == "normalizing":
        tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    llm = tiny.load(tiny.save(tiny.model(vocab_size=len(tokenizer)), tmp_path, tokenizer))
    for prompt in ("", "a"):
        for text in MARKUP:
            for form in ({"choices": [text]}, {"regex": re.escape(text)}):
                output = only(llm, prompt, **form)
                assert (output.text, output.finish_reason) == (text, "stop")
                assert min(output.token_ids) > tiny.TURN
            assert json.loads(only(llm, prompt, json_schema={"const": text}).text) == text


def test_a_regex_has_ascii_digits_and_word_characters(plain):
    (result,) = plain.generate("Hi", SamplingParams(seed=1, n=20, regex=r"\d{4}\w{4}"))
    assert all(re.fullmatch(r"\d{4}\w{4}", each.text, re.ASCII) for each in result.outputs)


@pytest.mark.parametrize("settings", [{}, {"ignore_eos": True}, {"min_tokens": 3}])
def test_a_text_that_nothing_can_follow_stops_at_once(llm, settings):
    output = only(llm, regex="[ab]{3}", max_tokens=3, **settings)
    assert (len(output.token_ids), output.finish_reason, output.stop_reason) == (3, "stop", None)


def test_max_tokens_leaves_a_text_incomplete(llm):
    output = only(llm, choices=["abcdef"], max_tokens=4)
    assert (output.text, output.finish_reason) == ("abcd", "length")


def test_a_token_that_ends_the_text_is_drawn_only_where_the_text_is_whole(llm):
    eager = {"regex": "(aaa)+", "logit_bias": {tiny.END: 100}}
    assert only(llm, **eager).token_ids == [*ids_of(llm, "aaa"), tiny.END]
    assert only(llm, min_tokens=4, **eager).text == "a" * 6
    assert only(llm, ignore_eos=True, max_tokens=8, **eager).text == "a" * 8

    (b,) = ids_of(llm, "b")
    output = only(llm, regex="[ab]{3,}", stop_token_ids=[b], logit_bias={b: 100})
    assert (output.text, output.stop_reason) == ("aaa", b)


def test_a_stop_string_cuts_the_text_and_says_so(llm):
    output = only(llm, choices=["one two"], stop=" t")
    assert (output.text, output.finish_reason, output.stop_reason) == ("one", "stop", " t")


def test_a_ruled_out_token_is_spelled_another_way(gpt2):
    (hello,) = ids_of(gpt2, "hello")
    assert only(gpt2, choices=["hello"]).token_ids == [hello]
    letters = [ids_of(gpt2, letter)[0] for letter in "hello"]
    assert only(gpt2, choices=["hello"], allowed_token_ids=letters).token_ids == letters
    for name in ("banned_token_ids", "stop_token_ids"):
        output = only(gpt2, choices=["hello"], **{name: [hello]})
        assert output.text == "hello" and hello not in output.token_ids
    (result,) = gpt2.generate("Hi", SamplingParams(choices=["hello"], allowed_token_ids=[0]))
    assert "NO_CANDIDATE" in result.error


@pytest.mark.parametrize(
    "changes",
    [{"eos_token_id": None}, {"eos_token_id": [1, 2]}, {"vocab_size": 320}, {"vocab_size": 256}],
    ids=str,
)
def test_any_end_tokens_and_any_width_of_head_will_do(changes, tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.eos_token = None
    llm = tiny.load(tiny.save(tiny.model(**changes), tmp_path, tokenizer))
    assert_fits(
        llm.generate("Hi", SamplingParams(seed=1, json_schema=TICKET, max_tokens=300)), TICKET
    )
    can_end = changes.get("eos_token_id") == [1, 2]
    output = only(llm, regex="a+", logit_bias={tiny.TURN: 100}, max_tokens=2)
    assert (output.token_ids[1] == tiny.TURN) == can_end


def test_a_model_with_no_tokenizer_refuses_a_form(draft):
    (result,) = tiny.load(draft).generate([[5]], SamplingParams(regex="a"))
    assert result.error == "regex needs text, and the model has no tokenizer"


def test_a_matcher_that_gives_up_fails_its_row_alone(target, plain, monkeypatch):
    monkeypatch.setattr(compiler, "_LIMITS", compiler.LLParserLimits(max_lexer_states=40))
    params = [SamplingParams(seed=1, regex=regex) for regex in ("[ab]{3}", "[ab]{100}", "[ab]{3}")]
    for options in ({}, {"draft": "ngram", "draft_tokens": 4}):
        good, bad, again = tiny.load(target, **options).generate(["ab"] * 3, params)
        assert tiny.essence([good, again]) == tiny.essence(plain.generate(["ab"] * 2, params[0]))
        assert re.fullmatch("regex cannot be enforced: .*too many states.*", bad.error)
        assert bad.outputs[0].finish_reason == "error"
        assert re.fullmatch("[ab]{5,99}", bad.outputs[0].text)


def test_a_rows_form_wins_over_the_jobs_and_a_bad_one_fails_alone(target, tmp_path, capfd):
    schema = tmp_path / "schema.json"
    schema.write_text('{"const": 1}')
    own = [{}, {"regex": "b"}, {"json_schema": {"const": 2}}, {"json_schema": '{"const": 3}'}]
    own += [{"regex": "("}, {"regex": "a", "choices": ["a"]}, {"json_schema": str(schema)}]
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"prompt": "Hi"} | each) + "\n" for each in own))
    done = run(capfd, "--model", target, "--device", "cpu", "--input", rows, "--choices", "a")
    assert done.status == 3
    assert [each["outputs"][0]["text"] for each in done.records[:4]] == ["a", "b", "2", "3"]
    for record, cause in zip(
        done.records[4:], ["unclosed group", "one of them at most", "not valid JSON"], strict=True
    ):
        assert cause in record["error"]


def test_a_grammar_and_a_refusal_are_each_compiled_once(target, monkeypatch):
    compiled, compile_constraint = [], compiler.compile_constraint
    monkeypatch.setattr(
        compiler,
        "compile_constraint",
        lambda *call: compiled.append(call[1]) or compile_constraint(*call),
    )
    params = [SamplingParams(regex=regex) for regex in ("a", "(") * 20]
    tiny.load(target).generate(["Hi"] * 40, params)
    assert compiled == ["a", "("]
