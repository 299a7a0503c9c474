"""Soaks the engine, and fuzzes the native kernels under ASan and UBSan. Exits with 1 on a fault."""

import argparse
import sys
import tempfile
from pathlib import Path

from engine.console import quiet_transformers
from engine.system import native
from tests.soak import fuzz
from tests.soak.rounds import soak


def count(text):
    if (number := int(text)) < 0:
        raise ValueError
    return number


def main():
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    for name, default, help in [
        ("--seed", 0, "names the run"),
        ("--tokens", 1_000_000, "for the engine to generate"),
        ("--rows", 10_000_000, "for the sampler, shared among the builds that this processor runs"),
        ("--shapes", 6_000, "for the models' kernels, shared likewise"),
    ]:
        parser.add_argument(name, type=count, default=default, help=f"{help} ({default:,})")
    given = parser.parse_args()

    if given.tokens:
        quiet_transformers()
        with tempfile.TemporaryDirectory() as folder:
            counts = soak(Path(folder), given.seed, given.tokens)
        print(*(f"{number:>12,} {name}" for name, number in counts.items()), sep="\n", flush=True)
    builds = native.supported_instruction_sets() if given.rows or given.shapes else ()
    for index, build in enumerate(builds):
        shares = (-(-each // len(builds)) for each in (given.rows, given.shapes))
        if fuzz.run(build, given.seed * len(builds) + index, *shares, capture=False).returncode:
            sys.exit(f"FAILED: the {build} build")
    print("passed")


if __name__ == "__main__":
    main()
