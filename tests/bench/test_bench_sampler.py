import importlib
import sys
from pathlib import Path

import pytest
import torch

from engine.sampling import SamplingParams, cpu

SMALL = ["--rows", "6", "--vocab-size", "500", "--rounds", "1", "--seconds", "1e-4"]


@pytest.fixture
def bench(monkeypatch):
    """The benchmark's package, with its fixed sizes made tiny."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    importlib.import_module("bench_sampler")
    package = importlib.import_module("bench.sampler")
    monkeypatch.setattr(package.suites, "SHAPES", [(1, 100, "float32"), (8, 300, "bfloat16")])
    monkeypatch.setattr(package.case, "POSITIONS", 8)
    monkeypatch.setattr(package.gpu, "VOCAB_SIZE", 500)
    monkeypatch.setattr(package.gpu, "ROWS", (1, 3))
    monkeypatch.setattr(package.gpu, "ROTATED_BYTES", 10_000)
    threads = torch.get_num_threads()
    yield package
    torch.set_num_threads(threads)


@pytest.fixture
def run(bench, target, monkeypatch, capsys):
    """Runs the command as if llama.cpp were not installed, and returns what it printed."""
    monkeypatch.setitem(sys.modules, "llama_cpp", None)

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["bench", *SMALL, "--model", str(target), *flags])
        importlib.import_module("bench_sampler").main()
        return capsys.readouterr().out

    return run


def table_lines(text):
    """The cells of each line below the heading."""
    heading, *lines = [line.split(" | ") for line in text.splitlines() if line.startswith("| ")]
    assert all(len(line) == len(heading) for line in lines)
    return lines


def test_every_cpu_suite_prints_its_table(run):
    sections = run().split("### ")[1:]
    lines = {section.split()[0]: len(table_lines(section)) for section in sections}
    assert lines == {"peers": 14, "shapes": 2, "threads": 6, "call": 4, "worst": 9}


@pytest.mark.parametrize("suite", ["peers", "shapes", "threads", "call", "worst"])
def test_the_benchmark_refuses_to_time_wrong_draws(run, monkeypatch, suite):
    monkeypatch.setattr(cpu, "sample_rows", lambda *call: [each.zero_() for each in call[-1]])
    with pytest.raises(SystemExit, match="differ from the reference"):
        run("--suite", suite)


def test_a_missing_llama_cpp_is_reported_and_has_no_column(run):
    header, table = run("--suite", "shapes").split("###")
    assert "llama.cpp is left out" in header
    assert "llama.cpp" not in table


def test_a_model_that_does_not_load_is_replaced_by_name(
    bench, target, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(bench.logits, "FALLBACK_MODEL", str(target))
    name, logits = bench.logits.real(str(tmp_path / "missing"), 3)
    assert (name, len(logits)) == (str(target), 3)
    assert "could not be loaded" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags",
    ["--rounds 0", "--suite gpu", "--device cuda --suite call", "--suite call --chart a.svg"],
)
def test_flags_that_cannot_work_are_refused(run, flags):
    with pytest.raises(SystemExit, match="2"):
        run(*flags.split())


def test_each_timed_call_draws_fresh_noise(bench):
    draw = bench.case.Case(torch.ones(1, 5000), [bench.settings.PENALTIES]).ours()
    assert len({draw().token_ids.item() for _ in range(4)}) == 4


def test_a_history_has_repeats_and_touches_a_quarter_of_the_blocks(bench):
    (history,) = bench.logits.histories(bench.logits.zipf(1, 151_936))
    assert len(history.unique()) < 900 < len(history)
    assert len((history // 64).unique()) >= 151_936 / 64 / 4


@pytest.mark.parametrize("peer", ["llama.cpp", "Transformers", "sort"])
@pytest.mark.parametrize(
    ("params", "kept"),
    [
        (SamplingParams(top_k=3), {1, 2, 3}),
        (SamplingParams(temperature=0.5, top_p=0.8), {1, 3}),  # top_p first would keep three
        (SamplingParams(top_k=2, top_p=0.55), {1}),  # top_p first would keep two
        (SamplingParams(top_k=1, repetition_penalty=2), {3}),
    ],
)
def test_a_peer_keeps_the_tokens_that_we_keep(bench, peer, params, kept):
    torch.manual_seed(0)
    case = bench.case.Case(torch.tensor([0.1, 0.4, 0.2, 0.3]).log().repeat(100, 1), [params])
    case.history = torch.ones(100, 1, dtype=torch.int64)
    if peer == "llama.cpp":
        pytest.importorskip("llama_cpp")
        drawn = importlib.import_module("bench.sampler.llama").sampler(case)()
    elif peer == "Transformers":
        (drawn,) = bench.peers.transformers_sampler(case)()
    else:
        drawn = bench.peers.sorting_sampler(params, case.history)(case.logits)
    assert set(drawn.flatten().tolist()) == kept


def test_the_gpu_suite_runs_with_a_loop_in_place_of_its_graphs(bench, monkeypatch, capsys):
    def loop_turn(call, calls, positions):
        def replay():
            positions.add_(calls)
            return [call(index) for index in range(calls)]

        return bench.timing.host_turn(replay, 0)

    monkeypatch.setattr(bench.gpu, "graph_turn", loop_turn)
    bench.gpu.suite("cpu", rounds=1)
    assert len(table_lines(capsys.readouterr().out)) == 5

    monkeypatch.setattr(bench.gpu, "graph_turn", lambda *_: lambda: 1.0)
    with pytest.raises(SystemExit, match="the graph's draws differ"):
        bench.gpu.suite("cpu", rounds=1)


def test_the_same_figures_give_the_same_chart_with_text_as_text(bench, tmp_path):
    pytest.importorskip("matplotlib")
    times = {bench.suites.OURS: 20.0, bench.suites.AMAX: 10.0, bench.suites.TRANSFORMERS: 4321.0}
    figures = {kind: dict.fromkeys(bench.settings.COMMON, times) for kind in ("Zipf", "Gaussian")}
    paths = tmp_path / "first.svg", tmp_path / "second.svg"
    for path in paths:
        importlib.import_module("bench.sampler.chart").draw(figures, "some processor", path)
    assert paths[0].read_text() == paths[1].read_text()
    assert ">4,321</text>" in paths[0].read_text()
