"""Reads and checks a call to generate. It imports torch only once the call looks sound."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine.batch.output.state import companions
from engine.console import SOME_FAILED, quiet_transformers, status_of
from engine.errors import InputError
from engine.options.call import Call
from engine.options.flags import CommandLine, as_flag
from engine.system.streams import check_output, is_piped, is_stream

_ABOUT: dict[str, Any] = {
    "usage": "%(prog)s [--config FILE] [--prompt TEXT | --input FILE | --chat] [options]",
    "description": "Generate text with a Hugging Face model. "
    "With no --prompt or --input, a pipe is the prompt, and --chat on a terminal is a chat. "
    "To measure one, see `tokenrace evaluate --help`.",
    "epilog": "Exit status: 0; 2 for a bad call, config or file, a full disk or a held lock; "
    "3 if it finished and some rows failed.",
}


def main(arguments: Sequence[str], prog: str = "python -m engine.generate") -> int:
    """Runs the command, and returns its exit status."""
    return status_of(_run, arguments, prog)


def _run(arguments: Sequence[str], prog: str) -> int:
    line = CommandLine(arguments, Call.groups(), prog=prog, **_ABOUT)
    call = Call.pick(line.values(line.configs))
    _check_call(call, line.files)

    text = _prompt_text(call) if call.command.input is None else None

    from engine.cli import chat, job, prompt

    quiet_transformers()
    if text is not None:
        has_failures = prompt.run(call, text)
    else:
        has_failures = chat.run(call) if call.command.input is None else job.run(call)
    return SOME_FAILED if has_failures else 0


def _prompt_text(call: Call) -> str | None:
    """None for a chat on a terminal."""
    from engine.batch.input.source import read_prompt  # here, so that --help does not wait for it

    given, encoding = call.command.prompt, call.input.encoding
    if given is not None:
        return read_prompt(encoding) if given == "-" else given
    if os.isatty(0) and call.command.wants_chat:
        return None
    remedy = "give either --prompt or --input, pipe a prompt in, or --chat on a terminal"
    if not is_piped():
        raise InputError(remedy)
    if not (text := read_prompt(encoding)):
        raise InputError(f"standard input is empty; {remedy}")
    return text


def _check_call(call: Call, configs: list[str]) -> None:
    command, job = call.command, call.job
    call.engine.require_model()
    if command.prompt is not None and command.input is not None:
        raise InputError("give either --prompt or --input")
    if command.input is None:
        if command.output != "-":
            raise InputError("--output goes with --input; the text of --prompt is streamed")
        for option in job.declared().values():
            if getattr(job, option.name) != option.default:
                raise InputError(f"{as_flag(option.name)} goes with --input")
        return
    if job.workers and not job.ray:
        raise InputError("--workers goes with --ray; for this machine, give --ray local")
    if job.retry_errors and (job.overwrite or is_stream(command.output)):
        raise InputError(
            "--retry-errors needs earlier results: an --output file, and no --overwrite"
        )
    source = "/dev/stdin" if command.input == "-" else command.input
    if command.input != "-" and (not os.access(source, os.R_OK) or Path(source).is_dir()):
        open(source).close()  # raises the system's own words for it
    if command.output != "-":
        output = Path(command.output)
        check_output("--output", output, [source, *configs], companions(output.resolve()))
    if job.table:
        from engine.batch.table.export import check_table

        check_table(Path(job.table), [source, *configs], command.output)
