"""A column named `labels` is data unless it is asked for, in a job that resumes too."""

import json

import pytest

from tests.command import run

ROWS = [{"prompt": prompt, "labels": ["x", "y"]} for prompt in "ab"]


@pytest.fixture
def job(capfd, target, tmp_path):
    source, output = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))

    def start(*flags):
        files = ["--input", source, "--output", output]
        done = run(capfd, "--model", target, "--max-tokens", 2, *files, *flags)
        return done, [*map(json.loads, output.read_text().splitlines())]

    return start


def test_it_stays_data_when_the_job_resumes(job):
    assert "kept as data: labels" in job("--limit", 1)[0].err
    assert (
        "kept as data: labels (as when this job began)"
        in job("--limit", 1, "--row-settings")[0].err
    )
    _, records = job()
    assert [record["extra"] for record in records] == [{"labels": ["x", "y"]}] * 2
    assert not any("label_probs" in record["outputs"][0] for record in records)


def test_row_settings_makes_it_a_setting_for_the_whole_job(job):
    job("--limit", 1, "--row-settings")
    _, records = job()
    assert [[*record["outputs"][0]["label_probs"]] for record in records] == [["x", "y"]] * 2
