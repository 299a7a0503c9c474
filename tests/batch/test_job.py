"""--input and --output."""

import json
import math
import os

import pytest

from engine import SamplingParams
from engine.options.seeds import row_seed
from tests import tiny
from tests.command import run

CLEAN = '{"id": "a", "prompt": "Once\u2028upon é", "team": 4}\n{"prompt": "Twice"}\n'


@pytest.fixture
def job(capfd, target, tmp_path):
    def run_job(content, *flags, model=target):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / "in.jsonl").write_bytes(data)
        common = ["--model", model, "--device", "cpu", "--max-tokens", 6]
        return run(capfd, *common, "--input", tmp_path / "in.jsonl", *flags)

    return run_job


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_a_record_holds_what_generate_gives_for_its_seed(job, plain):
    done = job(CLEAN)
    first, second = done.records
    assert (done.status, first["id"], first["extra"], second["id"]) == (0, "a", {"team": 4}, 1)
    assert (first["seed"], second["seed"]) == (8205770645470951, row_seed(0, "1"))
    expected = plain.generate("Twice", SamplingParams(seed=second["seed"], max_tokens=6))[0]
    assert second["outputs"][0]["text"] == expected.outputs[0].text
    assert second["outputs"][0]["token_ids"] == expected.outputs[0].token_ids
    assert "2/2" in done.err
    assert "2 rows, 0 failed" in done.err


def test_a_rows_settings_win_and_null_is_not_set(job):
    rows = [
        {"prompt": "a", "seed": 0, "max_tokens": 2, "n": 2},
        {"prompt": "a", "max_tokens": None},
    ]
    own, unset = job(lines(*rows), "--seed", 9, "--ignore-eos").records
    assert (own["seed"], [len(each["token_ids"]) for each in own["outputs"]]) == (0, [2, 2])
    assert (unset["seed"], len(unset["outputs"][0]["token_ids"])) == (row_seed(9, 1), 6)


def test_records_are_in_order_and_the_same_bytes_with_a_draft_or_another_batch(
    job, draft, tmp_path
):
    content = lines(*({"prompt": "Hi", "max_tokens": 30 - 3 * row} for row in range(10)))
    done = job(content)
    assert [record["id"] for record in done.records] == list(range(10))
    other = job(
        content,
        "--draft",
        draft,
        "--draft-tokens",
        4,
        "--max-batch-size",
        3,
        "--output",
        tmp_path / "out",
    )
    assert (other.out, (tmp_path / "out").read_text()) == ("", done.out)


def test_chat_wraps_a_plain_prompt_and_leaves_ids_alone(job, plain):
    system, user = {"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}
    token_ids = plain.chat([[system, user]], SamplingParams(max_tokens=0))[0].prompt_token_ids
    forms = [{"prompt": "Hi"}, {"messages": [user]}, {"messages": [system, user]}]
    content = lines(*({"seed": 1} | form for form in [*forms, {"prompt_token_ids": token_ids}]))
    records = job(content, "--system", "Be brief").records
    assert [record["prompt_tokens"] for record in records] == [len(token_ids)] * 4
    assert all(record["outputs"] == records[0]["outputs"] for record in records)
    unwrapped = job(content, "--system", "Be brief", "--no-chat").records
    assert [record["prompt_tokens"] for record in unwrapped] == [3] + [len(token_ids)] * 3


def test_a_spreadsheet_with_a_template_gives_the_clean_files_answers(job):
    clean = job(lines({"id": "007", "prompt": "Ticket: é {x}", "temperature": 0.5})).records[0]
    saved = "Key;Body ;Temperature\r\n007;é {x};0,5\r\n8;b;\r\n".encode("utf-16")
    flags = ["--input-format", "csv", "--id-column", "key", "--limit", 1, "--row-settings"]
    done = job(saved, *flags, "--template", "Ticket: {body}")
    assert (done.status, done.records) == (0, [clean | {"extra": {"Body": "é {x}"}}])
    assert "Temperature" in done.err


def test_a_template_is_checked_before_the_model_loads(job, tmp_path):
    done = job(CLEAN, "--template", "{body}", model=tmp_path / "none")
    assert (done.status, "--template names 'body'" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (json.dumps({"prompt": "a" * 2000}).encode(), "too long"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "not valid UTF-8"),
        (b'{"prompt": "\\ud83d", "note": "\\ud83d"}', "not valid Unicode"),
        (b'["a"]', "one JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"text": "a"}', "needs one of prompt, messages, prompt_token_ids"),
        (b'{"prompt": "a", "prompt_token_ids": [5]}', "has prompt and prompt_token_ids"),
        (b'{"prompt": [5]}', "prompt must be text"),
        (b'{"prompt": NaN}', "prompt must be text"),
        (b'{"prompt": "a", "id": NaN}', "id must be"),
        (b'{"prompt_token_ids": [5, 999]}', "token id 999"),
        (b'{"prompt": "a", "id": [1]}', "id must be"),
        (b'{"prompt": "a", "temperature": NaN, "score": 1e999}', "temperature must be"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_becomes_an_error_record_between_good_ones(job, line, cause):
    done = job(b'{"prompt": "a"}\n' + line + b'\n{"prompt": "b"}\n')
    before, bad, after = done.records
    assert (done.status, before["error"], after["error"]) == (3, None, None)
    assert [before["id"], bad["id"], after["id"]] == [0, 1, 2]
    assert bad["error"].startswith("line 2: ")
    assert cause in bad["error"]
    assert (bad.keys(), bad["outputs"][0].keys()) == (before.keys(), before["outputs"][0].keys())
    assert bad["outputs"][0]["finish_reason"] == "error"


def test_a_failed_row_keeps_its_id_and_other_fields(job):
    row = {"id": "x", "prompt": "a", "top-p": 7, "seed": 5, "n": 2, "team": [1]}
    (record,) = job(lines(row)).records
    assert "top_p must be" in record["error"]
    assert (record["id"], record["seed"], record["extra"]) == ("x", 5, {"team": [1]})
    assert len(record["outputs"]) == 2


def test_an_empty_file_gives_no_records(job):
    assert job("")[:2] == (0, "")


def test_logprobs_are_strict_json_with_the_chosen_token_first(job, tmp_path):
    model = tiny.save(tiny.constant([2.0, -math.inf, 1.0]), tmp_path / "model")
    row = {
        "prompt_token_ids": [0, 1],
        "allowed_token_ids": [2],
        "logprobs": 3,
        "prompt_logprobs": 0,
    }
    (record,) = job(lines(row), model=model).records
    position = record["outputs"][0]["logprobs"][0]
    assert [(each["token_id"], each["rank"]) for each in position] == [(2, 2), (0, 1), (1, 3)]
    assert position[2]["logprob"] == -9999
    assert record["prompt_logprobs"] == [None, [position[2]]]


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_an_output_that_is_the_input_is_refused(job, tmp_path, link):
    output = source = tmp_path / "in.jsonl"
    source.touch()
    if link:
        link(source, output := tmp_path / "out.jsonl")
    done = job(CLEAN, "--output", output)
    assert (done.status, source.read_text()) == (2, CLEAN)
    assert "would overwrite the input" in done.err


def test_a_bad_model_leaves_earlier_results_alone(job, tmp_path):
    (tmp_path / "out").write_text("earlier")
    assert job(CLEAN, "--output", tmp_path / "out", model=tmp_path / "none").status == 2
    assert (tmp_path / "out").read_text() == "earlier"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_status_2(job):
    done = job(CLEAN, "--output", "/dev/full")
    assert done.status == 2
    assert done.err.endswith("error: /dev/full: No space left on device\n")
