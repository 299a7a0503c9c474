import runpy
import sys
from pathlib import Path

import pytest
import torch

from engine.sampling import cpu

SCRIPT = str(Path(__file__).parents[1] / "scripts" / "bench_sampler.py")


@pytest.fixture(autouse=True)
def small_run(monkeypatch):
    flags = ["--rows", "4", "--vocab-size", "500", "--rounds", "1"]
    monkeypatch.setattr(sys, "argv", [SCRIPT, *flags, "--threads", str(torch.get_num_threads())])


def test_the_benchmark_prints_a_row_for_each_setting(capsys):
    runpy.run_path(SCRIPT, run_name="__main__")
    assert capsys.readouterr().out.count("\n| T ") == 3


def test_the_benchmark_refuses_to_time_wrong_draws(monkeypatch):
    monkeypatch.setattr(cpu, "sample_rows", lambda *call: [each.zero_() for each in call[-1]])
    with pytest.raises(SystemExit, match="differ from the reference"):
        runpy.run_path(SCRIPT, run_name="__main__")
