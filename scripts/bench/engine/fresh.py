"""Loads a contender and does a job in a fresh process, which runs this module."""

import importlib
import os
import pickle
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from bench.engine.contenders import Recipe
from bench.engine.job import Job


class Life(NamedTuple):
    """The times are seconds since the process was launched."""

    imported: float
    loaded: float
    answered: float
    peak_bytes: float


def measure(recipe: Recipe, job: Job) -> Life:
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    child = subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps((recipe, job, time.monotonic())),  # all processes share that clock
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
    )
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        raise RuntimeError(lines[-1] if lines else f"exit status {child.returncode}")
    return Life(*map(float, child.stdout.splitlines()[-1].split()))


def main() -> None:
    recipe, job, launched = pickle.load(sys.stdin.buffer)
    importlib.import_module(recipe.module)
    imported = time.monotonic() - launched
    generate = recipe.load()
    loaded = time.monotonic() - launched
    generate(job)
    answered = time.monotonic() - launched
    # Not getrusage, whose peak starts from that of the parent.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    print(imported, loaded, answered, int(kibibytes) * 1024)


if __name__ == "__main__":
    main()
