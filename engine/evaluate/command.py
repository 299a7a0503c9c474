"""The command: python -m engine.evaluate. It imports torch only once the call looks sound."""

import sys
from collections.abc import Sequence

from engine.console import quiet_transformers, status_of
from engine.errors import InputError, one_line, require_extra
from engine.evaluate.setups import read_setups
from engine.evaluate.text import Text
from engine.options.engine import EngineOptions
from engine.options.evaluate import PerplexityOptions
from engine.options.flags import CommandLine

_HELP = """usage: {prog} COMMAND [options]

  perplexity  score a text
  compare     run two set-ups on the same prompts and seeds
  lm-eval     run lm-evaluation-harness, with the model tokenrace registered

COMMAND --help lists its options."""


def main(arguments: Sequence[str], prog: str = "python -m engine.evaluate") -> int:
    """Runs the command, and returns its exit status."""
    return status_of(_run, arguments, prog)


def _run(arguments: Sequence[str], prog: str) -> int:
    commands = {"perplexity": _perplexity, "compare": _compare, "lm-eval": _lm_eval}
    match arguments:
        case [name, *rest] if name in commands:
            return commands[name](rest, f"{prog} {name}")
        case ["-h" | "--help", *_]:
            print(_HELP.format(prog=prog))
            return 0
    found = f", not {arguments[0]!r}" if arguments else ""
    raise InputError(f"start with perplexity, compare or lm-eval{found}")


def _perplexity(arguments: Sequence[str], prog: str) -> int:
    line = CommandLine(
        arguments,
        {"text": PerplexityOptions, "engine": EngineOptions},
        prog=prog,
        usage="%(prog)s [--config FILE] --input FILE [options]",
        description="Score a text in overlapping windows. No draft is loaded.",
    )
    values = line.values(line.configs)
    options, engine = PerplexityOptions.pick(values), EngineOptions.pick(values)
    engine.require_model()
    if options.input is None:
        raise InputError("give --input, the text to score")
    with Text(options.input, options.encoding) as text:
        from engine.evaluate import perplexity

        quiet_transformers()
        return perplexity.run(text, options, engine)


def _compare(arguments: Sequence[str], prog: str) -> int:
    calls, options = read_setups(arguments, prog)

    from engine.evaluate import compare

    quiet_transformers()
    return compare.run(calls, options)


def _lm_eval(arguments: Sequence[str], prog: str) -> int:
    require_extra("eval", "lm_eval", "lm-eval")
    from lm_eval.__main__ import cli_evaluate

    import engine.evaluate.harness  # noqa: F401 (registers the model)

    flags = {argument.partition("=")[0] for argument in arguments}
    if flags & {"--model_args", "-a"} and not flags & {"--model", "-M", "--config", "-C"}:
        arguments = [*arguments, "--model", "tokenrace"]  # the harness would take hf
    before, sys.argv = sys.argv, [prog, *arguments]  # the harness reads nothing else
    try:
        cli_evaluate()
    except ValueError as error:  # how the harness refuses a call
        raise InputError(one_line(error)) from None
    finally:
        sys.argv = before
    return 0
