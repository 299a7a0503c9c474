import warnings


class InputError(ValueError):
    """Bad input. The message names the option, file or line, and is meant for the user as it is."""


def warn(message: str) -> None:
    """For a slower path, a fault that was mended, or a doubt about what the user meant."""
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def one_line(error: BaseException) -> str:
    """Another library's error, fit to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].strip() if lines else type(error).__name__
