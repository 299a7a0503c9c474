"""CSV and TSV, as spreadsheets and people write them."""

import csv
import io
import random

import pytest

from engine import SamplingParams
from engine.errors import InputError
from tests.batch.reading import meaning, prompts

CLEAN = 'id,prompt,top_p,max_tokens\n007,"two\nlines, here",,5\nb,Twice,0.25,\n'


def test_an_id_keeps_its_zeros_an_empty_cell_is_not_set_and_a_prompt_may_have_two_lines(read):
    first, second = read("a.csv", CLEAN, top_p=0.9)
    assert (first.id, first.prompt, first.place) == ("007", "two\nlines, here", "line 2")
    assert (first.params.top_p, first.params.max_tokens, first.extra) == (0.9, 5, {})
    assert (second.params.top_p, second.params.max_tokens, second.place) == (0.25, 128, "line 4")


@pytest.mark.parametrize(
    "saved",
    [
        'id;prompt;top_p;max_tokens\n007;"two\nlines, here";;5,0\nb;Twice;0,25;\n',
        'id|prompt|top_p|max_tokens\n007|"two\nlines, here"||5\nb|Twice|.25\n',
        'id, prompt, top_p, max_tokens\n007, "two\nlines, here", , 5\nb, Twice, 0.25, \n',
        CLEAN.replace("id,prompt,top_p,max_tokens", '"ID",Prompt ,Top-P,"Max\nTokens"'),
        CLEAN.replace("\nb", "\n,,,\n\n \nb") + ",,,\n",
        CLEAN.replace("s\n0", "s,\n0").replace("5\n", "5,\n"),
        CLEAN.replace("0.25", '"0,25"').replace(",5", ", 5.0 "),
        CLEAN.replace(",,5", ",NULL,5e0"),
        "sep=,\n" + CLEAN,
    ],
    ids=lambda saved: saved[:12],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(read, saved):
    assert meaning(read("a.csv", saved)) == meaning(read("a.csv", CLEAN))


@pytest.mark.parametrize(
    "title",
    [
        "Prompts\n",
        "a;b;c;d\n",
        "Tickets,,,\n,,,\n",
        "Tickets, March, May, June\n",
        'On,Monday\n"By" me\n\n',
    ],
)
def test_a_title_above_the_header_is_skipped_with_a_word(read, title):
    line = title.count("\n") + 1
    with pytest.warns(RuntimeWarning, match=f"line {line} is read as the header"):
        rows = read("a.csv", title + CLEAN)
    assert meaning(rows) == meaning(read("a.csv", CLEAN))
    assert rows[0].place == f"line {line + 1}"


def test_two_lines_that_could_be_the_header_are_settled_by_a_flag(read):
    for content in ("Prompt\nid,prompt\n1,a\n", "kind,text\nprompt,hello\na,b\n"):
        with pytest.raises(InputError, match=r"line 1 or line 2 .*--header-line"):
            read("a.csv", content)
        assert prompts(read("a.csv", content, header_line=2)) == ["a"]
    with pytest.raises(InputError, match="--header-line 9"):
        read("a.csv", CLEAN, header_line=9)


@pytest.mark.parametrize(
    "content",
    [
        "id,text,type\n1,hello,\n2,bye,prompt\n3,c,d\n",
        "id,text,kind,note\n1,hello,reply,x\n2,bye,prompt,\n3,thanks,reply,\n",
        "id,text\n1,hello\n\n2,prompt\n3,c\n",
    ],
)
def test_a_row_that_holds_the_word_prompt_is_not_taken_for_the_header(read, content):
    with pytest.raises(InputError, match="could be the header"):
        read("a.csv", content)


def test_a_row_with_too_many_cells_keeps_an_id_that_comes_first(read):
    assert [row.id for row in read("a.csv", "id,prompt\n1,a\n2,b,c\n")] == ["1", "2"]
    assert [row.id for row in read("a.csv", "prompt,id\na,x\nb,c,y\n")] == ["x", 1]


def test_quotes_that_enclose_whole_rows_of_a_tsv_get_one_warning(read):
    content = 'id\tprompt\n4\t"open\n5\tfine\n6\tis 12"\n7\t"a\n8\tb"\n'
    with pytest.warns(RuntimeWarning, match="line 2: .* 3 lines .* --no-quoting") as said:
        assert [row.id for row in read("a.tsv", content)] == ["4", "7"]
    assert len(said) == 1
    assert [row.id for row in read("a.tsv", content, quoting=False)] == [*"45678"]
    assert prompts(read("a.tsv", 'id\tprompt\n1\t"two\nlines"\n')) == ["two\nlines"]


def test_a_lone_column_keeps_its_commas_and_spaces(read):
    content = 'prompt\n Hello, you; hi\n"a ""b"""\n'
    assert prompts(read("a.csv", content)) == [" Hello, you; hi", 'a "b"']


def test_another_delimiter_is_named(read):
    assert prompts(read("data", "id:prompt\n1:a,b\n", delimiter=":")) == ["a,b"]
    assert prompts(read("data", "id\tprompt\n1\ta,b\n", delimiter="tab")) == ["a,b"]
    with pytest.raises(InputError, match="delimiter must be"):
        read("data", "", delimiter="::")


def test_columns_with_no_name_or_the_same_name_are_all_kept(read):
    (row,) = read("a.csv", ",prompt,note,,note\n0,a,b,,c\n")
    assert row.extra == {"column 1": "0", "note": "b", "note (column 5)": "c"}


@pytest.mark.parametrize("header", ["prompt,prompt", "Prompt,PROMPT", "prompt,Top P,top-p"])
def test_two_columns_for_one_role_are_refused(read, header):
    with pytest.raises(InputError, match="two columns have one name"):
        read("a.csv", header + "\na,b\n")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2,Hello, you", "3 cells, and the header 2"),
        ('2,"Hello" you', "--no-quoting"),
        ('2,"never closed', "--no-quoting"),
        ("2,", "needs one of prompt"),
        ("2", "needs one of prompt"),
    ],
)
@pytest.mark.parametrize("last", ["3,b", '3,"b"'])
def test_a_bad_row_fails_between_good_ones(read, line, cause, last):
    before, bad, after = read("a.csv", f"id,prompt\n1,a\n{line}\n{last}\n")
    assert (before.prompt, bad.place, after.prompt, after.place) == ("a", "line 3", "b", "line 4")
    assert cause in bad.error
    assert after.error is None


def test_the_rest_of_a_broken_cell_is_not_run_as_a_prompt(read):
    rows = read("a.csv", 'prompt,id\n"one\ntwo\nthree')
    assert [row.prompt for row in rows] == [None] * 3


def test_quotes_that_never_end_are_refused_and_not_read_again_and_again(read):
    with pytest.raises(InputError, match="line 3: a quote is not closed"):
        read("a.csv", "id,prompt\n" + 'a",",b\n' * 1000)


def test_quotes_can_be_text(read):
    content = 'id\tprompt\n1\t"Hello" you\n2\t"a"\n'
    assert prompts(read("a.tsv", content, quoting=False)) == ['"Hello" you', '"a"']


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.filterwarnings("ignore:.*each look like a row")  # random cells may
def test_whatever_csv_writes_comes_back(read, delimiter):
    draw = random.Random(0)
    cells = [["x" + "".join(draw.choices('",;\t|\n a', k=8)) for _ in "ab"] for _ in range(300)]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["prompt", "note"], *cells])
    assert [[row.prompt, row.extra["note"]] for row in read("a.csv", text.getvalue())] == cells


def cell_row(read, name, cell, **options):
    text = io.StringIO()
    csv.writer(text).writerows([["prompt", name], ["a", cell]])
    return read("a.csv", text.getvalue(), **options)[0]


@pytest.mark.parametrize(
    ("name", "cell", "value"),
    [
        ("temperature", "1,125", 1.125),
        ("temperature", "1E-2", 0.01),
        ("presence_penalty", "\N{MINUS SIGN}0,5", -0.5),
        ("seed", str(2**64 - 1), 2**64 - 1),
        ("seed", "1.234.567", 1234567),
        ("max_tokens", "1\N{NO-BREAK SPACE}500", 1500),
        ("max_tokens", "none", None),
        ("top_k", "None", 0),
        ("ignore_eos", "TRUE", True),
        ("ignore_eos", "1", True),
        ("stop", " ", [" "]),
        ("stop", "[INST]", ["[INST]"]),
        ("stop", "[1]", ["[1]"]),
        ("stop", '["\\n", "a"]', ["\n", "a"]),
        ("stop_token_ids", "[1, 2]", [1, 2]),
        ("stop_token_ids", "198", [198]),
        ("logit_bias", '{"198": -5}', {198: -5}),
        ("choices", '["yes", "no"]', ["yes", "no"]),
        ("regex", "[0-9]{3}", "[0-9]{3}"),
        ("json_schema", '{"type": "integer"}', {"type": "integer"}),
    ],
)
def test_a_cell_spells_any_setting(read, name, cell, value):
    row = cell_row(read, name, cell)
    assert row.error is None
    assert getattr(row.params, name) == getattr(SamplingParams(**{name: value}), name)


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("temperature", "warm"),
        ("temperature", "nan"),
        ("max_tokens", "1,5"),
        ("stop", "['a', 'b']"),
        ("choices", "[1, 2]"),
        ("stop_token_ids", "[" * 5000),
        ("json_schema", "configs/greedy.yaml"),
    ],
    ids=lambda value: value[:20],
)
def test_a_cell_that_is_no_setting_names_the_flag_that_keeps_it(read, name, cell):
    error = cell_row(read, name, cell).error
    assert error.startswith(name)
    assert "--no-row-settings" in error
    kept = cell_row(read, name, cell, row_settings=False)
    assert (kept.error, kept.extra) == (None, {name: cell})


def test_a_rows_schema_is_never_a_path(read, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "integer"}')
    assert "not valid JSON" in cell_row(read, "json_schema", tmp_path / "schema.json").error


@pytest.mark.parametrize(
    ("cell", "with_comma", "without"), [("2,000", 2, 2000), ("2.000", 2000, 2)]
)
def test_a_mark_that_may_group_thousands_is_settled_by_a_flag(read, cell, with_comma, without):
    assert "--decimal-comma" in cell_row(read, "max_tokens", cell).error
    assert cell_row(read, "max_tokens", cell, decimal_comma=True).params.max_tokens == with_comma
    assert cell_row(read, "max_tokens", cell, decimal_comma=False).params.max_tokens == without


def test_messages_and_token_ids_are_json_in_a_cell(read):
    content = 'messages;prompt_token_ids\n[{"role": "user", "content": "a"}];\n;[5, 6]\nhello;\n'
    chat, ids, bad = read("a.csv", content)
    assert (chat.prompt.messages, ids.prompt) == ([{"role": "user", "content": "a"}], [5, 6])
    assert "messages must be a list" in bad.error


def test_quotes_that_enclose_whole_rows_of_a_csv_get_the_same_warning(read):
    content = 'id,prompt\n1,"Late parcel\n2,Charged twice\n\n3,A screen of 27"\n'
    with pytest.warns(RuntimeWarning, match="line 2: .* to line 5, .* --no-quoting"):
        assert len(read("a.csv", content)) == 1
    assert len(read("a.csv", content, quoting=False)) == 3
    assert len(read("a.csv", 'id,prompt\n1,"Dear all,\nit is late, again"\n')) == 1


def test_prose_commas_neither_hide_merged_rows_nor_look_like_them(read):
    content = 'id,prompt\n0,"Hi\nthere, you"\n1,"Late\n2,Charged twice, again\n3,A 27"\n'
    with pytest.warns(RuntimeWarning, match="line 4: .* to line 6"):
        read("a.csv", content)


def test_the_second_of_two_joined_exports_may_order_its_columns_its_own_way(read):
    rows = read("a.csv", "id,prompt,team\n1,a,x\nID,team,prompt\n2,y,b\n")
    assert [(row.id, row.prompt, row.extra["team"]) for row in rows] == [
        ("1", "a", "x"),
        ("2", "b", "y"),
    ]


@pytest.mark.parametrize(
    ("second", "extra"),
    [
        ("\ufeffPrompt, ID\nb,2", {}),
        ("id,note,prompt\n2,z,b", {"note": "z"}),
        ("note,team,id,prompt\nz,y,2,b", {"note": "z", "team": "y"}),
    ],
)
def test_a_second_header_with_other_columns_is_named(read, second, extra):
    with pytest.warns(RuntimeWarning, match="line 3 is read as the header"):
        _, row = read("a.csv", f"id,prompt,team\n1,a,x\n{second}\n", header_line=1)
    assert (row.id, row.prompt, row.extra) == ("2", "b", extra)


@pytest.mark.parametrize("row", ["1,prompt,team", "lang,team,prompt"])
def test_a_row_that_could_be_a_header_is_kept_and_named(read, row):
    with pytest.warns(RuntimeWarning, match="line 2 is read as a row"):
        assert prompts(read("a.csv", f"id,prompt,team\n{row}\n2,b,x\n")) == [row.split(",")[1], "b"]
