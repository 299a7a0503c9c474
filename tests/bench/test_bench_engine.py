import importlib
import json
import re
import sys
from pathlib import Path

import pytest
import torch

from tests import tiny

SMALL = ["--rounds", "1", "--new-tokens", "3", "--batch-size", "2", "--threads", "1"]
GOOD = b'{"prompt": "Why?"}\n'


@pytest.fixture
def bench(monkeypatch):
    """The benchmark's package, as if llama.cpp were not installed."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    importlib.import_module("bench_engine")
    package = importlib.import_module("bench.engine")
    monkeypatch.setattr(package.race, "PAUSE_SECONDS", 0)
    threads = torch.get_num_threads()
    yield package
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A large and a small model, with room for the longest prompts."""
    large, small = (tiny.model(max_position_embeddings=2048) for _ in range(2))
    return [
        tiny.save(network, tmp_path_factory.mktemp("model"), tiny.byte_tokenizer())
        for network in (large, tiny.blurred(small))
    ]


@pytest.fixture
def model(bench, folders, tmp_path):
    return bench.models.Model(folders[0], tmp_path / "store")


@pytest.fixture
def run(bench, folders, tmp_path, monkeypatch, capsys):
    """Runs the command, and returns each table's lines by their first cell."""

    def run(*flags):
        common = [*SMALL, "--models", *folders, "--store", tmp_path / "store"]
        common += ["--largest", folders[0]]
        monkeypatch.setattr(sys, "argv", ["bench", *map(str, [*common, *flags])])
        importlib.import_module("bench_engine").main()
        sections = capsys.readouterr().out.split("\n### ")[1:]
        return {section.split()[0]: table(section) for section in sections}

    return run


@pytest.fixture
def refusal(run, capsys):
    def refusal(*flags):
        with pytest.raises(SystemExit, match="2"):
            run(*flags)
        printed = capsys.readouterr()
        assert "|" not in printed.out
        return printed.err.splitlines()[-1]

    return refusal


def table(section):
    lines = [line[1:-1].split("|") for line in section.splitlines() if line.startswith("| ")]
    heading, *rows = [[cell.strip() for cell in line] for line in lines]
    return {row[0]: dict(zip(heading, row, strict=False)) for row in rows}


def written(folder, data):
    path = folder / "input"
    path.write_bytes(data)
    return path


def record(bench, *seconds, token_ids=(1, 2, 3)):
    answer = bench.job.Answer([list(token_ids)])
    return bench.race.Record([bench.race.Lap(answer, each, 1.0) for each in seconds])


def test_every_contender_runs_every_speed_suite_but_a_missing_llama_cpp(run, tmp_path):
    suites = ["one", "batch", "prefix", "file-one", "file-batch"]
    tables = run("--suite", *suites, "--prompts", written(tmp_path, GOOD + b'{"prompt": "Who"}'))
    targets = tables.pop("targets")
    assert [len(tables[suite]) for suite in suites] == [12, 7, 2, 5, 5]
    for name, row in (line for lines in tables.values() for line in lines.items()):
        if name.startswith("llama.cpp"):
            assert "`scripts/setup bench` installs it" in row["rounds"]
        else:
            assert row["rounds"] == "1", name
    assert "first token, ms" in tables["one"]["ours"]
    for what, row in targets.items():
        assert (row["result"] == "not measured") == ("llama.cpp" in what)
    assert [row["result"] for what, row in targets.items() if "the text" in what] == ["met"] * 3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda job, ids: [(each + 1) % 256 for each in ids], "failed its check: a greedy token"),
        (lambda job, ids: ids if job.greedy else ids[1:], "did not give each prompt 3 tokens"),
    ],
)
def test_wrong_or_missing_tokens_get_no_figure(bench, run, monkeypatch, fault, message):
    module = importlib.import_module("bench.engine.with_engine")
    load = module.load

    def faulty(**arguments):
        generate = load(**arguments)
        return lambda job: bench.job.Answer([fault(job, ids) for ids in generate(job).token_ids])

    monkeypatch.setattr(module, "load", faulty)
    tables = run("--suite", "batch", "--only", "ours", "transformers-float32")
    assert message in tables["batch"]["ours"]["rounds"]
    assert tables["batch"]["ours"]["tokens a second"] == ""
    assert tables["batch"]["transformers-float32"]["rounds"] == "1"
    assert {row["result"] for row in tables["targets"].values()} == {"not measured"}


def test_a_ratio_is_taken_within_each_round_and_against_the_fastest_rival(bench):
    records = {"a": record(bench, 2, 4, 3), "b": record(bench, 6, 5, 4.5), "c": record(bench, 9)}

    def verdict(times, figure):
        return bench.report.Target("a", times, ["c", "b"]).verdict("work", records, figure)

    measured = "1.50 (1.25 to 3.00)"
    assert verdict(1.4, "speed") == ("work: a / b, its best", measured, "at least 1.4", "met")
    assert verdict(1.6, "speed").result == "missed"
    assert verdict(1.6, "decoding_speed").measured == "1.75 (1.33 to 5.00)"


def test_llama_cpp_keeps_its_best_setting_for_each_figure(bench, monkeypatch):
    # Seconds to the first token, and for the steps after it.
    times = {"ours": (1, 1), "llama.cpp-Q4_0, a": (2, 9), "llama.cpp-Q4_0, b": (3, 4)}
    times |= {"llama.cpp-Q4_0, c": (4, 3), "llama.cpp-Q4_0, d": (5, 5)}
    answer, figures = bench.job.Answer([[1, 2, 3]]), ["prompt_speed", "decoding_speed"]
    monkeypatch.setattr(bench.race, "lap", lambda x, _: bench.race.Lap(answer, sum(x), x[0], 8))
    records = {label: bench.race.Record() for label in times}
    bench.race.take_turns(times, records, {"ours": 4, "llama.cpp-Q4_0": 4}, [None] * 5, figures)
    assert [len(each.laps) for each in records.values()] == [4, 4, 2, 4, 1]
    target = bench.report.Target("ours", 2, ["llama.cpp-Q4_0"])
    assert [target.verdict("work", records, figure)[:2] for figure in figures] == [
        ("work: ours / llama.cpp-Q4_0, a", "2.00 (2.00 to 2.00)"),
        ("work: ours / llama.cpp-Q4_0, c", "3.00 (3.00 to 3.00)"),
    ]


def test_the_steps_after_a_cached_prompt_are_timed_without_it(bench, monkeypatch):
    seconds = iter([30, 0.5, 2.5])  # the prompt; one token from the cache; all from the cache
    answer = bench.job.Answer([[1] * 11])
    monkeypatch.setattr(bench.race, "timed", lambda *_: (answer, next(seconds)))
    lap = bench.race.lap(None, bench.job.Job([[0] * 600], 11, seed=0, cached=True))
    assert (lap.prompt_speed, lap.decoding_speed) == (20, 5)


def test_a_draft_is_never_timed_on_a_prompt_that_its_engine_has_met(
    bench, run, monkeypatch, tmp_path
):
    ours, met = importlib.import_module("bench.engine.with_engine").Ours, []
    call = ours.__call__
    monkeypatch.setattr(ours, "__call__", lambda self, job: met.append(job) or call(self, job))
    prompts = written(tmp_path, GOOD + b'{"prompt": "Who"}\n{"prompt": "How"}')
    run("--suite", "file-one", "--only", "ours-self", "--prompts", prompts, "--rounds", 5)
    _, first, _, second, _ = met  # the check, and each round's text before its first token alone
    assert (first.new_tokens, second.new_tokens) == (3, 3)
    assert len({str(job.prompts) for job in (met[0], first, second)}) == 3


def test_the_gguf_suites_judge_every_target(bench, run, monkeypatch, tmp_path):
    """The checkpoint stands in for its GGUF files, and our engine for llama.cpp."""
    recipe = bench.contenders.recipe
    monkeypatch.setattr(bench.contenders, "recipe", lambda name, *rest: recipe("ours", *rest))
    monkeypatch.setattr(bench.contenders, "is_llama", lambda name: False)
    monkeypatch.setattr(
        bench.contenders, "gguf_file", lambda model, _: model.folder / "config.json"
    )
    monkeypatch.setattr(bench.fresh, "measure", lambda *_: bench.fresh.Life(1, 2, 3, 510e6))
    monkeypatch.setattr(bench.four_bits, "LONG_PROMPT_TOKENS", 600)
    monkeypatch.setattr(bench.race.gc, "collect", lambda: None)  # most of the test's time
    text = written(tmp_path, b"Some words to score. " * 60)
    tables = run("--suite", "gguf", "--text", text, "--windows", 2)
    results = [row["result"] for row in tables["targets"].values()]
    assert len(results) == 18 and "not measured" not in results
    assert results[-9:] == ["met"] * 2 + ["missed"] * 4 + ["met"] * 3  # start, memory, perplexity
    assert "prompt tokens a second" in tables["gguf-long"]["ours-Q4_0"]


def test_perplexity_may_differ_a_little_from_llama_cpps_but_int4s_may_only_be_lower(bench):
    losses = {"a": [2.0, 3.0], "b": [2.002, 3.004], "c": [2.01, 3.01]}
    verdict = bench.perplexity.verdict
    assert verdict(losses, "b", "a", 0.005).measured == "+0.30% (standard error 0.10%)"
    cases = [("b", "a", 0.005), ("a", "c", 0.005), ("a", "c", 0), ("b", "a", 0)]
    assert [verdict(losses, *case).result for case in cases] == ["met", "missed"] * 2


def test_windows_are_spread_over_the_text(bench, model, tmp_path):
    path = written(tmp_path, b"abcdefghij")
    windows = bench.inputs.read_windows(path, model, count=2, length=3)
    assert windows == [model.encode("abc"), model.encode("fgh")]
    with pytest.raises(ValueError, match="has 10 tokens, too few for 4 times 3"):
        bench.inputs.read_windows(path, model, count=4, length=3)


def test_a_draft_that_changes_the_text_is_named(bench):
    records = {name: record(bench, 2) for name in ("ours", "ours-draft")}
    records |= {name: record(bench, 2, token_ids=[1, 2, 4]) for name in ("ours-self", "ours-int8")}
    (verdict,) = bench.report.same_text("work", records)
    assert (verdict.measured, verdict.result) == ("changed by ours-self", "missed")


def test_the_workloads_have_their_stated_sizes(bench, model):
    workloads = bench.workloads
    assert len(workloads.PROGRAM.read_text().splitlines()) == 40
    prompts = workloads.batch(model, 0, rows=32, new_tokens=64).prompts
    assert {len(prompt) for prompt in prompts} == {64}
    assert len(set(map(tuple, prompts))) == 32
    first, second = (workloads.sharing(model, index, 64, 16).prompts for index in (0, 1))
    assert len({tuple(prompt[:500]) for prompt in first}) == 1
    assert len(set(map(tuple, first))) > 60
    assert first[0][0] != second[0][0]


def test_a_fresh_process_reports_its_phases_and_its_peak(bench, tmp_path, monkeypatch):
    (tmp_path / "hog.py").write_text("def load():\n    b'x' * 100_000_000\n    return str\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    life = bench.fresh.measure(bench.contenders.Recipe("hog", {}), None)
    assert 0 < life.imported < life.loaded <= life.answered
    assert 100e6 < life.peak_bytes < 150e6


def test_the_memory_target_is_the_weights_the_cache_and_700_mb(bench, run, model, monkeypatch):
    monkeypatch.setattr(bench.memory, "peak_bytes", lambda recipe, job: 702e6)
    monkeypatch.setattr(bench.models.Model, "stored_bytes", 1.5e6)
    targets = run("--suite", "memory", "--only", "ours", "ours-draft")["targets"]
    assert [row["result"] for row in targets.values()] == ["missed", "met", "missed"]
    assert model.cache_bytes_per_token == 2 * 2 * 2 * 8 * 4  # layers, K and V, heads, size, bytes


def test_a_derived_file_is_written_once_and_never_by_half(model):
    def fail(file):
        file.write_text("half")
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        model.derived("kind", fail)
    path = model.derived("kind", lambda file: file.write_text("whole"))
    assert model.derived("kind", fail).read_text() == "whole"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rounds 0", "--rounds must be at least 1"),
        ("--new-tokens 1", "--new-tokens must be at least 2"),
        ("--new-tokens 5000", "do not fit .* context of 2,048"),
        ("--suite file-one", "needs --prompts"),
        ("--suite gguf-perplexity", "needs --text"),
        ("--suite gguf --text missing.txt", "cannot read missing.txt"),
        ("--windows 1", "--windows must be at least 2"),
        ("--only nobody", "invalid choice"),
        ("--option draft_tokens", "expected NAME=VALUE"),
        ("--option draft_token=4", "did you mean draft_tokens"),
        ("--option max-batch-size=0", "max_batch_size must"),
        ("--option draft=[", "--option"),
        ("--models ./no/such/model x", "cannot load ./no/such/model"),
        ("--prompts missing.jsonl", "cannot read missing.jsonl"),
        ("--prompts .", "cannot read .: Is a directory"),
    ],
)
def test_flags_that_cannot_work_are_refused(refusal, flags, message):
    assert re.search(message, refusal(*flags.split()))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n\n", " is empty"),
        (b'{"prompt": "caf\xe9"}', " is not valid text"),
        (GOOD + b'\n{"prompt": "cut', ", line 3: not valid JSON"),
        (b"[" * 10**5, ", line 1: not valid JSON"),
        (b'["Why?"]', ", line 1: expected an object"),
        (GOOD + b'{"prompt": 7}', ", line 2: expected an object"),
        (b'{"prompt": "\\ud800"}', ", line 1: the prompt is not valid Unicode"),
        (GOOD + b'{"prompt": "%b"}' % (b"a" * 3000), ", line 2: a prompt of 3,0"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_before_any_suite_runs(refusal, tmp_path, data, message):
    path = written(tmp_path, data)
    assert f"{path}{message}" in refusal("--prompts", path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_change_nothing(bench, model, tmp_path, encoding, newline):
    questions = ["Café?", "One\u2028two"]
    text = "\n\n".join(json.dumps({"prompt": each}, ensure_ascii=False) for each in questions)
    path = written(tmp_path, text.replace("\n", newline).encode(encoding))
    assert sorted(bench.inputs.read_questions(path, [model], 3)) == questions


def test_the_busy_suite_races_threads_beside_each_load_and_compares_their_texts(run):
    tables = run("--suite", "busy")
    assert list(tables["busy"]["3 steady"])[-2:] == ["2 / one", "8 / one"]
    assert tables["targets"]["a busy machine: the text"]["result"] == "met"


def test_the_families_suite_counts_a_steps_bytes_and_judges_every_target(
    run, bench, monkeypatch, tmp_path
):
    small = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    small |= {"num_hidden_layers": 4, "num_experts": 16, "moe_intermediate_size": 8}
    small |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
    shapes = {name: shape | small for name, shape in bench.shapes.SHAPES.items()}
    monkeypatch.setattr(bench.shapes, "SHAPES", shapes)
    monkeypatch.setattr(bench.families, "LONG_PROMPT", 20)
    monkeypatch.setattr(bench.memory, "peak_bytes", lambda *_: 610 * 10**6)
    tables = run("--suite", "families", "--only", "ours", "transformers-float32")
    results = [row["result"] for row in tables["targets"].values()]
    assert len(results) == 19 and "not measured" not in results and results[-6:] == ["missed"] * 6

    mixture = bench.shapes.random_model("Qwen3-30B-A3B-cut", tmp_path / "store")
    attention, experts = 2 * 16 * 8 * (32 + 4) + 2 * 8, 16 * 16 + 8 * 3 * 16 * 8
    assert bench.shapes.bytes_a_step(mixture) == 2 * (4 * (attention + experts + 32) + 16 + 64 * 16)
