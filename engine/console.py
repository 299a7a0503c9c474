"""What all commands share: how they start, what they print unasked, and how they end."""

import gc
import logging
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from engine.errors import InputError

BAD_CALL, SOME_FAILED, MISSED_THRESHOLD = 2, 3, 4  # exit statuses; 1 is left to crashes
_CONTROL = re.compile("[\0-\b\v-\x1f\x7f-\x9f\ud800-\udfff]")


def start(main: Callable[[Sequence[str]], int]) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"
    # The imports' objects live to the end, and collections would take a tenth of the start-up.
    gc.set_threshold(10_000)
    sys.exit(main(sys.argv[1:]))


def status_of(command: Callable[..., int], *arguments: object) -> int:
    """Runs the command. Bad input ends it with a message, and no traceback."""
    try:
        return command(*arguments)
    except KeyboardInterrupt:
        say("\ninterrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader has seen enough
        return 128 + signal.SIGPIPE
    except InputError as error:
        say(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not type(error).__name__.endswith("MemoryError"):  # torch has its own, for a GPU
            raise
        say("error: out of memory; lower max_batch_size or kv_cache_tokens")
    except OSError as error:
        say(f"error: {error.filename or 'I/O'}: {error.strerror or error}")
    return BAD_CALL


def say(text: str = "") -> None:
    """Standard output is kept for results."""
    print(text, file=sys.stderr)


def printable(text: str) -> str:
    """Control characters are spelled out, so that no terminal obeys them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


@contextmanager
def progress_bar(total: int, is_shown: bool | None) -> Iterator[Callable[[], object]]:
    """Gives what advances it. If unset, it shows on a terminal and in a notebook."""
    if is_shown is None:
        is_shown = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not is_shown:  # even a hidden bar starts a thread
        yield lambda: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit="prompt", smoothing=0) as bar:
        yield bar.update


def quiet_transformers() -> None:
    """The load-time checks report all that matters. Only a download still shows its progress."""
    import transformers  # here, so that --help does not wait for it
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, enable_progress_bars

    shows_downloads = not are_progress_bars_disabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # It warns when none of the files that we ask for is there, as in a repository of GGUF files.
    logging.getLogger("huggingface_hub._snapshot_download").setLevel(logging.ERROR)
    if shows_downloads:
        enable_progress_bars()
