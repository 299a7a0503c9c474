"""Half-finished jobs as each version of the format left them. Never write these files anew."""

import json
import shutil
from pathlib import Path

import pytest

from tests import reciting, tiny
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


def test_a_job_of_version_1_keeps_the_defaults_that_it_began_with(capfd, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored/version1-defaults", tmp_path / "job")
    output = folder / "results.jsonl"
    kept = output.read_text()
    call = ["--model", tiny.DISTILGPT2, "--device", "cpu", "--input", folder / "rows.csv"]
    call += ["--template", "The weather in {city}:", "--regex", "[a-z ]{2000}"]
    call += ["--draft", "ngram", "--draft-tokens", 7]  # the text loops, so this saves most steps
    rest = run(capfd, *call, "--max-tokens", 128, "--row-settings").out.splitlines(keepends=True)

    for flags in ([], ["--encoding", "utf-8"]):  # the second finds the state of version 2
        output.write_text(kept)
        done = run(capfd, *call, "--output", output, *flags)
        assert output.read_text() == kept + "".join(rest[1:])
        assert "an earlier release began this job" in done.err.splitlines()[-1]
    old = json.loads(kept)
    assert (len(old["outputs"][0]["token_ids"]), old["error"]) == (128, None)
    assert "cut by max_tokens" in json.loads(rest[2])["error"]


def test_to_a_job_of_version_1_a_thought_stays_text_and_newer_options_stay_data(capfd, tmp_path):
    model = reciting.save(tmp_path / "model", "<think>a</think>b", reciting.thinker())
    newer = {"labels": ["x", "y"], "bad_words": ["a"], "thinking_budget": 0}
    (source := tmp_path / "rows.jsonl").write_text(f"{json.dumps({'prompt': 'Hi'} | newer)}\n" * 3)
    call = ["--model", model, "--input", source, "--chat", "--temperature", 0, "--output"]
    call += [output := tmp_path / "results.jsonl", "--row-settings"]
    run(capfd, *call, "--limit", 1)
    old = json.loads((Path(__file__).parent / "stored/version1/results.jsonl.job").read_text())
    now = json.loads((state := Path(f"{output}.job")).read_text())
    settings = {name: now["settings"][name] for name in old["settings"]} | {"max_tokens": 128}
    state.write_text(
        json.dumps({name: now[name] for name in old} | {"version": 1, "settings": settings})
    )

    assert [run(capfd, *call, "--limit", limit).status for limit in (2, 3)] == [0, 0]
    _, *records = map(json.loads, output.read_text().splitlines())
    assert [(x["outputs"][0]["text"], x["extra"]) for x in records] == [
        ("<think>a</think>b", newer)
    ] * 2
