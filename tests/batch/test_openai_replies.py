"""Thoughts, tool calls and /v1/responses in OpenAI batch files, as its SDK reads them."""

import json

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests import reciting
from tests.command import run
from tests.text.test_tool_calls import ARGUMENTS, PARAMETERS, TAGGED, TOOLS

FLAT_TOOLS = [{"type": "function", "name": "weather", "parameters": PARAMETERS}]


@pytest.fixture
def job(capfd, tmp_path):
    def start(model, url, *bodies, flags=()):
        rows = ({"custom_id": str(at), "url": url, "body": body} for at, body in enumerate(bodies))
        (source := tmp_path / "batch.jsonl").write_text("\n".join(map(json.dumps, rows)))
        done = run(capfd, "--model", model, "--input", source, "--temperature", 0, *flags)
        return done if flags else [record["response"]["body"] for record in done.records]

    return start


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    written = f"<think>Hm</think>\n\n{TAGGED}"
    return reciting.save(tmp_path_factory.mktemp("m"), written, reciting.thinker(), tools=TOOLS)


def test_a_chat_has_its_thought_and_its_calls(job, caller):
    (body,) = job(caller, "/v1/chat/completions", {"messages": reciting.CHAT, "tools": TOOLS})
    found = ChatCompletion.model_validate(body)
    (choice,) = found.choices
    assert (choice.finish_reason, choice.message.content, choice.message.reasoning) == (
        "tool_calls",
        None,
        "Hm",
    )
    assert json.loads(choice.message.tool_calls[0].function.arguments) == ARGUMENTS
    assert found.usage.completion_tokens_details.reasoning_tokens == 4

    result = {"role": "tool", "content": "Rain", "tool_call_id": choice.message.tool_calls[0].id}
    messages = [*reciting.CHAT, body["choices"][0]["message"], result]
    with pytest.warns(RuntimeWarning, match="does not read tool_calls"):
        assert "choices" in job(caller, "/v1/chat/completions", {"messages": messages})[0]


def test_a_chats_logprobs_are_those_of_its_answer(job, tmp_path):
    model = reciting.save(tmp_path / "model", "<think>Hm</think>No.", reciting.thinker())
    (body,) = job(model, "/v1/chat/completions", {"messages": reciting.CHAT, "logprobs": True})
    assert [each["token"] for each in body["choices"][0]["logprobs"]["content"]] == [*"No."]


def test_a_response_has_an_item_for_its_thought_and_each_call(job, caller):
    (body,) = job(caller, "/v1/responses", {"input": "Hi", "tools": FLAT_TOOLS, "store": False})
    found = Response.model_validate(body)
    thought, call = found.output
    assert (found.status, thought.content[0].text, call.name) == ("completed", "Hm", "weather")
    assert (json.loads(call.arguments), found.tools[0].parameters) == (ARGUMENTS, PARAMETERS)


def test_a_responses_body_means_what_the_same_chat_does(job, target):
    schema = {"name": "a", "schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 3}}
    call = {"name": "weather", "arguments": "{}"}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": []},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "So"}],
        },
        {"type": "function_call", "call_id": "c", **call},
        {"type": "function_call_output", "call_id": "c", "output": "Rain"},
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        *reciting.CHAT,
        {
            "role": "assistant",
            "content": "So",
            "tool_calls": [{"id": "c", "type": "function", "function": call}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "Rain"},
    ]
    both = {"temperature": 1, "chat_template": "{{ messages[2].tool_calls }}" + reciting.TURNS}
    own = {"instructions": "Be brief.", "text": {"format": {"type": "json_schema", **schema}}}
    (response,) = job(
        target, "/v1/responses", {"input": items, "max_output_tokens": 12, **own, **both}
    )
    form = {"type": "json_schema", "json_schema": schema}
    body = {"messages": messages, "max_tokens": 12, "response_format": form, **both}
    (chat,) = job(target, "/v1/chat/completions", body)
    found = Response.model_validate(response)
    assert found.output_text == chat["choices"][0]["message"]["content"] != ""
    assert (found.status, found.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (found.usage.input_tokens, found.usage.output_tokens) == (
        chat["usage"]["prompt_tokens"],
        12,
    )


def test_what_a_response_cannot_honour_fails_its_row_by_name(job, target):
    image = [{"role": "user", "content": [{"type": "input_image"}]}]
    bad = {
        "previous_response_id": {"previous_response_id": "a"},
        "input_image": {"input": image},
        "item 1 of input": {"input": ["Hi"]},
        "input must be": {"input": None},
        "a list of items, not []": {"input": []},
        "web_search": {"tools": [{"type": "web_search"}]},
        "truncation": {"truncation": "auto"},
        "text.colour": {"text": {"colour": 1}},
        "n is not supported": {"n": 2},
    }
    bodies = job(target, "/v1/responses", *({"input": "Hi"} | each for each in bad.values()))
    assert [
        x for x, body in zip(bad, bodies, strict=True) if x not in body["error"]["message"]
    ] == []


def test_a_job_of_responses_resumes_and_counts_its_cut_rows(job, target, tmp_path):
    bodies, output = [{"input": "a"}, {"input": "b"}], tmp_path / "out.jsonl"
    flags = ["--max-tokens", 2, "--ignore-eos", "--n", 2]
    job(target, "/v1/responses", *bodies, flags=[*flags, "--output", output, "--limit", 1])
    done = job(target, "/v1/responses", *bodies, flags=[*flags, "--output", output])
    assert "2 rows, 0 failed, 2 cut by max_tokens" in done.err
    assert output.read_text() == job(target, "/v1/responses", *bodies, flags=flags).out


def test_reasoning_effort_reaches_the_template(job, target):
    template = "{{ raise_exception(reasoning_effort ~ '/' ~ enable_thinking) }}"
    bodies = [
        {"input": "Hi", "reasoning": {"effort": x}, "chat_template": template}
        for x in ("low", "none")
    ]
    low, none = (body["error"]["message"] for body in job(target, "/v1/responses", *bodies))
    assert low.endswith(": low/") and none.endswith(": /False")
