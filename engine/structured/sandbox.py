"""Compiles a grammar in a process of its own, to see whether that ends well.

llguidance's limits miss some: a long chain of $refs overflows its stack, and others keep it busy
for hours. That process runs this file alone, so it imports nothing of the engine's.
"""

import resource
import subprocess
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

SECONDS = 5  # of processor time, so that a busy machine refuses no more than an idle one
MEMORY = 2**30
STACK = 2**21  # well under that of the thread that compiles it for use


def survives(grammar: str) -> bool:
    """Whether it compiles, or is refused, within the limits."""
    call = [sys.executable, "-P", __file__, str(SECONDS)]
    # In a group of its own, so that Ctrl-C does not read as a grammar's failure.
    process = subprocess.run(call, input=grammar.encode(), capture_output=True, process_group=0)
    if process.returncode > 0:
        raise RuntimeError(f"a grammar's sandbox could not run: {process.stderr.decode()}")
    return process.returncode == 0


def _compile(grammar: str) -> None:
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    limits = {
        resource.RLIMIT_CPU: int(sys.argv[1]),
        resource.RLIMIT_DATA: MEMORY,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        with suppress(ValueError):  # a lower one is in force
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(STACK)
    threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()]).start()
