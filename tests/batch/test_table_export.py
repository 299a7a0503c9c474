"""--table: the input's columns beside the outputs, as CSV or Parquet."""

import csv
import datetime
import decimal
import json
import os
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine.batch.table import csv_file
from engine.runtime.engine import Engine
from tests import reciting
from tests.command import run

LABELS = ("--labels", "yes", "text")


@pytest.fixture
def job(capfd, target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def start(source, table, *flags, model=target):
        files = ["--input", source, *(["--table", table] if table else [])]
        return run(capfd, "--model", model, "--device", "cpu", "--max-tokens", 60, *files, *flags)

    return start


def json_lines(*rows):
    Path("rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return "rows.jsonl"


def cells(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("table", ["out.csv", "out.parquet"])
def test_each_output_has_a_row_and_our_columns_give_way(job, table):
    Path("in.csv").write_text('Id,text,labels,error\n007,"a\nb",x,\n8,,y,mine\n9,c,z,\n')
    done = job("in.csv", table, "--template", "{text}", "--n", 2, *LABELS)
    frame = pd.read_parquet(table) if "parquet" in table else pd.read_csv(table, dtype={"Id": str})
    ours = ["text_2", "finish_reason", "error_2", "sample", "yes", "text_3"]
    assert (done.status, list(frame)) == (3, ["Id", "text", "labels", "error", *ours])
    assert (
        list(frame.Id) == ["007", "007", "8", "8", "9", "9"] and list(frame["sample"]) == [0, 1] * 3
    )
    first = done.records[0]["outputs"][0]
    assert (frame.text[0], frame.text_2[0]) == ("a\nb", first["text"])
    assert [frame.yes[0], frame.text_3[0]] == pytest.approx([*first["label_probs"].values()])
    assert (frame.error[2], frame.error_2[2]) == ("mine", done.records[1]["error"])
    assert frame.finish_reason[2] == "error" and pd.isna(frame.yes[2])


def test_a_parquet_inputs_columns_keep_their_types_and_values(job):
    moment = datetime.datetime(2026, 1, 2, tzinfo=datetime.UTC)
    columns = {
        "prompt": pa.array(["=a", "b", "c", None]).dictionary_encode(),
        "small": pa.array([1, None, 3, -4], pa.int8()),
        "when": pa.array([moment, None] * 2, pa.timestamp("ns", "Europe/Rome")),
        "price": pa.array([decimal.Decimal("1.10")] * 4),
        "raw": pa.array([b"\xff"] * 4),
        "huge": pa.array([float("inf")] * 4, pa.float32()),
        "nested": pa.array([[{"a": 1, "b": None}], [], None, [{"a": 2, "b": "x"}]]),
        "pairs": pa.array([[("k", 1)]] * 4, pa.map_(pa.string(), pa.int16())),
    }
    pq.write_table(pa.table(columns), "in.parquet", row_group_size=3)
    assert job("in.parquet", "out.parquet", "--shard", "1/2", "--n", 2).status == 3
    given, written = pq.read_table("in.parquet"), pq.read_table("out.parquet").select([*columns])
    assert (written.schema, written.to_pylist()) == (
        given.schema,
        given.take([1, 1, 3, 3]).to_pylist(),
    )


def test_pandas_gets_its_own_index_and_types_back(job):
    frame = pd.DataFrame(
        {"prompt": ["a", "b"], "count": pd.array([1, None], "Int64")}, index=[7, 5]
    )
    frame.to_parquet("in.parquet")
    job("in.parquet", "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet")[[*frame]], frame)


def test_json_values_keep_their_types_or_else_become_json_text(job):
    typed = {
        "i": [1, None],
        "f": [1.5, 2],
        "b": [True, False],
        "l": [[{"a": 1}], []],
        "s": ["-", "=1"],
    }
    mixed = {"m": ["1", 1], "o": [{"a": 1}, {"b": 2}], "big": [2**70, 1], "e": [{}, {}]}
    mixed |= {"near": [2**53 + 1, 0.5], "deep": [json.loads("[" * 90 + "]" * 90), []]}
    rows = [
        {"prompt": "a", "u": "\ud800"} | {k: v[at] for k, v in (typed | mixed).items()}
        for at in (0, 1)
    ]
    assert job(json_lines(*rows, {"prompt": "b", "late": 1}), "out.parquet").status == 0
    found = pq.read_table("out.parquet").to_pydict()
    assert {name: found[name][:2] for name in typed} == typed
    assert {name: [*map(json.loads, found[name][:2])] for name in mixed} == mixed
    assert (found["late"], found["u"][0]) == ([None, None, 1], "\\ud800")


def test_each_top_level_field_of_a_schemas_answer_has_a_column(job):
    fields = {"n": {"const": -5}, "prompt": {"const": "=1"}, "l": {"const": [1]}, "no": False}
    schema = {"type": "object", "properties": fields, "required": ["n", "prompt", "l"]}
    rows = json_lines({"prompt": "a"}, {"prompt": "b", "max_tokens": 3})
    for table in ("out.csv", "out.parquet"):
        assert job(rows, table, "--json-schema", json.dumps(schema)).status == 3
    header, whole, cut = cells("out.csv")
    assert (header[-4:], whole[-4:], cut[-4:]) == (
        ["n", "prompt_2", "l", "no"],
        ["-5", "'=1", "[1]", ""],
        [""] * 4,
    )
    first = pq.read_table("out.parquet").to_pylist()[0]
    assert (first["n"], first["prompt_2"], first["l"]) == (-5, "=1", [1])


def test_in_a_csv_no_cell_runs_and_numbers_are_left_alone(job):
    formulas = [
        "=1+1",
        "+A1",
        "-2+3",
        "@SUM(A1)",
        "\t=1",
        " =cmd|' /C calc'!A0",
        "- a",
        "\uff1d1",
        "-1e3x",
    ]
    harmless = ["-5", "+1.5e-3", "-1,000.5", "-.5", "-5%", "-", "a=1", "'a", "Größe"]
    rows = json_lines(*({"prompt": "a", "=name": each} for each in [*formulas, *harmless, -5]))
    job(rows, "out.csv", "--max-tokens", 1)
    expected = ["'=name", *(f"'{each}" for each in formulas), *harmless, "-5"]
    assert [row[1] for row in cells("out.csv")] == expected


def test_it_is_added_to_a_finished_job_with_no_model_loaded(job, monkeypatch):
    rows, flags = json_lines({"prompt": "a"}, {"prompt": "b"}), ("--output", "out.jsonl", *LABELS)
    job(rows, "whole.csv", *LABELS)
    job(rows, "out.csv", *flags, "--limit", 1)
    job(rows, None, *flags)
    records = Path("out.jsonl").read_bytes()
    monkeypatch.delattr(Engine, "__init__")
    assert job(rows, "out.csv", *flags).status == 0
    assert (cells("out.csv"), Path("out.jsonl").read_bytes()) == (cells("whole.csv"), records)


def test_a_pipe_and_an_input_with_no_rows_give_a_table(job, monkeypatch):
    read, write = os.pipe()
    os.write(write, b"id,prompt\n5,a\n")
    os.close(write)
    with open(read) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        job("-", "out.csv")
    assert [row[:2] for row in cells("out.csv")] == [["id", "prompt"], ["5", "a"]]
    Path("in.csv").write_text("id,prompt\n")
    job("in.csv", "out.parquet", *LABELS)
    table = pq.read_table("out.parquet")
    assert (table.shape, table.schema.field("yes").type) == ((0, 7), pa.float64())


def test_openai_rows_give_their_text_thought_and_error(job, tmp_path):
    model = reciting.save(tmp_path / "model", "<think>a</think>b", reciting.thinker())
    bodies = [{"messages": reciting.CHAT}, {"input": "Hi"}, {"prompt": "x", "max_tokens": 0}, {}]
    rows = json_lines(*({"custom_id": str(at), "body": x} for at, x in enumerate(bodies)))
    job(rows, "out.parquet", "--temperature", 0, model=model)
    found = pq.read_table("out.parquet").to_pydict()
    assert (found["text"], found["reasoning"]) == (["b", "b", "", ""], ["a", "a", None, None])
    assert found["error"] == [None, None, None, "line 4: messages is missing"]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("out.xlsx", "must end in .csv or .parquet"),
        ("missing/out.csv", "there is no folder missing"),
        ("in.csv", "would overwrite the input"),
        ("records.csv", "must be a file of its own"),
        ("mine.csv", "is no job's table"),
        ("mine.parquet", "is no job's table"),
        ("folder.csv", "is a folder"),
    ],
)
def test_a_table_that_cannot_be_written_is_refused_before_any_work(job, table, cause):
    for name in ("in.csv", "mine.csv", "mine.parquet"):
        Path(name).write_text("prompt\na\n")
    Path("folder.csv").mkdir()
    done = job("in.csv", table, "--output", "records.csv")
    assert (done.status, cause in done.err, Path("records.csv").exists()) == (2, True, False)
    assert {Path(name).read_text() for name in ("in.csv", "mine.csv", "mine.parquet")} == {
        "prompt\na\n"
    }


def test_a_full_disk_leaves_the_results_and_the_earlier_table(job, monkeypatch):
    rows, write = json_lines({"prompt": "a"}, {"prompt": "b"}), csv_file.write
    job(rows, "out.csv", "--output", "out.jsonl", "--limit", 1)
    with monkeypatch.context() as patch:
        patch.setattr(
            csv_file, "write", lambda path, *rest: (path.touch(), write(Path("/dev/full"), *rest))
        )
        done = job(rows, "out.csv", "--output", "out.jsonl")
    assert (done.status, len(cells("out.csv")), Path("out.csv.new").exists()) == (2, 2, False)
    assert (
        "cannot write --table out.csv: No space left on device; out.jsonl has the results"
        in done.err
    )
    assert "nothing was left to run" in job(rows, "out.csv", "--output", "out.jsonl").err
    assert len(cells("out.csv")) == 3


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_table_to_which_someone_has_added_a_column_is_not_replaced(job, kind):
    call = json_lines({"prompt": "a", "=b": 1}), f"out.{kind}", "--output", "out.jsonl"
    assert [job(*call).status for _ in range(2)] == [0, 0]
    frame = getattr(pd, f"read_{kind}")(call[1]).assign(notes="mine")
    getattr(frame, f"to_{kind}")(call[1], index=False)
    before, done = Path(call[1]).read_bytes(), job(*call)
    assert (done.status, "the column 'notes'" in done.err) == (2, True)
    assert Path(call[1]).read_bytes() == before


def test_pandas_reads_the_table_of_a_frame_whose_columns_were_numbers(job):
    pd.DataFrame([["a", 1]]).to_parquet("in.parquet")
    job("in.parquet", "out.parquet", "--prompt-column", 0)
    assert list(pd.read_parquet("out.parquet")) == ["0", "1", "text", "finish_reason", "error"]


def test_other_labels_hear_of_the_earlier_table_before_their_rows_run(job):
    rows = json_lines({"prompt": "a", "mine": 1})
    job(rows, "out.csv", "--n", 2, *LABELS)
    job(rows, "out.csv", "--n", 2, *LABELS)  # a warning would be an error
    with pytest.warns(RuntimeWarning, match="the column 'yes', which the new table seems to lack"):
        assert job(rows, "out.csv", "--n", 2, "--labels", "no", "text").status == 2


def test_a_column_with_no_name_keeps_its_place_in_every_shard(job):
    Path("in.csv").write_text(",prompt,,note\n0,a,x,b\n1,c,,d\n")
    job("in.csv", "out.csv", "--shard", "1/2")
    assert [row[:4] for row in cells("out.csv")] == [
        ["column 1", "prompt", "column 3", "note"],
        ["1", "c", "", "d"],
    ]
