"""Half-finished jobs as each version of the format left them. Never write these files anew."""

import shutil
from pathlib import Path

import pytest

from tests import tiny
from tests.command import run


@pytest.mark.parametrize("version", ["version1"])
def test_a_stored_job_keeps_its_records_and_gains_the_rest(capfd, tmp_path, version):
    folder = shutil.copytree(Path(__file__).parent / "stored" / version, tmp_path / "job")
    output = folder / "results.jsonl"
    kept = output.read_text()
    call = ["--model", tiny.DISTILGPT2, "--device", "cpu", "--input", folder / "rows.csv"]
    call += ["--template", "A poem about {topic}:", "--max-tokens", 4]

    done = run(capfd, *call, "--output", output)

    assert (done.status, "continuing after 1 row\n" in done.err) == (0, True)
    rest = run(capfd, *call).out.splitlines(keepends=True)[1:]
    assert (len(rest), output.read_text()) == (2, kept + "".join(rest))
