"""Runs the command, in this process for speed."""

import json
from typing import NamedTuple

from engine.cli import generate
from engine.cli import main as cli


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def records(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        return [json.loads(line, parse_constant=refuse) for line in self.out.splitlines()]


def evaluate(capfd, *arguments):
    return run(capfd, "evaluate", *arguments, main=cli.main)


def run(capfd, *arguments, main=generate.main):
    capfd.readouterr()
    status = main([str(argument) for argument in arguments])
    return Run(status, *capfd.readouterr())
