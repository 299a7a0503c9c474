"""Joins a Ray cluster, or starts one on this machine, and keeps it out of the command's output."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from engine.errors import InputError, one_line

CONNECT_SECONDS = 10


@contextmanager
def ray_session(address: str) -> Iterator[None]:
    if address == "local":
        # Despite its name, this keeps Ray to the loopback on any system.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    elif address != "auto":
        _require_listener(address)
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    import ray

    # Even with no dashboard, this server starts, and asks the clouds' metadata services where it
    # runs, for usage figures. Ray has no switch for it, and a job needs nothing of it.
    ray._private.node.Node.start_api_server = lambda *_, **__: None
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with redirect_stdout(sys.stderr):
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except ConnectionError as error:
            raise InputError(f"--ray {address}: {one_line(error)}") from None
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own exits with another status
        try:
            yield
        finally:
            ray.shutdown()


def _require_listener(address: str) -> None:
    """Ray itself would try a wrong address for many minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16) or "/" in host:
        raise InputError(f"--ray must be local, auto or the head's HOST:PORT, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"--ray {address}: nothing answers there: {one_line(error)}") from None
