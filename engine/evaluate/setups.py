"""Reads the two set-ups of a comparison from the command line."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from engine.errors import InputError
from engine.extras import require_extra
from engine.options.call import Call
from engine.options.engine import EngineOptions
from engine.options.evaluate import CompareOptions
from engine.options.flags import CommandLine
from engine.options.input import InputOptions
from engine.options.sampling import SamplingParams
from engine.streams import check_output

_GROUPS = {
    "comparison": CompareOptions,
    "input": InputOptions,
    "engine": EngineOptions,
    "sampling": SamplingParams,
}
_ABOUT: dict[str, Any] = {
    "against": "as --config, for set-up B; if it sets no model, it changes A",
    "usage": "%(prog)s --config A.yaml --against B.yaml --input FILE [options]",
    "description": "Run set-ups A and B on the same prompts and seeds. Flags hold for both.",
    "epilog": "Exit status: 0; 2 for a bad call, config or file; 3 if some rows failed; "
    "4 past a threshold.",
}


def read_setups(arguments: Sequence[str], prog: str) -> tuple[list[Call], CompareOptions]:
    line = CommandLine(arguments, _GROUPS, prog=prog, **_ABOUT)
    if not line.against:
        raise InputError("give --against, the config of the set-up to compare with")
    a, b = line.values(line.configs), line.values(line.against)
    if b.get("model") is None:
        b = line.values([*line.configs, *line.against])
    shared = _shared(a, b)
    calls, options = [Call.pick(each | shared) for each in (a, b)], CompareOptions.pick(shared)
    for call in calls:
        call.engine.require_model()
    _check(options, line.files)
    return calls, options


def differences(calls: list[Call]) -> dict[str, list[Any]]:
    a, b = (asdict(call.engine) | asdict(call.sampling) for call in calls)
    return {name: [a[name], b[name]] for name in a if a[name] != b[name]}


def _shared(a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
    """What makes the prompts, the seeds and the report. Either set-up may set it for both."""
    names = [each.name for each in (*CompareOptions.declared(), *InputOptions.declared())]
    shared = {name: value for name, value in (a | b).items() if name in (*names, "seed", "n")}
    for name, value in shared.items():
        if a.get(name, value) != value:
            raise InputError(
                f"the set-ups share their prompts, seeds and report, but {name} is "
                f"{a[name]!r:.40} in A and {value!r:.40} in B; a flag sets it for both"
            )
    return shared


def _check(options: CompareOptions, configs: list[str]) -> None:
    if options.input is None:
        raise InputError("give --input, the file of prompts")
    if options.input == "-" or (os.stat(options.input) and not os.path.isfile(options.input)):
        raise InputError(f"--input {options.input} must be a file, since each set-up reads it")
    if options.chart is not None:
        if Path(options.chart).suffix.lower() not in (".svg", ".png", ".pdf"):
            raise InputError(f"--chart {options.chart} must end in .svg, .png or .pdf")
        check_output("--chart", Path(options.chart), [options.input, *configs])
        require_extra("chart", "matplotlib", "--chart")
