"""The `tokenrace` command, which is `python -m engine.generate` or `python -m engine.evaluate`."""

from collections.abc import Sequence
from importlib.metadata import version

from engine.cli import generate
from engine.console import BAD_CALL, say, start
from engine.evaluate import command as evaluate


def main(arguments: Sequence[str]) -> int:
    match arguments:
        case ["--version"]:
            print(f"tokenrace {version('tokenrace')}")
            return 0
        case ["evaluate", *rest]:
            return evaluate.main(rest, "tokenrace evaluate")
        case ["perplexity" | "compare" | "lm-eval" as name, *_]:
            say(f"error: did you mean tokenrace evaluate {name}?")
            return BAD_CALL
        case ["generate", *rest] | [*rest]:
            pass
    return generate.main(rest, "tokenrace")


def run() -> None:
    start(main)
