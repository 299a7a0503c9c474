"""Kills a worker of a real Ray job. `python -m tests.batch.ray_kills 30` does so 30 times, each at
another moment and beside a busy process."""

import json
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests import tiny

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "engine.generate"]
SECONDS = 400


def write_rows(path):
    rows = [{"prompt": f"Row {row}\u2028", "max_tokens": 1 + row % 5} for row in range(1500)]
    rows[700:702] = [{"prompt": 5}, {"id": 3, "prompt": "a duplicate"}]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def programs_of(job):
    programs = {}
    for each in job.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            programs[each] = " ".join(each.cmdline())
    return programs


def run_with_a_kill(call, output, records, seconds=0.0):
    """The kill comes once there are this many records and a worker, and that much later.

    Returns the job's status, its two streams, and its programs at the time.
    """
    flags = ["--output", output, "--max-batch-size", 2, "--ray", "local", "--workers", 2]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    job = psutil.Popen([*COMMAND, *map(str, [*call, *flags])], cwd=ROOT, **pipes)
    try:
        workers, end = [], time.monotonic() + SECONDS
        while not workers:
            assert job.poll() is None, job.stderr.read().decode()
            assert time.monotonic() < end
            time.sleep(0.01)
            if records <= (output.read_bytes().count(b"\n") if output.exists() else 0):
                programs = programs_of(job)
                workers = [x for x, name in programs.items() if re.match("ray::RayWorker", name)]
        job.suspend()  # so that the job cannot end before the kill, however loaded the machine
        time.sleep(seconds)
        workers[0].kill()
        job.resume()
        printed, said = job.communicate(timeout=SECONDS)
        return job.returncode, printed, said.decode(), programs
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*job.children(recursive=True), job]:
                each.kill()


def main(kills):
    folder, moments, survived = Path(tempfile.mkdtemp()), random.Random(0), 0
    model = tiny.save(tiny.model(), folder / "model", tiny.byte_tokenizer())
    write_rows(folder / "in.jsonl")
    call = ["--model", model, "--device", "cpu", "--input", folder / "in.jsonl"]
    expected = subprocess.run([*COMMAND, *call], cwd=ROOT, capture_output=True).stdout
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            for kill in range(kills):
                # Every third is killed as it starts up.
                moment = (moments.randint(1, 1200), 0) if kill % 3 else (0, moments.uniform(0, 3))
                output = folder / f"{kill}.jsonl"
                status, _, said, _ = run_with_a_kill(call, output, *moment)
                is_whole = (status, output.read_bytes()) == (3, expected) and "died" in said
                survived += is_whole
                print(f"at record {moment[0]}: {'survived' if is_whole else said}", flush=True)
        finally:
            busy.kill()
    print(f"{survived} of {kills} jobs ended with the bytes of one process")
    return int(survived < kills)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
