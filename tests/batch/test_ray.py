"""Real Ray, on this machine. Each start takes many seconds, so each test checks several things."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from engine import RayWorker
from engine.batch.ray import cluster
from engine.errors import InputError
from tests import tiny
from tests.batch import ray_kills
from tests.command import run

ROOT = Path(__file__).parents[2]


def test_two_workers_of_which_one_is_killed_continue_a_job_to_the_bytes_of_one_process(
    capfd, target, tmp_path
):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    ray_kills.write_rows(source)
    call = ["--model", target, "--device", "cpu", "--input", source]
    expected = run(capfd, *call)
    run(capfd, *call, "--output", output, "--limit", 10)

    status, printed, said, programs = ray_kills.run_with_a_kill(call, output, records=200)

    assert not any("dashboard.py" in name for name in programs.values())
    assert (status, printed, output.read_text()) == (3, b"", expected.out)
    assert re.search(r"done: 1500 rows, 2 failed.* \| model cpu \| sampler cpu\n", said)
    assert ("a Ray worker died" in said, "Traceback" in said) == (True, False)


@pytest.mark.exhaustive  # the next test calls the class as Ray does
def test_the_manuals_example_gives_the_commands_records(capfd, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.S)
    program = "from engine.batch.ray.session import ray_session\nwith ray_session('local'):\n"
    program += (
        f" exec({example!r})\n rows = sorted(answers.take_all(), key=lambda row: row['id'])\n"
    )
    program += "for row in rows: print(row['record'])"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    (tmp_path / "in.csv").write_text("id,topic\na,the sea\nb,a mountain\n")
    flags = ["--template", "A poem about {topic}:", "--max-tokens", 16, "--seed", 7]
    expected = run(capfd, "--model", tiny.DISTILGPT2, "--input", tmp_path / "in.csv", *flags)
    assert done.stdout == expected.out


def test_the_class_takes_ray_s_batch_formats_and_fails_a_bad_row_alone(target):
    worker = RayWorker(target, device="cpu", max_tokens=4)
    columns = {"id": ["a", "b"], "prompt": ["Hi", "Ho"], "top_p": [None, 7.0], "error": [1, 2]}
    table = worker(pa.table(columns))
    good, bad = table.to_pylist()
    assert (good["error"], good["error_2"], good["prompt"]) == (1, None, "Hi")
    assert good["generated_text"] == json.loads(good["record"])["outputs"][0]["text"] != ""
    assert "top_p must be" in bad["error_2"]
    frame = pa.table(columns).to_pandas()
    assert worker(frame)["record"] == table["record"]
    assert (
        worker({name: np.array(each) for name, each in frame.items()})["record"] == table["record"]
    )
    with pytest.raises(TypeError, match="did you mean temperature"):
        RayWorker(target, temprature=1)


def test_rows_with_no_id_never_share_a_seed_in_silence(target):
    rows = pa.table({"prompt": ["Hi"] * 3})
    texts = RayWorker(target, device="cpu", temperature=9, min_tokens=9, max_tokens=9)(rows)
    assert len({json.loads(each)["seed"] for each in texts["record"].to_pylist()}) == 3
    with pytest.warns(RuntimeWarning, match="share one seed"):
        RayWorker(target, device="cpu", max_tokens=1, seed=7)(rows)


@pytest.mark.parametrize(
    ("machines", "device", "workers", "expected"),
    [
        ([{"CPU": 8}, {"CPU": 4}, {}], "cpu", None, (2, {"num_cpus": 4})),
        ([{"CPU": 8}, {"CPU": 4}], "cpu", 4, (4, {"num_cpus": 2})),
        ([{"CPU": 8, "GPU": 2}, {"CPU": 8, "GPU": 1}], "cuda", None, (3, {"num_gpus": 1})),
        ([{"CPU": 8, "GPU": 2}], "cpu", 2, (2, {"num_cpus": 4})),
        ([{"CPU": 8, "GPU": 2}], "cuda", 3, "each of 3 workers needs a GPU, and Ray has 2"),
        ([{"CPU": 8}], "cuda", None, "needs a GPU, and Ray has 0"),
        ([{"CPU": 2}], "cpu", 3, "each of 3 workers needs a CPU, and Ray has 2"),
    ],
)
def test_workers_get_a_gpu_each_or_an_even_share_of_cpus(machines, device, workers, expected):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            cluster.share_out(machines, device, workers)
    else:
        assert cluster.share_out(machines, device, workers) == expected


def test_an_address_with_no_ray_is_refused_at_once(capfd, target, tmp_path):
    (tmp_path / "in.txt").write_text("Hi")
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # it does not listen
        for address, cause in [
            (f"127.0.0.1:{ours.getsockname()[1]}", "nothing answers there"),
            ("lokal", "must be local, auto or the head's HOST:PORT"),
        ]:
            done = run(capfd, "--model", target, "--input", tmp_path / "in.txt", "--ray", address)
            assert (done.status, cause in done.err) == (2, True)
