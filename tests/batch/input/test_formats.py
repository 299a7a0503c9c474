"""Every format, under any name, zipped or piped, gives the same rows."""

import csv
import datetime
import gzip
import io
import json
import math
import pickle
import random
import subprocess
import sys
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import SamplingParams
from engine.batch.input import json_array, parquet
from engine.batch.input.entry import MAX_ROW
from engine.batch.input.parquet_pages import page_sizes
from engine.errors import InputError
from engine.options.json_kinds import MAX_DEPTH
from engine.options.seeds import row_seed
from tests.batch.reading import meaning, open_rows, piped, prompts

ROWS = [
    {"id": "007", "prompt": 'Say "é",\u2028then; stop\nhere', "temperature": 0.7, "team": "red"},
    {"id": "b", "prompt": " {x} ]", "temperature": None, "team": "4"},
]
EXPECTED = [
    (
        row["id"],
        row["prompt"],
        SamplingParams(temperature=row["temperature"] or 1, seed=row_seed(0, row["id"])),
        {"team": row["team"]},
        None,
    )
    for row in ROWS
]


def as_table(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(table, **how):
    file = io.BytesIO()
    pq.write_table(table, file, **how)
    return file.getvalue()


TEXTS = {
    "a.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "a.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.csv": as_table(ROWS, lineterminator="\n"),
    "a.tsv": as_table(ROWS, lineterminator="\n", delimiter="\t"),
}
FILES = {name: text.encode() for name, text in TEXTS.items()}
FILES["a.parquet"] = as_parquet(pa.Table.from_pylist(ROWS), row_group_size=1)


@pytest.mark.parametrize("name", FILES)
def test_a_format_reads_the_same_by_name_by_content_zipped_and_piped(read, tmp_path, name):
    for index, content in enumerate([FILES[name], gzip.compress(FILES[name])]):
        for called in (name, name.upper() + ".gz", "data", "data.txt"):
            assert meaning(read(called, content)) == EXPECTED
        with open_rows(piped(tmp_path / str(index), content)) as rows:
            assert (rows.is_file, rows.total, rows.settings) == (False, None, ["temperature"])
            assert meaning(rows) == EXPECTED


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\ufeff" + text).encode("utf-16-be"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" * 500 + text + "\n \t\n\n",
        lambda text: text.rstrip(),
    ],
    ids=["BOM", "UTF-16", "big-endian", "CRLF", "CR", "blank lines", "no last newline"],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, name, save):
    assert meaning(read(name, save(TEXTS[name]))) == EXPECTED
    assert meaning(read("data", save(TEXTS[name]))) == EXPECTED


@pytest.mark.parametrize("name", TEXTS)
def test_files_that_were_joined_read_as_one(read, name):
    rows = read(name, ("\ufeff" + TEXTS[name] + "\n") * 2)
    assert meaning(rows[:2]) == EXPECTED
    assert [row.error.partition(":")[0] for row in rows[2:]] == [
        "duplicate id '007'",
        "duplicate id 'b'",
    ]


@pytest.mark.parametrize("name", ["a.txt", "data"])
def test_plain_text_is_a_prompt_a_line_as_it_stands(read, name):
    lines = ['[INST] "Hello", he said ', "Add 1,000 and {x}", "prompt", "a, prompt, b"]
    rows = read(name, "\r\n\r\n".join(lines))
    assert [(row.id, row.place, row.prompt) for row in rows] == [
        (index, f"line {2 * index + 1}", line) for index, line in enumerate(lines)
    ]
    assert prompts(read(name, "a\nb", template="Q: {prompt}")) == ["Q: a", "Q: b"]


@pytest.mark.parametrize(
    "content",
    [
        "one\ntwo\nTags: llm,prompt,eval\nthree\n",
        "one\nList: email,messages,calls\n",
        "one\nTags: llm,prompt,eval\nRed, green, or blue?\n",
        "Be quick, prompt, and polite\ntwo\n",
        "id\ttext\n1\thello\n",
    ],
)
def test_lines_that_could_be_a_table_or_text_are_settled_by_a_flag(read, content):
    with pytest.raises(InputError, match="--input-format text"):
        read("a.txt", content)
    assert prompts(read("a.txt", content, input_format="text")) == content.splitlines()


@pytest.mark.parametrize("codec", ["utf-8-sig", "utf-16"])
def test_a_bom_wins_over_the_named_encoding(read, codec):
    (row,) = read("a.csv", "id,prompt\nx,café\n".encode(codec), encoding="cp1252")
    assert (row.id, row.prompt) == ("x", "café")


def test_tabs_below_the_first_line_do_not_make_a_txt_a_table(read):
    assert prompts(read("a.txt", "Fix:\n3\tx\n4\ty\n")) == ["Fix:", "3\tx", "4\ty"]


def test_a_tar_archive_is_not_taken_for_text(read):
    with pytest.raises(InputError, match="tar archive"):
        read("a.tar.gz", gzip.compress(b"a.txt\0\0"))


def test_a_table_with_no_prompt_column_is_not_taken_for_text(read):
    with pytest.raises(InputError, match=r"--prompt-column .* --input-format text"):
        read("data", "Tickets\nkey,body\n1,a\n")
    assert prompts(read("data", "key,body\n1,a\n", prompt_column="body")) == ["a"]
    assert prompts(read("data", "key,body\n1,a\n", input_format="text")) == ["key,body", "1,a"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt", "data"])
def test_an_empty_file_has_no_rows(read, name):
    assert read(name, "") == read(name, "\ufeff\n\n") == []


@pytest.mark.parametrize(("name", "start"), [("a.csv", "prompt\n"), ("a.txt", "\n")])
def test_another_encoding_is_named_and_never_guessed(read, name, start):
    content = (start + "a\ncafé\n").encode("cp1252")
    with pytest.raises(InputError, match=r"line 3: not valid UTF-8.*--encoding"):
        read(name, content)
    assert prompts(read(name, content, encoding="cp1252")) == ["a", "café"]
    good, bad, after = read(name, (start + "é\n").encode() + b"\xe9\nb\n")
    assert (good.prompt, after.prompt) == ("é", "b")
    assert "--encoding" in bad.error


@pytest.mark.parametrize("encoding", ["latin-99", "base64", "rot13", "", "a\0"])
def test_an_encoding_must_be_one_for_text(read, encoding):
    with pytest.raises(InputError, match="encoding must be a text encoding"):
        read("a.txt", "a", encoding=encoding)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl.gz", gzip.compress(FILES["a.jsonl"])[:-9], "gzip is damaged"),
        ("a.csv.gz", gzip.compress(FILES["a.csv"])[:-8] + bytes(8), "gzip is damaged"),
        ("a.txt", "a\nb".encode("utf-16")[:-1], "not valid UTF-16.*--encoding"),
        ("a.xlsx", b"PK\x03\x04....", "save it as CSV"),
        ("a.parquet", FILES["a.parquet"][:-9], "cannot be read as Parquet"),
        ("a.parquet", b"PAR1" + b"\xff" * 99 + FILES["a.parquet"][103:], "header is damaged"),
        ("a.json", '[{"prompt": "a"},\n', "line 1: the array is never closed"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b', "line 2, item 2: a bracket or quote"),
        ("a.json", '[{"prompt": "a",\n{"prompt": "b"}]', "line 1, item 1: a bracket or quote"),
        ("a.jsonl", "a\nb\n", "line 1: not valid JSON.*--input-format"),
        ("a.jsonl", '{"text": "a"}', "--prompt-column.*The columns are: 'text'"),
        ("a.csv", ",,,\n" * 200 + "prompt\na\n", "no header"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_a_file_that_is_wrong_as_a_whole_is_refused_before_any_row(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        open_rows(tmp_path / name)


@pytest.mark.parametrize("item", ['{"prompt": a}', "{'a': 1}", "12", "[{}]", "nul", "}", '{"a",}'])
def test_a_bad_item_of_an_array_spoils_no_other(read, item):
    before, bad, after = read("a.json", f'[\n"a",\n{item},\n{{"prompt": "b"}},\n]')
    assert (before.prompt, after.prompt, after.id) == ("a", "b", 2)
    assert (bad.place, "JSON" in bad.error) == ("line 3, item 2", True)


def test_an_array_reads_as_json_does_wherever_its_pieces_end(read, monkeypatch):
    monkeypatch.setattr(json_array, "_CHUNK", 3)
    monkeypatch.setattr("engine.batch.input.source._PIECE", 8)
    draw = random.Random(0)

    def value(depth):
        text = "".join(draw.choices('"\\[]{},: \né', k=draw.randrange(6)))
        if depth == 0:
            return draw.choice([text, 1.5, None])
        items = [value(draw.randrange(depth)) for _ in range(draw.randrange(3))]
        return draw.choice([items, {text + str(key): item for key, item in enumerate(items)}])

    items = [{"prompt": "a", "x": value(4)} for _ in range(300)]
    for indent in (None, 1):
        rows = read("a.json", json.dumps(items, indent=indent))
        assert [row.extra for row in rows] == [{"x": item["x"]} for item in items]


@pytest.mark.parametrize(
    ("name", "start", "form"),
    [("a.jsonl", "", '{"prompt": "%s"}\n'), ("a.txt", "", "%s\n"), ("a.csv", "prompt\n", "%s\n")],
)
def test_a_row_may_reach_the_limit_and_not_pass_it(read, name, start, form):
    room = MAX_ROW - len(form % "") + 1
    texts = ["a" * room, "a" * (room + 1), "a" * 2 * room, "b"]
    fits, *long, after = read(name, start + "".join(form % text for text in texts))
    assert (len(fits.prompt), after.prompt, after.place) == (room, "b", f"line {4 + bool(start)}")
    assert ["too long" in row.error for row in long] == [True, True]


@pytest.mark.parametrize(
    ("start", "piece", "cause"),
    [
        ('[{"prompt": "', "a", "item 1: .*too long"),
        ("[{", "[", "item 1: .*too long"),
        ('id,prompt\n1,"', "a" * 99 + "\n", "line 2: a quote is still open"),
        ('id,prompt\n1,"', "\n", "line 2: a quote is still open"),
        ('{"prompt": "', "a", "line 1: .*no end in sight"),
    ],
    ids=["string", "brackets", "quote", "quote over blank lines", "line"],
)
def test_a_row_without_end_is_refused(monkeypatch, start, piece, cause):
    monkeypatch.setattr("engine.batch.input.source._ENDLESS", 2 * MAX_ROW)
    script = f"import os\nos.write(1, {start.encode()})\nwhile 1: os.write(1, {piece.encode()}*999)"
    how = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script], **how) as writer:
        monkeypatch.setattr(sys, "stdin", writer.stdout)
        with pytest.raises(InputError, match=f"standard input: .*{cause}"), open_rows("-") as rows:
            list(rows)


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", "%s\n%s\n%s"), ("a.json", "[%s,%s,%s]")])
def test_nesting_has_a_fixed_limit_and_what_passes_can_be_sent_on(read, name, form):
    depths = [MAX_DEPTH - 1, MAX_DEPTH, 20_000]
    items = tuple(f'{{"prompt": "a", "x": {"[" * depth}{"]" * depth}}}' for depth in depths)
    fits, *deep = read(name, form % items)
    assert pickle.loads(pickle.dumps(fits)) == fits
    assert json.dumps(fits.extra).count("[") == MAX_DEPTH - 1
    assert [row.error for row in deep] == ["nested too deeply: the limit is 100 levels"] * 2


def test_parquets_types_become_strict_json_and_settings(read):
    columns = {
        "id": [7.0, math.nan],
        "messages": [[{"role": "user", "content": "a"}]] * 2,
        "max_tokens": [5.0, math.nan],
        "top_p": [Decimal("0.5"), None],
        "logit_bias": pa.array([[(5, 1.0)], []], pa.map_(pa.int32(), pa.float64())),
        "day": [datetime.date(2024, 1, 2), None],
        "far": pa.array([2**40, None], pa.timestamp("s")),
        "price": [Decimal("1.10"), None],
        "data": ["é".encode(), b"\xff"],
        "scores": [[math.inf, 1.0], []],
    }
    first, second = read("a.parquet", as_parquet(pa.table(columns)))
    assert (first.id, first.place, second.id, second.error) == (7, "row 1", 1, None)
    assert first.prompt.messages == [{"role": "user", "content": "a"}]
    seed = row_seed(0, 7)
    assert first.params == SamplingParams(max_tokens=5, top_p=0.5, logit_bias={5: 1}, seed=seed)
    assert second.params == SamplingParams(logit_bias={}, seed=row_seed(0, 1))
    assert isinstance(first.extra.pop("far"), str)
    assert first.extra == {"day": "2024-01-02", "price": "1.10", "data": "é", "scores": [None, 1]}
    assert second.extra == {"day": None, "far": None, "price": None, "data": "/w==", "scores": []}


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("use_dictionary", [True, False])
def test_a_parquet_page_is_measured_before_it_is_unpacked(version, use_dictionary):
    texts = [f"text {number}" for number in range(3000)]
    texts[2000] = "a" * 500_000
    how = {"data_page_size": 100, "write_batch_size": 10, "dictionary_pagesize_limit": 100}
    how |= {"data_page_version": version, "use_dictionary": use_dictionary}
    file = io.BytesIO(as_parquet(pa.table({"prompt": texts}), write_page_checksum=True, **how))
    (size,) = page_sizes(file)
    assert 500_000 < size < 500_500 < pq.ParquetFile(file).metadata.row_group(0).total_byte_size


@pytest.mark.filterwarnings("ignore:.*did you mean")
def test_no_damaged_byte_of_a_parquet_file_crashes_the_reader(read):
    whole = as_parquet(pa.Table.from_pylist(ROWS), store_schema=False)
    causes = []
    for index in range(len(whole)):
        try:
            read("a.parquet", whole[:index] + bytes([whole[index] ^ 2]) + whole[index + 1 :])
        except InputError as error:
            causes.append(str(error))
    assert sum("cannot be read as Parquet" in cause for cause in causes) > 50


def test_a_long_parquet_row_fails_alone_unless_its_page_is_past_the_limit(read, monkeypatch):
    content = as_parquet(pa.table({"prompt": ["a", "a" * (MAX_ROW + 1), "b"]}))
    before, long, after = read("a.parquet", content)
    assert (before.prompt, "too long" in long.error, after.prompt) == ("a", True, "b")
    monkeypatch.setattr(parquet, "_MAX_PAGES", MAX_ROW)
    with pytest.raises(InputError, match="from row 1 is too large, or a row of it too long"):
        read("a.parquet", content)
