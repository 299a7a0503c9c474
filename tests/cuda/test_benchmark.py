"""scripts/bench_gpu.py on the fake GPU, so that a slip in it costs no time on a real one."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

TINY = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 32}


@pytest.fixture
def script(fake, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    script, race = map(importlib.import_module, ("bench_gpu", "bench.gpu.race"))
    shapes = {"1B": TINY, "150M": TINY | {"tie_word_embeddings": True}}
    monkeypatch.setattr(script.checkpoints, "SHAPES", shapes)
    monkeypatch.setattr(script, "COPIED_BYTES", 100)
    monkeypatch.setattr(
        race, "_kernel_seconds", lambda *call: dict.fromkeys(call[3], 1e-3 * call[2])
    )
    monkeypatch.setattr(torch.cuda, "synchronize", fake.wait)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: fake.properties.name)
    options = "--models 1B --sequences 1 2 --tokens 2 --rounds 1"
    monkeypatch.setattr(sys, "argv", ["bench_gpu.py", *options.split()])
    return script


@pytest.mark.exhaustive
def test_every_contender_gets_a_figure_for_each_batch(script, capsys):
    script.main()
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if "| " in line]
    assert [cell.strip() for cell in rows[0][1:5]] == [
        *("Tokenrace", "without graphs", "with a draft", "Transformers")
    ]
    assert all(float(cell.replace(",", "")) > 0 for row in rows[1:3] for cell in row[:5])
    assert [row[2] for row in rows[3:]] == [" linear ", " 1.00 ", " 1.00 "]


@pytest.mark.exhaustive
def test_a_text_that_changes_without_graphs_ends_the_run(script, monkeypatch):
    contenders = importlib.import_module("bench.gpu.contenders")
    monkeypatch.setattr(contenders, "without_graphs", lambda _: lambda x, n: [[-1] * n] * len(x))
    with pytest.raises(SystemExit, match="without graphs: a seed's text changed"):
        script.main()
