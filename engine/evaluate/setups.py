"""Reads the two set-ups of a comparison from the command line."""

import os
import stat
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from engine.errors import InputError, require_extra, warn
from engine.options.call import Call
from engine.options.engine import EngineOptions
from engine.options.evaluate import CompareOptions
from engine.options.flags import CommandLine, as_flag, is_assignment
from engine.options.input import InputOptions
from engine.options.sampling import SamplingParams
from engine.system.streams import check_output

_GROUPS = {
    "comparison": CompareOptions,
    "input": InputOptions,
    "engine": EngineOptions,
    "sampling": SamplingParams,
}
_ABOUT: dict[str, Any] = {
    "against": "as --config, for set-up B; unless one of its files names a model, it changes A",
    "usage": "%(prog)s --config A.yaml --against B.yaml --input FILE [options]",
    "description": "Run set-ups A and B on the same prompts and seeds. Flags hold for both. "
    "Here a set-up drafts only if it sets draft, which may be auto.",
    "epilog": "Exit status: 0; 2 for a bad call, config or file; 3 if some rows failed; "
    "4 if a threshold is missed.",
}


def read_setups(arguments: Sequence[str], prog: str) -> tuple[list[Call], CompareOptions]:
    line = CommandLine(arguments, _GROUPS, prog=prog, **_ABOUT)
    if not line.against:
        raise InputError("give --against, the config of the set-up to compare with")
    b_files = [each for each in line.against if not is_assignment(each)]
    stands_alone = line.without_flags(b_files).get("model") is not None
    b_configs = line.against if stands_alone else [*line.configs, *line.against]
    a, b = line.values(line.configs), line.values(b_configs)
    shared = _shared(a, b)
    # A baseline that drafted unasked would hide what a draft gains, and what it changes.
    calls = [Call.pick(each | shared | {"draft": each.get("draft") or "none"}) for each in (a, b)]
    options = CompareOptions.pick(shared)
    for call in calls:
        call.engine.require_model()
    _check(options, line.files)
    _check_differences(calls, line.without_flags(line.configs), line.without_flags(b_configs), b)
    return calls, options


def differences(calls: list[Call]) -> dict[str, list[Any]]:
    a, b = (asdict(call.engine) | asdict(call.sampling) for call in calls)
    return {name: [a[name], b[name]] for name in a if a[name] != b[name]}


def with_model_defaults(call: Call, defaults: Mapping[str, float]) -> Call:
    return call._replace(sampling=call.sampling.overridden(call.sampling.taken_from(defaults)))


def _check_differences(
    calls: list[Call], a_files: dict[str, Any], b_files: dict[str, Any], b: dict[str, Any]
) -> None:
    """Ways in which a comparison is not the one that was meant, and so may pass for nothing."""
    found = differences(calls)
    undone = [name for name, value in b_files.items() if b[name] != value != a_files.get(name)]
    if undone:
        message = f"{', '.join(map(as_flag, undone))} holds for both set-ups, over --against's own"
        if not found:
            raise InputError(f"{message}, so they do not differ; put A's value in a --config")
        warn(message)
    if lost := [name for name in SamplingParams.declared() if name in found and name not in b]:
        warn(f"only A sets {', '.join(lost)}; for B too, give its config as --against as well")
    if "verify" in found and not any(call.engine.is_lossy for call in calls):
        warn("verify changes nothing here, since the set-up with candidates names no draft")


def _shared(a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
    """What makes the prompts, the seeds and the report. Either set-up may set it for both."""
    names = [*CompareOptions.declared(), *InputOptions.declared(), "seed", "n"]
    shared = {name: value for name, value in (a | b).items() if name in names}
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
    if options.input == "-" or not stat.S_ISREG(os.stat(options.input).st_mode):
        raise InputError(f"--input {options.input} must be a file, since each set-up reads it")
    if options.chart is not None:
        if Path(options.chart).suffix.lower() not in (".svg", ".png", ".pdf"):
            raise InputError(f"--chart {options.chart} must end in .svg, .png or .pdf")
        check_output("--chart", Path(options.chart), [options.input, *configs])
        require_extra("chart", "matplotlib", "--chart")
