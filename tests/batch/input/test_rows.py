"""From a row's fields to its id, prompt, settings and extra."""

import datetime
import json
import math
import os
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest

from engine import SamplingParams
from engine.batch.input.row_maker import RowMaker, single_prompt
from engine.errors import InputError
from engine.options.call import Call
from engine.options.seeds import row_seed
from engine.text.messages import Conversation
from tests.batch.reading import open_rows, piped, prompts

USER = [{"role": "user", "content": "a"}]
REQUEST = {"custom_id": "x", "url": "/v1/completions", "body": {"prompt": "a"}}


def lines(*rows):
    return "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ('Reply as {"a": {"b": 1}} or {}: {body}', 'Reply as {"a": {"b": 1}} or {}: {x} {{ x }}'),
        ('{ "a": {x}}', '{ "a": \\1 {body}}'),
        ("{{x}} {x}{ x }", "{x} \\1 {body}\\1 {body}"),
        ("{Größe (cm)} {ticket text}", "1.5 t"),
        ("{¿Qué?} {...}", "q {...}"),
        ("{none}|{list}|{flag}", '|["é", null]|true'),
    ],
)
def test_a_template_is_filled_by_name_and_all_else_stays_text(read, template, prompt):
    fields = {"body": "{x} {{ x }}", "x": "\\1 {body}", "Größe (cm)": 1.5, "Ticket_Text ": "t"}
    fields |= {"none": None, "list": ["é", None], "flag": True, "¿Qué?": "q"}
    (row,) = read("a.jsonl", lines(fields), template=template)
    assert (row.prompt, row.extra) == (prompt, fields)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"template": "{bdy}"}, "--template names 'bdy'.*did you mean 'body'"),
        ({"template": "{body.__class__}"}, "no column has that name"),
        ({"template": "{body} {yes|no}"}, r"write \{\{yes\|no\}\}"),
        ({"template": "{{ body }}"}, "single braces"),
        ({"prompt_column": "text"}, "--prompt-column names 'text'.*columns are: 'key', 'body'"),
        ({"prompt_column": "body", "id_column": "number"}, "--id-column names 'number'"),
    ],
)
@pytest.mark.parametrize("content", ["key,body\n1,a\n", '{"key": 1, "body": "a"}\n'])
def test_a_name_that_no_column_has_is_refused_at_once(tmp_path, content, options, cause):
    (tmp_path / "file").write_text(content)
    for path in (tmp_path / "file", piped(tmp_path / "pipe", content.encode())):
        with pytest.raises(InputError, match=cause):
            open_rows(path, **options)


def test_a_row_with_nothing_for_the_template_fails_alone(read):
    rows = [{"a": "x"}, {"a": "", "b": None}, {"a": "x", "b": "", "messages": USER}]
    lacking, empty, good = read("a.jsonl", lines(*rows), template="{a}-{b}", system="S")
    assert "has no b" in lacking.error
    assert "nothing in a or b" in empty.error
    assert good.prompt == Conversation([{"role": "user", "content": "x-"}], "S")


def test_a_column_in_the_template_is_not_a_setting(read):
    (row,) = read(
        "a.jsonl", lines({"choices": [1, 2], "n": 2}), template="Pick: {choices}", row_settings=True
    )
    assert (row.prompt, row.params.choices, row.params.n) == ("Pick: [1, 2]", None, 2)


def test_prompt_in_a_template_is_the_prompt_column_or_the_flag(read):
    options = {"template": "Q: {prompt}", "prompt_column": "body"}
    assert prompts(read("a.csv", "body\na\n", **options)) == ["Q: a"]
    assert single_prompt("{a}", Call.pick({"template": "Q: {prompt}"})) == "Q: {a}"
    with pytest.raises(InputError, match=r"only \{prompt\}"):
        single_prompt("{a}", Call.pick({"template": "{body}"}))


def test_named_columns_take_the_place_of_the_usual_ones(read):
    rows = [{"key": "k", "q": "a", "id": 1, "prompt": "b"}, {"q": USER}, {"q": [5]}, {"q": None}]
    text, *others = read("a.jsonl", lines(*rows), prompt_column="q", id_column="key")
    assert (text.id, text.prompt, text.extra) == ("k", "a", {"id": 1, "prompt": "b"})
    assert prompts(others) == [Conversation(USER), [5], "the row has no q"]


def test_json_may_give_numbers_as_text_and_its_own_text_stays(read):
    fields = {"Prompt": "", "top_p": "0,5", "max_tokens": "7", "seed": "", "stop": '["a"]'}
    (row,) = read("a.jsonl", lines(fields), seed=3)
    expected = SamplingParams(top_p=0.5, max_tokens=7, stop=['["a"]'], seed=row_seed(3, 0))
    assert (row.prompt, row.params, row.error) == ("", expected, None)


def test_one_rows_settings_reach_no_other(read):
    settings = [{"n": 2}, {"n": 2}, {}, {"regex": "a", "choices": ["a"]}, {"regex": "b"}, {}]
    rows = read("a.jsonl", lines(*({"prompt": "a"} | each for each in settings)), choices=["c"])
    assert [(row.params.n, row.params.constraint_name, bool(row.error)) for row in rows] == [
        *[(2, "choices", False)] * 2,
        (1, "choices", False),
        (1, "choices", True),
        (1, "regex", False),
        (1, "choices", False),
    ]
    assert [row.params.seed for row in rows] == [row_seed(0, index) for index in range(6)]


def test_an_id_seen_before_fails_and_names_the_first(read):
    rows = [{"id": 7}, {"id": "7"}, {"id": 7.0}, {"id": "007"}, {"id": 5}, {}, {"id": 6, "n": 0}]
    rows = read("a.jsonl", lines(*({"prompt": "a"} | row for row in [*rows, {"id": 6}])))
    assert [row.error for row in rows if "n must" not in str(row.error)] == [
        None,
        "duplicate id '7': line 1 has it too",
        "duplicate id 7: line 1 has it too",
        None,
        None,
        "duplicate id 5: line 5 has it too (a row with no id gets its index)",
        "duplicate id 6: line 7 has it too",
    ]


def test_a_broken_row_does_not_take_a_good_rows_id(read):
    assert read("a.jsonl", lines("{", {"id": 0, "prompt": "a"}))[1].error is None


@pytest.mark.parametrize(
    "rows",
    [
        ["oops", {"text": "a"}, {"prompt": "a", "n": 2}, {"id": 2, "prompt": "b"}, REQUEST],
        ["oops", {"body": {}}, REQUEST, REQUEST, {"prompt": "a"}],
    ],
)
def test_no_row_depends_on_the_limit(read, rows):
    whole = read("a.jsonl", lines(*rows))
    for limit in range(7):
        assert read("a.jsonl", lines(*rows), limit=limit) == whole[:limit]


def test_every_row_of_an_openai_file_is_answered_in_kind(read):
    broken, good, again, other = read("data", lines("oops", REQUEST, REQUEST, {"prompt": "a"}))
    assert (good.id, good.prompt, good.params.seed) == ("x", "a", row_seed(0, "x"))
    assert all(row.endpoint and row.error for row in (broken, again, other))
    assert "duplicate id" in again.error
    (ticket,) = read("a.csv", "custom_id,body,url\n1,a,/v1/x\n", template="{body}")
    assert (ticket.endpoint, ticket.prompt) == (None, "a")


def test_a_file_tells_all_its_settings_and_reads_twice(tmp_path):
    content = lines({"prompt": "a", "Top P": 1}, *[{"prompt": "a"}] * 200, {"prompt": "a", "n": 2})
    (tmp_path / "file").write_text(content)
    with open_rows(tmp_path / "file") as rows:
        assert (rows.is_file, rows.total, rows.settings) == (True, 202, ["Top P", "n"])
        assert list(rows) == list(rows) != []
    with open_rows(tmp_path / "file", row_settings=False) as rows:
        assert (rows.settings, next(iter(rows)).extra) == ([], {"Top P": 1})
    with open_rows(piped(tmp_path / "pipe", content.encode())) as rows:
        assert rows.settings == ["Top P"]
        with pytest.warns(RuntimeWarning, match="line 202: also read as settings: n"):
            assert list(rows)[-1].params.n == 2


def test_json_lines_come_from_standard_input_as_they_are_written(monkeypatch):
    ends = os.pipe()
    with open(ends[0]) as stdin, open(ends[1], "w", buffering=1) as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        writer.write(lines({"prompt": "a"}))
        with open_rows("-") as rows:
            each = iter(rows)
            assert (rows.name, next(each).prompt) == ("standard input", "a")
            writer.write(lines({"prompt": "b"}))
            assert next(each).prompt == "b"


def test_typed_values_make_a_row_by_the_same_rules():
    maker = RowMaker(Call.pick({"template": "{day}", "row_settings": True, "seed": 4}))
    fields = {"id": math.nan, "day": datetime.date(2024, 1, 2), "top_p": Decimal("0.5")}
    fields |= {"n": np.int64(2), "temperature": np.float32("nan"), "x": np.array([1.0, np.inf])}
    row = maker.row(fields, "row 9", 8)
    assert (row.id, row.prompt, row.error) == (8, "2024-01-02", None)
    assert row.params == SamplingParams(top_p=0.5, n=2, seed=row_seed(4, 8))
    assert row.extra == {"day": "2024-01-02", "x": [1.0, None]}
    fields["x"] = fields
    assert "nested too deeply" in maker.row(fields, "row 9", 8).error


def test_reading_rows_imports_no_model_library_and_no_extra():
    script = "import sys, engine.batch.input.rows; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"torch", "transformers", "pyarrow"}.isdisjoint(modules)


@pytest.mark.parametrize("how", [{"template": "{city}"}, {"prompt_column": "city"}])
def test_columns_are_data_where_the_prompt_must_be_pointed_out(read, how):
    table = "id,city,temperature,choices,system\n1,Rome,31,a or b,metric\n"
    (row,) = read("a.csv", table, **how)
    assert (row.prompt, row.params) == ("Rome", SamplingParams(seed=row_seed(0, "1")))
    assert (
        row.extra.items() >= {"temperature": "31", "choices": "a or b", "system": "metric"}.items()
    )
    (row,) = read("a.csv", table, row_settings=True, **how)
    assert (row.params.temperature, row.prompt.system) == (31, "metric")


def test_a_rows_system_makes_a_chat_and_wins_over_the_jobs(read):
    asked = [{"role": "user", "content": "Hi"}]
    rows = lines(
        {"prompt": "Hi", "system": "A"}, {"messages": asked, "system": "B"}, {"prompt": "Hi"}
    )
    assert prompts(read("a.jsonl", rows)) == [
        Conversation(asked, "A"),
        Conversation(asked, "B"),
        "Hi",
    ]
    assert [row.prompt.system for row in read("a.jsonl", rows, system="C")] == [*"ABC"]
    plain = read("a.jsonl", rows, chat=False)[0]
    assert (plain.prompt, plain.extra) == ("Hi", {"system": "A"})


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("max_new_tokens", "max_tokens"),
        ("max_completion_tokens", "max_tokens"),
        ("sampling_params", "fields of the row"),
        ("temprature", "temperature"),
        ("topP", "top_p"),
        ("System Prompt", "system"),
    ],
)
def test_a_misnamed_setting_gets_one_message_with_the_likely_option(read, name, meant):
    content = lines({"prompt": "a", "team": 1}, *[{"prompt": "b", name: 5}] * 3)
    with pytest.warns(RuntimeWarning, match=f"'{name}' .did you mean .*{meant}") as said:
        assert read("a.jsonl", content)[1].extra == {name: 5}
    assert len(said) == 1
    read("a.jsonl", content, row_settings=False)  # with no warning, which would fail


def test_ordinary_columns_get_no_message(read):
    names = ["tool", "choice", "topic", "step", "speed", "tokens", "answer", "label", "source"]
    assert len(read("a.jsonl", lines({"prompt": "a"} | dict.fromkeys(names, 1)))[0].extra) == 9
