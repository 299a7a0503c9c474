"""The limits that containers and Slurm set through control groups, version 1 or 2."""

import math
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP, MOUNTS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit() -> float:
    """In bytes. Past `memory.high`, a process is not killed but crawls."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    found = (_numbers(group / name) for group in _groups("memory") for name in names)
    return min((numbers[0] for numbers in found if numbers), default=math.inf)


def cpu_limit() -> float:
    """In processors. Each version gives a quota of time, and the period that it is for."""
    names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    found = ([n for name in names for n in _numbers(group / name)] for group in _groups("cpu"))
    return min((each[0] / each[1] for each in found if len(each) == 2), default=math.inf)


def _groups(controller: str) -> Iterator[Path]:
    """This process's own and all above them, since any of those may hold the limit."""
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            mount = MOUNTS / (controllers and controller)
            yield from (mount / each for each in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """No limit is written as `max` or -1."""
    return [int(word) for word in _text(path).split() if word.isdecimal()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
