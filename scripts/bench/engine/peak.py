"""Run as a fresh process: loads the recipe on stdin, does its job, and prints its peak bytes."""

import pickle
import re
import sys
from pathlib import Path


def main() -> None:
    recipe, job = pickle.load(sys.stdin.buffer)
    recipe.load()(job)
    # Not getrusage, whose peak starts from that of the parent.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    print(int(kibibytes) * 1024)


if __name__ == "__main__":
    main()
