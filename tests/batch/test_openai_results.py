"""OpenAI batch files through the command."""

import json
import math
from pathlib import Path

import jsonschema
import pytest
import torch
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion

from engine import SamplingParams
from engine.batch.openai.requests import CHAT, COMPLETIONS
from engine.batch.openai.responses import openai_outline
from tests import tiny
from tests.command import run

HELLO = [{"role": "user", "content": "Hi"}]
(A,) = tiny.byte_tokenizer().encode("a", add_special_tokens=False)


def chat(custom_id="chat", **body):
    body = {"model": "gpt-4o", "messages": HELLO} | body
    return {"custom_id": custom_id, "method": "POST", "url": CHAT, "body": body}


def completion(custom_id="completion", **body):
    body = {"model": "davinci-002", "prompt": "Hi"} | body
    return {"custom_id": custom_id, "method": "POST", "url": COMPLETIONS, "body": body}


@pytest.fixture
def job(capfd, target, tmp_path):
    def run_job(rows, *flags, model=target):
        lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
        (tmp_path / "in.jsonl").write_text("\n".join(lines) + "\n")
        common = ["--model", model, "--device", "cpu", "--max-tokens", 6]
        return run(capfd, *common, "--input", tmp_path / "in.jsonl", *flags)

    return run_job


def body_of(record, status):
    assert list(record)[:4] == ["id", "custom_id", "response", "error"]
    assert list(record["response"]) == ["status_code", "request_id", "body"]
    assert (record["response"]["status_code"], record["error"]) == (status, None)
    return record["response"]["body"]


def parse(kind, body):
    """No value may need converting, and no key may be unknown to the package."""
    return kind.model_validate(body, strict=True, extra="forbid")


def parsed(record):
    body = body_of(record, 200)
    return parse(ChatCompletion if body["object"] == "chat.completion" else Completion, body)


def error_of(record, status=400):
    return parse(ErrorObject, body_of(record, status)["error"])


def test_a_folder_gives_the_same_records_by_any_path(job, target, monkeypatch):
    """A Ray worker is given the whole path, and a resumed job may be."""
    expected = job([completion()]).out
    monkeypatch.chdir(target)
    for path in [".", f"../{Path(target).name}/"]:
        assert job([completion()], model=path).out == expected


def test_both_endpoints_answer_with_what_the_library_generates(job, plain, target):
    settings = {"seed": 5, "n": 2, "temperature": 0.8, "top_k": 40, "max_tokens": 9}
    done = job([chat(**settings), completion(**settings)])
    assert (done.status, [each["custom_id"] for each in done.records]) == (
        0,
        ["chat", "completion"],
    )
    params = SamplingParams(**settings)
    results = plain.chat([HELLO], params) + plain.generate("Hi", params)
    for body, result in zip(map(parsed, done.records), results, strict=True):
        is_chat = isinstance(body, ChatCompletion)
        assert is_chat == (result is results[0])
        assert [
            (each.index, each.message.content if is_chat else each.text, each.finish_reason)
            for each in body.choices
        ] == [(index, each.text, each.finish_reason) for index, each in enumerate(result.outputs)]
        read, written = len(result.prompt_token_ids), sum(map(len, tiny.ids([result])))
        assert body.usage.to_dict() == {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        }
        assert (body.model, body.choices[0].logprobs) == (Path(target).name, None)


def test_a_rejected_request_has_status_400_and_its_line_and_the_job_goes_on(job):
    rows = [
        chat("first"),
        chat("streams", stream=True),
        completion("long", prompt="a" * 2000),
        '{"custom_id": "cut", "body": {',
        chat("first"),
        {"prompt": "no request"},
        completion("last"),
    ]
    done = job(rows)
    first, *failed, last = done.records
    assert (done.status, parsed(first).object) == (3, "chat.completion")
    assert parsed(last).object == "text_completion"
    assert [record["custom_id"] for record in failed] == ["streams", "long", "3", "first", "5"]
    causes = ["stream", "too long", "not valid JSON", "first", "custom_id"]
    for number, (record, cause) in enumerate(zip(failed, causes, strict=True), 2):
        error = error_of(record)
        assert error.type == "invalid_request_error"
        assert error.message.startswith(f"line {number}: ")
        assert cause in error.message
    assert len({record["id"] for record in done.records}) == len(rows)
    assert "5 failed" in done.err


def test_a_request_that_fails_as_it_runs_has_status_500(job, tmp_path):
    network = tiny.with_nan_embedding(tiny.model(), A)
    model = tiny.save(network, tmp_path / "nan", tiny.byte_tokenizer())
    done = job([completion(prompt="a")], model=model)
    error = error_of(done.records[0], 500)
    assert (done.status, error.type, "NaN" in error.message) == (3, "server_error", True)


def test_other_fields_of_a_line_come_back_under_extra(job):
    (record,) = job([chat() | {"team": 4, "score": math.nan}]).records
    assert record["extra"] == {"team": 4, "score": None}


def test_a_line_reads_back_as_its_id_failure_and_cut(job):
    rows = [
        chat("cut", n=2, ignore_eos=True),
        completion("ended", logit_bias={tiny.END: 100}),
        completion("scored", max_tokens=0),
        chat("failed", stream=True),
    ]
    assert [
        (*openai_outline(each)[:3], openai_outline(each)[4] > 0) for each in job(rows).records
    ] == [
        ("cut", False, ["length"] * 2, True),
        ("ended", False, ["stop"], True),
        ("scored", False, ["length"], False),
        ("failed", True, [], False),
    ]


def test_a_job_cut_anywhere_ends_with_the_bytes_of_an_unbroken_one(job, tmp_path):
    rows = [chat("a", logprobs=True), chat("b", stream=True), completion("c"), chat("d", n=2)]
    results = tmp_path / "out.jsonl"
    assert job(rows, "--output", results).status == 3
    whole = results.read_bytes()
    for size in (5, len(whole) // 2, len(whole) - 1):
        results.write_bytes(whole[:size])
        assert job(rows, "--output", results, "--max-batch-size", 1).status == 3
        assert results.read_bytes() == whole


def test_a_response_format_is_enforced(job):
    properties = {"mood": {"enum": ["good", "bad"]}, "stars": {"enum": [1, 2, 3]}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    unenforceable = {"type": "json_schema", "json_schema": {"schema": {"type": "whole"}}}
    (brace,) = tiny.byte_tokenizer().encode("}", add_special_tokens=False)
    rows = [
        chat("schema", response_format=wanted, n=4),
        chat("object", response_format={"type": "json_object"}, logit_bias={brace: 100}),
        chat("bad", response_format=unenforceable),
    ]
    by_schema, any_object, bad = job(rows, "--max-tokens", 200).records
    for choice in parsed(by_schema).choices:
        jsonschema.validate(json.loads(choice.message.content), schema)
    assert json.loads(parsed(any_object).choices[0].message.content) == {}
    assert "json_schema" in error_of(bad).message


@torch.no_grad()
def logprobs_by_transformers(ids):
    return tiny.model()(torch.tensor([ids])).logits[0].log_softmax(1)


def test_chat_logprobs_are_the_models_and_their_bytes_join_to_the_content(job, plain):
    settings = {"seed": 1, "max_tokens": 30, "banned_token_ids": [tiny.BOS, tiny.END, tiny.TURN]}
    rows = [chat("three", logprobs=True, top_logprobs=3, **settings), chat(logprobs=True)]
    three, none = (parsed(record).choices[0] for record in job(rows).records)
    (result,) = plain.chat([HELLO], SamplingParams(**settings))
    prompt, output = result.prompt_token_ids, result.outputs[0].token_ids
    expected = logprobs_by_transformers(prompt + output)[len(prompt) - 1 : -1]
    for entry, token, logprobs in zip(three.logprobs.content, output, expected, strict=True):
        assert entry.logprob == pytest.approx(logprobs[token].item(), abs=1e-4)
        best = [each.logprob for each in entry.top_logprobs]
        assert best == pytest.approx(logprobs.topk(3).values.tolist(), abs=1e-4)
    joined = b"".join(bytes(entry.bytes) for entry in three.logprobs.content)
    assert joined.decode(errors="replace") == three.message.content
    assert {len(entry.top_logprobs) for entry in none.logprobs.content} == {0}


def test_only_a_completion_lists_the_tokens_that_a_stop_left_out(job):
    ends = {"logit_bias": {A: 50, tiny.END: 100}, "min_tokens": 2}
    stops = {"logit_bias": {A: 100}, "min_tokens": 3, "stop": "aa"}
    rows = [chat("a", logprobs=True, **ends), chat("b", logprobs=True, **stops)]
    rows += [completion("c", logprobs=0, **ends), completion("d", logprobs=0, **stops)]
    *chats, ended, stopped = (parsed(record).choices[0] for record in job(rows).records)
    for choice in chats:
        assert [entry.token for entry in choice.logprobs.content] == ["a", "a"]
        assert (choice.message.content, choice.finish_reason) == ("aa", "stop")
    assert (ended.logprobs.tokens, ended.logprobs.text_offset) == (["a", "a", "</s>"], [2, 3, 4])
    assert (stopped.logprobs.tokens, stopped.logprobs.text_offset) == (["a"] * 4, [2, 3, 4, 4])


def test_echo_scores_the_prompt_as_the_model_does(job):
    ids = tiny.byte_tokenizer().encode("né!")
    rows = [completion("text", prompt="né!", echo=True, logprobs=2, max_tokens=0)]
    rows += [completion("ids", prompt=ids, echo=True, logprobs=0, allowed_token_ids=[A], n=2)]
    rows += [completion("bare", prompt="né!", echo=True, allowed_token_ids=[A])]
    text, by_ids, bare = job(rows).records
    assert parsed(bare).choices[0].text == "né!aaaaaa"
    for choice in body_of(by_ids, 200)["choices"]:
        assert choice["text"] == "<s>né!aaaaaa"
        assert choice["logprobs"]["text_offset"] == [0, 3, 4, 4, 5, 6, 7, 8, 9, 10, 11]

    # The package's type has no room for the nulls that the API itself puts first.
    scores = body_of(text, 200)["choices"][0]["logprobs"]
    assert (scores["token_logprobs"].pop(0), scores["top_logprobs"].pop(0)) == (None, None)
    (choice,) = parsed(text).choices
    assert (choice.text, choice.finish_reason) == ("né!", "length")
    assert scores["tokens"] == ["<s>", "n", r"bytes:\xc3", r"bytes:\xa9", "!"]
    assert scores["text_offset"] == [0, 0, 1, 1, 2]
    for at, logprobs in enumerate(logprobs_by_transformers(ids[:-1])):
        own, top = scores["token_logprobs"][at], scores["top_logprobs"][at]
        assert own == pytest.approx(logprobs[ids[at + 1]].item(), abs=1e-4)
        assert top[scores["tokens"][at + 1]] == own
        assert list(top.values())[:2] == pytest.approx(logprobs.topk(2).values.tolist(), abs=1e-4)


def test_a_token_after_a_broken_character_starts_where_the_text_has_it(job):
    lead_byte, _ = tiny.byte_tokenizer().encode("é", add_special_tokens=False)
    row = completion(prompt=[lead_byte, A], echo=True, logprobs=0, max_tokens=0)
    (choice,) = body_of(job([row]).records[0], 200)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("\ufffda", [0, 1])


def test_an_impossible_token_is_written_as_openai_writes_it(job, tmp_path):
    logits = [-math.inf] * tiny.VOCAB_SIZE
    logits[A] = 0
    model = tiny.save(tiny.constant(logits), tmp_path / "sure", tiny.byte_tokenizer())
    rows = [chat(logprobs=True, top_logprobs=2), completion(logprobs=2)]
    in_chat, in_text = (parsed(each).choices[0] for each in job(rows, model=model).records)
    assert [each.logprob for each in in_chat.logprobs.content[0].top_logprobs] == [0, -9999]
    assert in_text.logprobs.top_logprobs[0] == {"a": 0, "<s>": -9999}


def test_with_no_tokenizer_a_token_is_named_by_its_id(job, draft):
    row = completion(prompt=[5], logprobs=0, max_tokens=1, allowed_token_ids=[7])
    (record,) = job([row], model=draft).records
    assert parsed(record).choices[0].logprobs.tokens == ["token_id:7"]
