"""A thought comes apart from the answer, to which alone the stops and constraints apply."""

import json
import re

import pytest

from engine import SamplingParams
from tests import reciting, tiny
from tests.reciting import CHAT

GREEDY = SamplingParams(temperature=0)
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
# A tokenizer, what opens a thought, and what lies between that and the answer.
MODELS = {
    "tokens": (reciting.thinker, "<think>\n", "\n</think>\n\n"),
    "letters": (
        lambda: reciting.tokenizer(template=reciting.TURNS + "{# </think> #}" + reciting.OPENING),
        "<think>",
        "</think> ",
    ),
    "mistral": (lambda: reciting.tokenizer([], ["[THINK]", "[/THINK]"]), "[THINK]", "[/THINK]"),
    "gemma": (
        lambda: reciting.tokenizer([], ["<|channel>", "<channel|>"]),
        "<|channel>thought\n",
        "<channel|>",
    ),
    "gpt-oss": (
        lambda: reciting.tokenizer([], reciting.CHANNELS),
        ANALYSIS,
        f"<|end|><|start|>assistant{FINAL}",
    ),
}


def reply(llm, messages=CHAT, options=None, **settings):
    (result,) = llm.chat(messages, GREEDY.changed(settings), **options or {})
    assert result.error is None
    return result.outputs[0]


@pytest.fixture(scope="module", params=MODELS)
def thinking(request, tmp_path_factory):
    made, start, end = MODELS[request.param]
    return reciting.load(tmp_path_factory.mktemp("m"), f'{start}Né? Yes.{end}["Yes.", 2]', made())


def test_the_thought_and_the_answer_come_apart(thinking):
    output = reply(thinking)
    assert (output.reasoning, output.text) == ("Né? Yes.", '["Yes.", 2]')
    answer = thinking.tokenizer.decode(output.token_ids[output.reasoning_tokens :])
    assert answer.lstrip() == '["Yes.", 2]</s>'
    assert "".join(thinking.stream(CHAT, GREEDY)) == output.text


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"stop": ["."]}, '["Yes'),
        ({"json_schema": {"type": "array"}}, '["Yes.", 2]'),
        ({"regex": r'\["[A-Za-z]+'}, '["Yes'),
        ({"choices": ['["No', '["Yes.']}, '["Yes.'),
        ({"labels": ["Né", '["Yes.", 2]']}, '["Yes.", 2]'),
    ],
)
def test_stops_and_constraints_apply_to_the_answer(thinking, settings, text):
    output = reply(thinking, max_tokens=100, **settings)
    assert (output.reasoning, output.text[: len(text)]) == ("Né? Yes.", text)
    assert "regex" in settings or output.text == text


def test_a_text_that_is_cut_in_its_thought_keeps_that(thinking):
    whole = reply(thinking)
    count = whole.token_ids.index(thinking.tokenizer.encode("?")[-1]) + 1
    output = reply(thinking, max_tokens=count)
    assert (output.reasoning, output.text, output.finish_reason) == ("Né?", "", "length")
    (result,) = thinking.chat(CHAT, GREEDY.changed({"max_tokens": count, "regex": "a*"}))
    assert "does not match regex" in result.error and "thinking_budget" in result.error


def test_with_separate_reasoning_off_the_text_is_all_that_was_written(thinking):
    output = reply(thinking, separate_reasoning=False, skip_special_tokens=False)
    assert (output.reasoning, output.text) == (
        None,
        thinking.tokenizer.decode(output.token_ids[:-1]),
    )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("budget", [0, 3])
def test_a_budget_closes_the_thought_after_that_many_tokens(tmp_path, name, budget):
    made, start, end = MODELS[name]
    llm = reciting.load(tmp_path, start.strip() + "abcdefghij" * 9, made())
    output = reply(llm, thinking_budget=budget)
    assert output.reasoning == "abc"[:budget] and output.text.endswith("abcdefghij")
    assert llm.tokenizer.decode(output.token_ids).startswith(
        start.strip() + "abc"[:budget] + end.strip()
    )


def test_a_budget_finishes_an_end_marker_that_is_partly_written(tmp_path):
    llm = reciting.load(tmp_path, "<think>a</think>b", MODELS["letters"][0]())
    assert [(x.reasoning, x.text) for x in [reply(llm, thinking_budget=4)]] == [("a", "b")]


@pytest.mark.parametrize(
    ("prefill", "written", "expected"),
    [
        ("<think>\n", "a</think>\n\nb", ("a", "b")),
        ("<think>\n\n</think>\n\n", " b</think>", (None, " b</think>")),
        ("", "<think>\n\n</think>\n\nb", ("", "b")),
        ("", "\n <b>a</think>", (None, "\n <b>a</think>")),
        ("", "b<think>a</think>", (None, "b<think>a</think>")),
        ("", "<think>a</think>b</think><think>c", ("a", "b</think><think>c")),
        ("", " <thi", (None, " <thi")),
        ("", "<think>a", ("a", "")),
    ],
)
def test_only_a_thought_at_the_start_of_a_reply_is_one(tmp_path, prefill, written, expected):
    llm = reciting.load(tmp_path, written, reciting.thinker(), prefill=prefill)
    output = reply(llm, options={"chat_template_kwargs": {"prefill": prefill}})
    assert (output.reasoning, output.text) == expected


def test_a_marker_may_share_its_tokens_with_the_text_around_it(tmp_path):
    made = reciting.tokenizer([".</", ">So", ">b"], template=MODELS["letters"][0]().chat_template)
    output = reply(reciting.load(tmp_path, "<think>So a.</think>bc", made))
    assert (output.reasoning, output.text) == ("So a.", "bc")


def test_a_users_marker_opens_no_thought_but_a_continued_reply_may(tmp_path):
    llm = reciting.load(tmp_path, "a" * 40 + "</think>b", reciting.thinker())
    assert reply(llm, [{"role": "user", "content": "<think>"}]).reasoning is None
    for begun, has_thought in {"<think>So": True, "<think>So</think>": False, "So": False}.items():
        chat = [*CHAT, {"role": "assistant", "content": begun}]
        output = reply(llm, chat, {"continue_final_message": True})
        assert (output.text == "b", output.reasoning is not None) == (has_thought, has_thought)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (f"{FINAL}b", (None, "b")),
        (
            f"{ANALYSIS}a<|end|><|start|>assistant<|channel|>final <|constrain|>JSON<|message|>1",
            ("a", "1"),
        ),
        (f"{ANALYSIS}a<|end|><|start|>assistant{ANALYSIS}c<|end|>{FINAL}b", ("a\n\nc", "b")),
        (f"<|channel|>commentary<|message|>b<|end|><|start|>assistant{FINAL}c", (None, "b\n\nc")),
        ("b", (None, "b")),
    ],
)
def test_the_channels_of_gpt_oss(tmp_path, written, expected):
    output = reply(reciting.load(tmp_path, written, MODELS["gpt-oss"][0]()))
    assert (output.reasoning, output.text) == expected


def test_a_plain_prompts_text_is_split_only_under_a_budget(tmp_path):
    llm = reciting.load(tmp_path, "<think>a</think>b", reciting.thinker())
    prompt = llm.chat(CHAT, GREEDY)[0].prompt_token_ids
    whole, split = llm.generate([prompt] * 2, [GREEDY, GREEDY.changed({"thinking_budget": 9})])
    assert (whole.outputs[0].text, split.outputs[0].text) == ("<think>a</think>b", "b")


def test_a_budget_on_a_model_that_does_not_think_is_refused(plain):
    params = SamplingParams(thinking_budget=5)
    for result in (*plain.chat(CHAT, params), *plain.generate("Hi", params)):
        assert result.refused and "the model does not think" in result.error


@pytest.mark.parametrize("name", ["tokens", "letters", "gpt-oss"])
def test_any_draft_gives_the_same_thought_and_a_legal_answer(tmp_path, name):
    made, start, end = MODELS[name]
    made = made()
    network = tiny.model(vocab_size=len(made))
    folder = tiny.save(network, tmp_path / "model", made)
    draft = tiny.save(tiny.blurred(network), tmp_path / "draft")
    bias = {made.encode(marker.strip())[1]: 7 for marker in (start, end)}
    bias |= {made.encode("\n")[1]: 4}
    settings = [
        {"regex": "[a-c]{3}"},
        {"json_schema": {"type": "boolean"}},
        {},
        {"labels": ["x", "y"]},
    ]
    each = [
        SamplingParams(seed=seed, n=2, logit_bias=bias, max_tokens=90, thinking_budget=seed, **own)
        for seed in (0, 3, 11)
        for own in settings
    ]
    each.append(SamplingParams(seed=1, n=2, max_tokens=40, logit_bias=bias, bad_words=["\n\n"]))

    def outcomes(llm):
        results = llm.chat([CHAT] * len(each), each)
        outputs = [output for result in results for output in result.outputs]
        return tiny.essence(results), [(x.reasoning, x.label_probs) for x in outputs]

    expected = outcomes(tiny.load(folder))
    for options in (
        {"draft": draft},
        {"draft": "ngram"},
        {"draft": folder, "draft_quantize": "none"},
    ):
        llm = tiny.load(folder, draft_tokens=5, **options)
        assert outcomes(llm) == expected and llm.stats.drafted_tokens
    assert sum(thought is not None for thought, _ in expected[1]) > 8
    for at in range(0, 24, 8):
        assert all(re.fullmatch("[a-c]{3}", text) for _, text, *_ in expected[0][at : at + 2])
        assert all(type(json.loads(text)) is bool for _, text, *_ in expected[0][at + 2 : at + 4])


def test_a_template_that_only_opens_a_thought_shows_that_the_model_thinks(tmp_path):
    template = reciting.TURNS + "{% if add_generation_prompt %}assistant\n<think>{% endif %}"
    output = reply(
        reciting.load(tmp_path, "a\n</think>\n\nb", reciting.tokenizer(template=template))
    )
    assert (output.reasoning, output.text) == ("a", "b")


def test_a_prompt_that_has_opened_the_final_channel_gets_no_second_header(tmp_path):
    llm = reciting.load(tmp_path, "b", MODELS["gpt-oss"][0](), prefill=FINAL)
    output = reply(llm, options={"chat_template_kwargs": {"prefill": FINAL}}, labels=["a", "b"])
    assert llm.tokenizer.decode(output.token_ids) == "b</s>"


def test_a_budget_whose_end_is_ruled_out_is_refused_by_name(thinking):
    end = thinking.tokenizer.encode(thinking._engine.requests.replies.format_of("").reasoning.end)[
        1:
    ]
    word = thinking.tokenizer.decode(end)
    for name, value in {"bad_words": word, "banned_token_ids": end, "allowed_token_ids": 9}.items():
        (result,) = thinking.chat(CHAT, SamplingParams(thinking_budget=1, **{name: value}))
        assert result.refused and f"{name} rules that out" in result.error
