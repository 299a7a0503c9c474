"""Calls of tools, in the forms that models write them."""

import json

import pytest
from openai.types.chat import ChatCompletionMessageFunctionToolCall

from engine import SamplingParams
from engine.outputs import Output
from engine.text.detokenizer import Vocabulary
from engine.text.tool_calls import ToolCallParser
from tests import reciting

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
ARGUMENTS = {"city": "Köln", "days": 2}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALL = f'{{"name": "weather", "arguments": {JSON}}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
SPECIALS = ["<|tool_call>", "<tool_call|>", '<|"|>', "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
SPECIALS += [*reciting.CHANNELS, "<|call|>"]


def parsed(written, finish_reason="stop", made=None):
    made = made or reciting.tokenizer([], SPECIALS)
    token_ids = made.encode(written, add_special_tokens=False)
    output = Output(made.decode(token_ids, skip_special_tokens=True), token_ids, finish_reason)
    return ToolCallParser(made, Vocabulary(made)).parsed(output, TOOLS, SamplingParams(seed=1))


def arguments(output):
    calls = [*map(ChatCompletionMessageFunctionToolCall.model_validate, output.tool_calls)]
    assert len({call.id for call in calls}) == len(calls)
    assert {call.function.name for call in calls} <= {"weather"}
    return [json.loads(call.function.arguments) for call in calls]


@pytest.mark.parametrize(
    ("written", "text", "count"),
    [
        (f"Let me see.\n{TAGGED}\n{TAGGED}</s>", "Let me see.", 2),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", 2),
        (f"<tool_call>{CALL}</s>", "", 1),
        (f"<tool_call>{json.dumps({'name': 'weather', 'arguments': JSON})}</tool_call>", "", 1),
        (f"<tool_call>{{oops}}</tool_call>{TAGGED}", "<tool_call>{oops}</tool_call>", 1),
        (
            "So:<tool_call>\n<function=weather>\n<parameter=city>\nKöln\n</parameter>\n"
            "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
            "So:",
            1,
        ),
        ('<|tool_call>call:weather{city:<|"|>Köln<|"|>,days:2}<tool_call|>', "", 1),
        (
            f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
            "",
            1,
        ),
        (f" to=functions.weather<|channel|>commentary json<|message|>{JSON}<|call|>", "", 1),
        (f"Well.[TOOL_CALLS]weather[ARGS]{JSON}[TOOL_CALLS]weather[ARGS]{JSON}</s>", "Well.", 2),
        (f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{JSON}</s>", "", 1),
        (f"[TOOL_CALLS] [{CALL}]</s>", "", 1),
        ("<|python_tag|>" + CALL.replace("arguments", "parameters") + "</s>", "", 1),
    ],
)
def test_a_call_moves_from_the_text_to_tool_calls(written, text, count):
    output = parsed(written)
    assert (output.text, arguments(output)) == (text, [ARGUMENTS] * count)


@pytest.mark.parametrize(
    ("written", "finish_reason"),
    [
        (" No call. ", "stop"),
        (TAGGED.replace("2}", "2"), "stop"),
        (TAGGED.replace("weather", "not_offered"), "stop"),
        (TAGGED.replace(JSON, "[1]"), "stop"),
        (TAGGED.replace("2}", "NaN}"), "stop"),
        (f"<tool_call>[{CALL}, 3]</tool_call>", "stop"),
        ("<tool_call>[]</tool_call>", "stop"),
        ("<tool_call>" + "[" * 3000, "stop"),
        (JSON, "stop"),
        (TAGGED.replace("arguments", "args"), "stop"),
        ('{"name": "weather", "degrees": 3}', "stop"),
        ("<tool_call><function=weather><parameter=city>K</parameter><param", "length"),
        ("<tool_call><function=weather><parameter=city>K</parameter><param", "stop"),
    ],
    ids=range(13),
)
def test_what_does_not_parse_stays_text(written, finish_reason):
    output = parsed(written, finish_reason)
    assert (output.text, output.tool_calls) == (written, [])


def test_a_tokenizers_own_response_template_is_used():
    made = reciting.tokenizer()
    field = {"open": "@@", "close": ["$$", "%%"], "content": "json"}
    made.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": field}}
    output = parsed(f"a @@{CALL}%%", made=made)
    assert (output.text, arguments(output)) == ("a", [ARGUMENTS])


def test_a_chat_has_calls_only_with_tools_and_none_from_its_thought(tmp_path):
    written = f"<think>{TAGGED}</think>\n\nNow.{TAGGED}"
    llm = reciting.load(tmp_path, written, reciting.thinker(), tools=TOOLS)
    for stop in ([], ["</tool_call>"]):
        params = SamplingParams(temperature=0, seed=1, stop=stop)
        (output,) = llm.chat(reciting.CHAT, params, tools=TOOLS)[0].outputs
        assert (output.reasoning, output.text, arguments(output)) == (TAGGED, "Now.", [ARGUMENTS])
    assert llm.chat(reciting.CHAT, params, tools=TOOLS)[0].outputs == [output]
    assert llm.chat(reciting.CHAT, params)[0].outputs[0].tool_calls is None


def test_gpt_oss_calls_after_its_thought_and_a_preamble(tmp_path):
    message = "<|end|><|start|>assistant<|channel|>commentary"
    written = f"<|channel|>analysis<|message|>Hm{message}<|message|>Wait.{message}"
    written += f" to=functions.weather <|constrain|>json<|message|>{JSON}"
    llm = reciting.load(tmp_path, written, reciting.tokenizer([], SPECIALS[6:]), tools=TOOLS)
    (output,) = llm.chat(reciting.CHAT, SamplingParams(temperature=0), tools=TOOLS)[0].outputs
    assert (output.reasoning, output.text, arguments(output)) == ("Hm", "Wait.", [ARGUMENTS])


@pytest.mark.parametrize(("stop", "text"), [("</tool_call>", "Now."), ("</tool", "Now.\n</tool")])
def test_a_stop_string_that_is_kept_goes_with_the_call_that_it_closes(tmp_path, stop, text):
    llm = reciting.load(tmp_path, f"Now.{TAGGED}", reciting.thinker(), tools=TOOLS)
    params = SamplingParams(temperature=0, stop=stop, include_stop_str_in_output=True)
    (output,) = llm.chat(reciting.CHAT, params, tools=TOOLS)[0].outputs
    assert (output.text, arguments(output)) == (text, [ARGUMENTS])
