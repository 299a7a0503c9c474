"""Small files that spare a later process some work. Losing one costs only that time."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path


def cache_file(kind: str, *facts: object) -> Path:
    """Where the result of these facts is kept."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return home / "tokenrace" / f"{kind}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"


def read_cached(path: Path) -> bytes | None:
    """None unless the file is whole."""
    with suppress(OSError):
        digest, _, content = path.read_bytes().partition(b"\n")
        if digest == _digest(content):
            return content
    return None


def write_cached(path: Path, content: bytes) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_digest(content) + b"\n" + content)
        os.replace(file.name, path)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
