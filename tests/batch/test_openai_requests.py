"""A line of an OpenAI batch file, as a row."""

import json
import pickle
import re
import typing
from dataclasses import replace
from pathlib import Path

import pytest
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat

from engine import SamplingParams
from engine.batch.openai.requests import CHAT, COMPLETIONS, fill, is_request
from engine.batch.row import InputRow
from engine.errors import InputError
from engine.options.command import CommandOptions
from engine.text.messages import Conversation

HELLO = [{"role": "user", "content": "Hi"}]
PROMPTS = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "Hi"}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"name": "look_up"}
JOB = SamplingParams()

# A field's value, and the settings that it must give.
HONOURED = {
    "temperature": (0.5, {"temperature": 0.5}),
    "top_p": (0.5, {"top_p": 0.5}),
    "frequency_penalty": (-2, {"frequency_penalty": -2}),
    "presence_penalty": (2, {"presence_penalty": 2}),
    "logit_bias": ({"7": -100}, {"logit_bias": {7: -100}}),
    "n": (3, {"n": 3}),
    "seed": (-1, {"seed": 2**64 - 1}),
    "stop": ("END", {"stop": ["END"]}),
    "max_tokens": (5, {"max_tokens": 5}),
    "max_completion_tokens": (5, {"max_tokens": 5}),
    "response_format": ({"type": "json_object"}, {"json_schema": {"type": "object"}}),
}
TESTED_APART = {
    "reasoning_effort",
    "messages",
    "prompt",
    "logprobs",
    "top_logprobs",
    "echo",
    "tools",
}
HARMLESS = {
    "model": "gpt-4o",
    "user": "u",
    "safety_identifier": "u",
    "metadata": {"team": "4"},
    "store": True,
    "service_tier": "flex",
    "prediction": {"type": "content", "content": "Hello"},
    "prompt_cache_key": "k",
    "prompt_cache_options": {"ttl": "30m"},
    "prompt_cache_retention": "24h",
    "parallel_tool_calls": True,
    "stream_options": {"include_usage": True},
}
# A value that asks for the feature, and one that does not.
REFUSED = {
    "stream": (True, False),
    "tool_choice": ("required", "auto"),
    "functions": ([FUNCTION], []),
    "function_call": (FUNCTION, "none"),
    "modalities": (["text", "audio"], ["text"]),
    "audio": ({"format": "wav", "voice": "ash"}, None),
    "verbosity": ("low", "medium"),
    "moderation": ({"model": "omni-moderation-latest"}, None),
    "web_search_options": ({}, None),
    "suffix": ("end", ""),
    "best_of": (2, 1),
}
PUBLISHED = [
    (url, name)
    for url, module in [(CHAT, chat), (COMPLETIONS, completions)]
    for name in typing.get_type_hints(module.CompletionCreateParamsNonStreaming)
]


def filled(fields, job=JOB, **command):
    """As the reader leaves it, with the error of a bad row."""
    row = InputRow("line 1", 0, job)
    try:
        fill(row, fields, CommandOptions(**command))
    except InputError as error:
        row.error = str(error)
    return row


def line(url=CHAT, **body):
    return {"custom_id": "a", "method": "POST", "url": url, "body": PROMPTS[url] | body}


def row_of(url=CHAT, job=JOB, **body):
    return filled(line(url, **body), job)


@pytest.mark.parametrize(("url", "name"), PUBLISHED)
def test_each_published_field_is_honoured_harmless_or_refused(url, name):
    bare = row_of(url)
    assert (bare.id, bare.endpoint, bare.params, bare.error) == ("a", url, JOB, None)
    if name in HONOURED:
        value, settings = HONOURED[name]
        assert row_of(url, **{name: value}) == replace(bare, params=SamplingParams(**settings))
    elif name in HARMLESS:
        assert row_of(url, **{name: HARMLESS[name]}) == bare
    elif name in REFUSED:
        asking, idle = REFUSED[name]
        assert re.match(f"{name} .*not supported", row_of(url, **{name: asking}).error)
        assert row_of(url, **{name: idle}) == bare
    else:
        assert name in TESTED_APART


def test_the_manual_names_each_published_field():
    manual = (Path(__file__).parents[2] / "docs/openai.md").read_text()
    assert [name for _, name in PUBLISHED if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("url", PROMPTS)
def test_null_leaves_each_setting_as_the_job_has_it(url):
    job = SamplingParams(temperature=0.3, max_tokens=9, stop="x", logprobs=2, regex="a+")
    nulls = {name: None for _, name in PUBLISHED if name not in PROMPTS[url]}
    row = row_of(url, job, unheard_of=None, **nulls)
    assert (row.params, row.error) == (job, None)


@pytest.mark.parametrize("url", PROMPTS)
def test_our_own_sampling_options_work_in_a_body(url):
    ours = {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.2, "ignore_eos": True, "regex": "a+"}
    assert row_of(url, **ours).params == SamplingParams(**ours)


def test_max_completion_tokens_wins_over_max_tokens():
    assert row_of(max_tokens=9, max_completion_tokens=0).params.max_tokens == 0
    assert row_of(max_completion_tokens=9, max_tokens=5).params.max_tokens == 9


@pytest.mark.parametrize(
    ("url", "job_count", "body", "count"),
    [
        (CHAT, None, {"logprobs": True}, 0),
        (CHAT, None, {"logprobs": True, "top_logprobs": 3}, 3),
        (CHAT, None, {"logprobs": False, "top_logprobs": 0}, None),
        (CHAT, 2, {"logprobs": False}, None),
        (CHAT, 2, {"logprobs": True}, 2),
        (CHAT, 2, {"top_logprobs": 0}, 0),
        (COMPLETIONS, None, {"logprobs": 0}, 0),
        (COMPLETIONS, 2, {"logprobs": 3}, 3),
        (COMPLETIONS, 2, {"logprobs": False}, None),
    ],
)
def test_logprobs_is_a_switch_in_a_chat_and_a_count_in_a_completion(url, job_count, body, count):
    row = row_of(url, SamplingParams(logprobs=job_count), **body)
    assert (row.params, row.error) == (SamplingParams(logprobs=count), None)


def test_a_response_format_replaces_the_form_that_the_job_set():
    job = SamplingParams(choices=["yes", "no"])
    wrapper = {"name": "answer", "description": "An answer", "strict": True, "schema": SCHEMA}
    row = row_of(job=job, response_format={"type": "json_schema", "json_schema": wrapper})
    assert row.params == SamplingParams(json_schema=SCHEMA)
    assert row_of(job=job, response_format={"type": "text"}).params == JOB
    assert row_of(response_format={"type": "text"}, regex="a+").params.regex == "a+"


def test_a_developer_is_the_system_and_a_dumped_reply_is_a_plain_message():
    reply = {"role": "assistant", "content": "Hello"}
    dumped = reply | {"refusal": None, "tool_calls": None, "annotations": []}
    row = row_of(messages=[{"role": "developer", "content": "Be brief."}, dumped])
    assert row.prompt.messages == [{"role": "system", "content": "Be brief."}, reply]


def test_the_jobs_system_message_reaches_chats_and_leaves_completions_plain():
    assert filled(line(), system="Be brief.").prompt == Conversation(HELLO, "Be brief.")
    assert filled(line(COMPLETIONS), system="Be brief.", chat=True).prompt == "Hi"


@pytest.mark.parametrize("prompt", ["Hi", "", [5, 6]])
def test_a_prompt_is_text_or_ids_alone_or_in_a_list(prompt):
    assert row_of(COMPLETIONS, prompt=prompt).prompt == prompt
    assert row_of(COMPLETIONS, prompt=[prompt]).prompt == prompt


@pytest.mark.parametrize("url", PROMPTS)
def test_the_method_and_url_may_be_left_out_or_written_as_for_azure(url):
    assert filled({"custom_id": "a", "body": PROMPTS[url]}) == row_of(url)
    assert filled(line(url) | {"url": url.removeprefix("/v1"), "method": "post"}) == row_of(url)


def message(**fields):
    return line(messages=[*HELLO, {"role": "assistant"} | fields])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (line() | {"url": "/v1/embeddings"}, "url must be .* not '/v1/embeddings'"),
        (line() | {"url": ["/v1/completions"]}, "url must be"),
        (line() | {"method": "GET"}, "method must be POST"),
        (line() | {"body": "Hi"}, "body must be an object"),
        (line() | {"body": None}, "body is missing"),
        (line(temprature=0), "temprature; did you mean temperature"),
        (line(temperature="hot"), "temperature must be"),
        (line(seed=-(2**63) - 1), "seed must be"),
        (line(seed=True), "seed must be"),
        (line(max_completion_tokens=-1), "max_completion_tokens must be"),
        (line(logprobs=3), "logprobs must be true or false"),
        (line(top_logprobs=3), "top_logprobs needs logprobs"),
        (line(logprobs=True, top_logprobs=-1), "top_logprobs must be"),
        (line(prompt_logprobs=1), "prompt_logprobs is not supported"),
        (line(prompt="Hi"), "prompt is not supported on /v1/chat"),
        (line(echo=True), "echo is not supported on /v1/chat"),
        (line(response_format="json"), "response_format must be"),
        (line(response_format={"type": "grammar"}), "response_format must be"),
        (line(response_format={"type": "json_schema", "schema": SCHEMA}), "response_format must"),
        (line(response_format={"type": "json_schema", "json_schema": SCHEMA}), "goes under"),
        (line(response_format={"type": "json_object"}, regex="a"), "response_format and regex"),
        (line(messages=None), "messages is missing"),
        (line(messages="Hi"), "messages must be a list"),
        (line(messages=["Hi"]), "message 1 must be an object"),
        (message(role="function", content="4"), "role of message 2 .* not 'function'"),
        (message(role=["user"], content="Hi"), "role of message 2"),
        (message(content="", audio={"id": "c"}), "audio in message 2"),
        (message(content=[{"type": "image_url"}]), "message 2 must be text, not 'image_url'"),
        (line(COMPLETIONS, prompt=None), "prompt is missing"),
        (line(COMPLETIONS, prompt=5), "prompt must be"),
        (line(COMPLETIONS, prompt=["a", "b"]), "list of prompts"),
        (line(COMPLETIONS, prompt=[[5], [6]]), "list of prompts"),
        (line(COMPLETIONS, messages=HELLO), "messages is not supported on /v1/completions"),
        (line(COMPLETIONS, logprobs=True), "logprobs must be a whole number"),
        (line(COMPLETIONS, top_logprobs=2), "top_logprobs is not supported"),
        (line(COMPLETIONS, echo="yes"), "echo must be true or false"),
    ],
)
def test_a_bad_request_names_its_cause_and_keeps_its_id(fields, cause):
    row = filled(fields)
    assert re.search(cause, row.error)
    assert (row.id, row.endpoint in PROMPTS) == ("a", True)


@pytest.mark.parametrize("custom_id", [None, True, float("nan"), ["a"]])
def test_a_request_with_no_usable_id_fails_under_its_index(custom_id):
    row = filled(line(COMPLETIONS) | {"custom_id": custom_id})
    assert (row.id, row.endpoint, row.error.split()[0]) == (0, COMPLETIONS, "custom_id")


def test_a_ticket_with_a_custom_id_and_a_body_is_no_request():
    assert not is_request({"custom_id": "7", "body": "It broke.", "url": "https://example.com/7"})
    assert not is_request({"id": "7", "body": {"prompt": "Hi"}})
    assert is_request({"custom_id": "7", "body": {}})
    assert is_request({"custom_id": "7", "url": CHAT})


def test_a_row_survives_the_trip_to_a_worker():
    row = row_of(response_format={"type": "json_object"})
    assert pickle.loads(pickle.dumps(row)) == row


def test_tools_go_to_the_template_unless_the_choice_is_none():
    tools = [{"type": "function", "function": FUNCTION}]
    assert json.loads(row_of(tools=tools, tool_choice="auto").prompt.options.tools) == tools
    assert row_of(tools=tools, tool_choice="none").prompt.options.tools == "[]"
    assert "tools is not supported on /v1/completions" in row_of(COMPLETIONS, tools=tools).error
