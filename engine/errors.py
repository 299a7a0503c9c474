import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec


class InputError(ValueError):
    """Bad input. The message names the option, file or line, and is meant for the user as it is."""


def warn(message: str, callers_up: int = 0) -> None:
    """For a slower path, a fault that was mended, or input that may not mean what it says."""
    warnings.warn(message, RuntimeWarning, stacklevel=2 + callers_up)


def one_line(error: BaseException) -> str:
    """Another library's error, fit to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].strip() if lines else type(error).__name__


@contextmanager
def restated(before: str = "", after: str = "") -> Iterator[None]:
    """Adds a place or a remedy to an InputError's message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{before}{error}{after}") from None


def require_extra(extra: str, module: str, feature: str) -> None:
    if find_spec(module) is None:
        raise InputError(
            f"{feature} needs {module}; in Tokenrace's folder, run "
            f"scripts/setup {extra}, or pip install '.[{extra}]'"
        )


def listed(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
