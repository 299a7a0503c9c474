import importlib
import json
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests import tiny
from tests.bench.test_bench_engine import table


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    importlib.import_module("bench_drafts")
    package = importlib.import_module("bench")
    monkeypatch.setattr(package.engine.race, "PAUSE_SECONDS", 0)
    threads = torch.get_num_threads()
    yield package
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    network = tiny.model(max_position_embeddings=2048)
    return tiny.save(network, tmp_path_factory.mktemp("model"), tiny.byte_tokenizer())


@pytest.fixture
def run(bench, folder, tmp_path, monkeypatch, capsys):
    """Runs the command, and returns its status and its tables."""
    rows = [{"prompt": f"Why {at}?", "category": "ab"[at // 2]} for at in range(4)]
    (prompts := tmp_path / "prompts").write_text("\n".join(map(json.dumps, rows)))

    def run(flags):
        words = ["--model", folder, "--draft", folder, "--store", tmp_path, "--prompts", prompts]
        words += f"--runs 1 --rows 2 --new-tokens 3 --threads 1 {flags}".split()
        monkeypatch.setattr(sys, "argv", ["bench", *map(str, words)])
        status = importlib.import_module("bench_drafts").main()
        parts = capsys.readouterr().out.split("\n\n")
        return status, [table(part) for part in parts if part.startswith("|")]

    return run


def test_every_suite_has_its_targets_and_a_short_run_covers_every_category(run):
    status, (default, categories, *_, targets) = run("--sequences 1")
    assert status == 0 and list(default) == ["default", "none", "useless draft"]
    assert {name: row["prompts"] for name, row in categories.items()} == {"a": "1", "b": "1"}
    least = {row["target"].split()[-1] for row in targets.values()}
    assert least == {"0.97", "1.6", "3", "2", "none"}


def test_no_engine_meets_a_prompt_twice_and_a_changed_text_fails(bench, run, monkeypatch):
    engine, lives, drafts = bench.drafts.contest.engine, [], []

    @contextmanager
    def watched(model, threads, options):
        lives.append(met := [])
        drafts.append(options["draft"])
        with engine(model, threads, options) as ours:

            def generate(job):
                met.extend(map(tuple, job.prompts))
                answer = ours(job)
                answer.token_ids[0][0] += not job.greedy and options["draft"] != "none"
                return answer

            generate.logprobs = ours.logprobs
            yield generate

    monkeypatch.setattr(bench.drafts.contest, "engine", watched)
    status, (default, *_) = run("--suite default --sequences 1 --runs 2 --rows 9")
    assert [(len(met), len(set(met))) for met in lives] == [(5, 5)] * 6
    assert (drafts[0], drafts[3]) == ("auto", "none")  # the first to load
    assert status == 1
    assert [row["text"] for row in default.values()] == ["CHANGED", "the same", "CHANGED"]


def test_batches_take_turns_by_the_step_and_each_pays_for_its_own(bench, folder, monkeypatch):
    passes, seconds = [], {"a": 1, "b": 10}
    engines = {name: bench.engine.with_engine.load(str(folder), 1) for name in seconds}
    job = bench.engine.job.Job([[1, 2, 3], [4, 5]], new_tokens=4, seed=3)
    expected = engines["a"](job)
    for name, ours in engines.items():
        tiny.after_each_pass(ours.llm, lambda _, name=name: passes.append(name))
    clock = SimpleNamespace(perf_counter=lambda: sum(seconds[name] for name in passes))
    monkeypatch.setattr(bench.drafts.lockstep, "time", clock)
    laps = bench.drafts.lockstep.laps(engines, job)
    assert "".join(passes) == "abababab"
    assert [(lap.answer, lap.seconds) for lap in laps.values()] == [(expected, 4), (expected, 40)]


def test_an_engine_that_has_finished_one_text_does_not_run_ahead(bench, folder):
    passes, load = [], bench.engine.with_engine.load
    engines = {"a": load(str(folder), 1, max_batch_size=1), "b": load(str(folder), 1)}
    for name, ours in engines.items():
        tiny.after_each_pass(ours.llm, lambda _, name=name: passes.append(name))
    bench.drafts.lockstep.laps(engines, bench.engine.job.Job([[1, 2], [3]], new_tokens=3, seed=0))
    assert "".join(passes) == "ababaabaa"  # a gives one token a step, and b two


def test_a_runs_ratio_is_of_its_whole_time_and_the_median_is_judged(bench):
    def laps(*seconds):
        answer = bench.engine.job.Answer([[1, 2, 3]])
        return [bench.engine.race.Lap(answer, each, 1.0) for each in seconds]

    runs = [{"none": laps(6, 6), "a": laps(2, each)} for each in (2, 4, 10)]
    whole, decoding = bench.drafts.figures.Target("a", 2.2).verdicts("work", runs)
    assert whole == ("work: a / none", "2.00 (1.00 to 3.00)", "at least 2.2", "missed")
    assert (decoding.measured, decoding.result) == ("2.50 (1.00 to 5.00)", "met")
