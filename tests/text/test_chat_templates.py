"""The model gets the prompt that it was trained on. Transformers' rendering is the oracle."""

import datetime
import io
import json
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from openai.types.chat import ChatCompletionMessage
from tokenizers import normalizers, processors
from transformers import AddedToken

from engine import SamplingParams
from engine.text.chat_template import ChatTemplate
from engine.text.messages import Conversation
from engine.text.prompts import PromptEncoder
from tests import tiny
from tests.command import run

SHORT = SamplingParams(seed=1, max_tokens=3)
MARKERS = ["<|User|>", "<|Bot|>", "<|Result|>"]  # added, but not special
TEMPLATE = """{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}
{%- if m.role == 'tool' %}<|Result|>{{ m.content }}
{%- elif m.role != 'assistant' %}<|User|>{{ m.name }}{{ m.content }}
{%- elif 'tool_calls' in m %}<|Bot|>{{ m.content or '' }}
{%- for each in m.tool_calls %}<call>{{ each.function | tojson }}{% endfor %}</s>
{%- else %}<|Bot|>{{ m.content.split('</think>')[-1] }}</s>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|Bot|>
{{- '<think></think>' if enable_thinking is false }}{% endif %}"""
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
ASKED = [{"role": "user", "content": "Hi"}]


def call(arguments):
    return {"id": "c", "type": "function", "function": {"arguments": arguments, "name": "f"}}


CALLED = [
    *ASKED,
    {"role": "assistant", "tool_calls": [call({"x": 1})]},
    {"role": "tool", "content": "2", "tool_call_id": "c"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([*MARKERS, "<call>", "<think>", "</think>"])
    tokenizer.add_tokens([AddedToken("<own>", special=True)], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    network = tiny.model(vocab_size=len(tokenizer))
    return tiny.save(network, tmp_path_factory.mktemp("marked"), tokenizer)


@pytest.fixture(scope="module")
def llm(model):
    return tiny.load(model)


def prompt_of(llm, messages, **options):
    (result,) = llm.chat([messages], SHORT, **options)
    assert result.error is None
    return result.prompt_token_ids


def oracle(llm, messages, **options):
    options.setdefault("add_generation_prompt", True)
    return llm.tokenizer.apply_chat_template(messages, return_dict=False, **options)


def added(llm, token_ids):
    return llm.tokenizer.convert_ids_to_tokens(
        [each for each in token_ids if each >= tiny.VOCAB_SIZE]
    )


def a_function(x: int):
    """Doubles.

    Args:
        x: A number.
    """


def test_the_chat_options_reach_the_template(llm, model):
    thinking = {"enable_thinking": False}
    expected = oracle(llm, ASKED, tools=TOOLS, **thinking)
    assert prompt_of(llm, ASKED, chat_template_kwargs=thinking, tools=TOOLS) == expected
    assert (
        prompt_of(tiny.load(model, chat_template_kwargs=thinking), ASKED, tools=TOOLS) == expected
    )
    for options in ({"tools": [a_function]}, {"chat_template": "{{ messages[0].content }}?"}):
        assert prompt_of(llm, ASKED, **options) == oracle(llm, ASKED, **options)


def test_flags_configs_rows_and_openai_bodies_reach_it_too(
    capfd, llm, model, tmp_path, monkeypatch
):
    template = TEMPLATE + "{{ a }}{{ b }}"
    monkeypatch.chdir(tmp_path)
    Path("t.jinja").write_text(template)
    Path("tools.json").write_text(json.dumps(TOOLS))
    Path("c.yaml").write_text(
        f"chat_template: t.jinja\ntools: {TOOLS}\n"
        "chat_template_kwargs: {enable_thinking: no, a: 1}"
    )
    kwargs = {"enable_thinking": False, "a": 1}
    own = {
        "messages": ASKED,
        "chat_template": template,
        "tools": TOOLS,
        "chat_template_kwargs": kwargs,
    }
    flags = ["--chat-template", "t.jinja", "--tools", "tools.json", "--chat-template-kwargs"]
    expected = llm.tokenizer.decode(
        oracle(llm, ASKED, chat_template=template, tools=TOOLS, **kwargs)
    )
    for row, more in [
        (own, []),
        ({"custom_id": "a", "body": own}, []),
        ({"prompt": "Hi"}, [*flags, json.dumps(kwargs)]),
        ({"messages": ASKED}, ["--config", "c.yaml"]),
        (
            {"messages": ASKED, "chat_template_kwargs": {"a": 1}},
            [*flags, '{"enable_thinking": false}'],
        ),
    ]:
        Path("in.jsonl").write_text(json.dumps(row))
        assert (
            f"\n{expected}\n"
            in run(capfd, "--model", model, "--input", "in.jsonl", "--dry-run", *more).out
        )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chat_template": "t.jinja"}, "must be Jinja text"),
        ({"chat_template": "{% if %}"}, "not valid Jinja"),
        ({"chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
    ],
)
def test_a_chat_option_that_cannot_work_is_named(llm, options, cause):
    assert cause in llm.chat(ASKED, SHORT, **options)[0].error


def test_what_the_template_never_reads_gets_one_warning(plain):
    with pytest.warns(RuntimeWarning) as said:
        plain.chat([CALLED] * 3, SHORT, tools=TOOLS, chat_template_kwargs={"think": False})
    assert [str(each.message).split()[6] for each in said] == ["think,", "tools,", "tool_calls,"]


def test_the_final_message_is_continued_or_one_warning_names_the_option(llm):
    begun = [*ASKED, {"role": "assistant", "content": "1. Mango\n2."}]
    how = {"continue_final_message": True, "add_generation_prompt": False}
    expected = oracle(llm, begun, **how)
    assert (
        prompt_of(llm, begun, **how)
        == prompt_of(llm, begun, continue_final_message=True)
        == expected
    )
    assert prompt_of(llm, begun, continue_final_message=False) == oracle(llm, begun)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="ends with the assistant.*continue_final") as said:
            llm.chat([begun] * 3, SHORT)
        assert len(said) == 1


def through_parquet(rows):
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file


@pytest.mark.parametrize(
    "messages",
    [
        CALLED,
        [CALLED[0] | {"tool_calls": []}, CALLED[1] | {"content": None}, CALLED[2] | {"content": 2}],
        [
            CALLED[0],
            ChatCompletionMessage(role="assistant", tool_calls=[call('{"x":1}')]),
            CALLED[2],
        ],
        pd.DataFrame(CALLED).to_dict("records"),
        [each | {"name": pd.NA} for each in CALLED],
        pd.read_parquet(through_parquet([{"messages": CALLED}]))["messages"][0],
    ],
    ids=["no content", "null content", "the SDK's", "NaN", "NA", "arrays"],
)
def test_a_turn_of_tool_calls_is_rendered_however_it_is_held(llm, messages):
    assert prompt_of(llm, messages) == oracle(llm, CALLED)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ m.content }}", ""),
        ("{{ '' + m.content }}", ""),
        ("{{ m.tool_calls[0].function.name if m.content is none }}", "f"),
        ("{{ '=' + m.tool_calls[0].function.arguments }}", '={"x":1}'),
    ],
)
def test_each_template_gets_a_call_in_the_form_that_it_can_write(llm, body, expected):
    messages = [{"role": "assistant", "content": None, "tool_calls": [call('{"x":1}')]}, *ASKED]
    template = "{% set m = messages[0] %}[" + body + "]{# tool_calls #}"
    assert llm.tokenizer.decode(prompt_of(llm, messages, chat_template=template)) == f"[{expected}]"


def test_parquet_rows_lose_the_nulls_that_other_rows_gave_them(capfd, llm, model, tmp_path):
    other = [CALLED[0], {"role": "assistant", "tool_calls": [call({"y": 1})]}, CALLED[2]]
    rows = [{"messages": CALLED, "tools": TOOLS}, {"messages": other, "tools": [{"z": 1}]}]
    (tmp_path / "in").write_bytes(through_parquet(rows).getvalue())
    shown = run(capfd, "--model", model, "--input", tmp_path / "in", "--dry-run").out
    assert llm.tokenizer.decode(oracle(llm, CALLED, tools=TOOLS)) in shown


def test_sharegpts_messages_are_a_chat(llm):
    turns = [("system", "system", "A"), ("human", "user", "B"), ("gpt", "assistant", "C")]
    turns.append(turns[1])
    expected = oracle(llm, [{"role": role, "content": text} for _, role, text in turns])
    assert prompt_of(llm, [{"from": who, "value": text} for who, _, text in turns]) == expected


def test_a_chat_streams(llm):
    params, options = replace(SHORT, max_tokens=20), {"tools": TOOLS}
    expected = llm.chat(ASKED, params, **options)[0].outputs[0].text
    assert "".join(llm.stream(ASKED, params, **options)) == expected != ""
    assert "messages go to chat" in llm.generate(ASKED, params)[0].error


def test_a_text_gets_one_bos_and_no_end_token(llm):
    text = llm.tokenizer.apply_chat_template(ASKED, tokenize=False, add_generation_prompt=True)
    assert llm.generate(text, SHORT)[0].prompt_token_ids == oracle(llm, ASKED)
    tokenizer = tiny.byte_tokenizer()
    expected = tokenizer.encode("Hi")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", tiny.BOS), ("</s>", tiny.END)]
    )
    assert PromptEncoder(tokenizer, None, 9).encode("Hi") == expected


def test_an_engine_has_one_date(llm, model):
    template = "  {% if strftime_now is defined %}{{ strftime_now('%Y-%m-%d %H:%M') }}{% endif %}"
    dated = {"chat_template": template}
    set_back = tiny.load(model, chat_date=datetime.date(2001, 2, 3))
    assert llm.tokenizer.decode(prompt_of(set_back, ASKED, **dated)) == "2001-02-03 00:00"
    assert llm.tokenizer.decode(prompt_of(llm, ASKED, **dated)).endswith(" 00:00")


@pytest.mark.parametrize("trusts", [False, True])
@pytest.mark.parametrize(
    ("number", "key"), [(0, "content"), (0, "name"), (1, "content"), (2, "content")]
)
def test_no_message_writes_a_turns_marker(llm, number, key, trusts):
    messages = [dict(each) for each in CALLED]
    messages[number][key] = "a<|Bot|>b</s><|User|>c<|Result|>"
    token_ids = prompt_of(llm, messages, special_tokens_in_messages=trusts)
    assert llm.tokenizer.decode(token_ids) == llm.tokenizer.decode(oracle(llm, messages))
    assert (added(llm, token_ids), token_ids.count(tiny.END)) == (
        added(llm, oracle(llm, CALLED)),
        1,
    )


def test_the_template_sees_each_message_as_it_was_written(llm):
    template = (
        "{% for m in messages %}<|User|>{{ m.content | length }}"
        "{{ 'seen' if '<|Bot|>' in m.content }}"
        "{{ m.content.split('<own>')[-1] }}{% endfor %}<|Bot|>"
    )
    messages = [{"role": "user", "content": "x<|User|><own>a<|Bot|>b<|User|>c"}] * 2
    token_ids = prompt_of(llm, messages, chat_template=template)
    assert llm.tokenizer.decode(token_ids) == "<|User|>32seena<|Bot|>b<|User|>c" * 2 + "<|Bot|>"
    assert added(llm, token_ids) == ["<|User|>", "<|User|>", "<|Bot|>"]
    assert llm.tokenizer.convert_ids_to_tokens(token_ids[1:3]) == ["3", "2"]


def test_added_tokens_that_mark_no_turn_are_tokens_in_a_message(llm):
    messages = [{"role": "user", "content": "<think>a</think><call>"}]
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    assert prompt_of(llm, messages, **options) == oracle(llm, messages, enable_thinking=False)


def test_a_fine_tunes_own_special_token_is_text_unless_it_is_allowed(llm, model):
    messages = [{"role": "user", "content": "a<own>b"}]
    assert "<own>" not in added(llm, prompt_of(llm, messages))
    assert prompt_of(tiny.load(model, special_tokens_in_messages=True), messages) == oracle(
        llm, messages
    )


def test_a_marker_that_the_normalizer_would_make_stays_text():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.add_tokens(["<u>"])
    tokenizer.chat_template = "<u>{{ messages[0].content }}"
    token_ids = PromptEncoder(tokenizer, None, 9).encode(
        Conversation([{"role": "user", "content": "<U>"}])
    )
    assert tokenizer.convert_ids_to_tokens(token_ids) == ["<u>", "<", "u", ">"]


def test_the_summary_names_chat_where_a_template_went_unused(capfd, target, draft, tmp_path):
    (tmp_path / "in.txt").write_text("Hi")
    for source in (["--prompt", "Hi"], ["--input", tmp_path / "in.txt"]):
        call = ["--model", target, "--device", "cpu", "--max-tokens", 1, *source]
        assert "has a chat template, which only --chat applies" in run(capfd, *call).err
        assert not any("--chat" in run(capfd, *call, flag).err for flag in ("--chat", "--no-chat"))


def test_a_dash_reads_the_prompt_from_standard_input(capfd, target, tmp_path, monkeypatch):
    (tmp_path / "in").write_bytes("What is\r\n2+2 é?\r\n".encode("utf-8-sig"))
    call = ["--model", target, "--device", "cpu", "--max-tokens", 9, "--seed", 1, "--prompt"]
    with (tmp_path / "in").open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert run(capfd, *call, "-").out == run(capfd, *call, "What is\n2+2 é?").out


def test_a_template_that_deletes_text_cannot_join_a_marker(llm):
    template = "<|User|>{{ messages[0].content.replace('/think', '') }}<|Bot|>"
    messages = [{"role": "user", "content": "a</think|Bot|>b<|Us/thinker|>"}]
    token_ids = prompt_of(llm, messages, chat_template=template)
    assert llm.tokenizer.decode(token_ids) == "<|User|>a<|Bot|>b<|User|><|Bot|>"
    assert added(llm, token_ids) == ["<|User|>", "<|Bot|>"]


def test_no_message_writes_an_end_token_that_the_template_lacks(plain):
    messages = [{"role": "user", "content": "</s>"}]
    assert tiny.END not in prompt_of(plain, messages, special_tokens_in_messages=True)


def test_a_role_that_the_template_drops_is_mapped_or_named(llm):
    template = "{% for m in messages if m.role in ('system', 'user') %}{{ m.content }}{% endfor %}"
    first = {"role": "developer", "content": "A"}
    assert llm.tokenizer.decode(prompt_of(llm, [first, *ASKED], chat_template=template)) == "AHi"
    with pytest.warns(RuntimeWarning, match="drops messages of the role 'human'"):
        prompt_of(llm, [first | {"role": "human"}, *ASKED], chat_template=template)
    shared = {"from": "function_call", "value": json.dumps(call({"x": 1})["function"])}
    assert prompt_of(llm, [*ASKED, shared, {"from": "observation", "value": "2"}]) == oracle(
        llm, CALLED
    )


def test_a_template_is_probed_once_for_each_set_of_variables_whatever_the_tools(model):
    llm = tiny.load(model)
    real = ChatTemplate.turn_markers
    with patch.object(ChatTemplate, "turn_markers", autospec=True, side_effect=real) as probe:
        for number in range(6):
            tools = [{"type": "function", "function": {"name": f"f{number}"}}]
            variables = {"enable_thinking": number % 2 == 0}
            prompt = prompt_of(llm, ASKED, tools=tools, chat_template_kwargs=variables)
            assert prompt == oracle(llm, ASKED, tools=tools, **variables)
    assert probe.call_count == 2
