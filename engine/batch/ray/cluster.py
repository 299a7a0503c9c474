"""A job's rows through Ray actors, and their records back in order.

This process hands a chunk of rows only to a worker that is loaded and idle. So no worker waits for
rows, and a dead one's chunk goes to the first that is free.
"""

import math
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import ray

from engine.batch.input.input_row import InputRow
from engine.batch.worker import WINDOW_BATCHES, Worker
from engine.console import quiet_transformers
from engine.errors import InputError, warn
from engine.options.engine import EngineOptions
from engine.outputs import Stats
from engine.runtime.config import EngineConfig

CHUNK_BATCHES = 4  # a worker's batch drains at the end of each chunk, so a chunk holds several
TRIES = 5  # deaths on one chunk, or of each worker as it starts
PATIENCE_SECONDS = 60


class Reply(NamedTuple):
    lines: list[bytes]
    stats: Stats
    warnings: list[str]


class RayWorkerActor:
    """What runs in a worker's process."""

    def run(self, job: EngineOptions | list[InputRow]) -> Reply:
        """Loads the engine, or runs a chunk."""
        with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as seen:
            if isinstance(job, EngineOptions):
                quiet_transformers()
                self._worker = Worker(EngineConfig(job))
            lines = list(self._worker.lines(job)) if isinstance(job, list) else []
        told = [str(each.message) for each in seen if each.category is RuntimeWarning]
        return Reply(lines, self._worker.stats, told)

    def ping(self) -> None:
        """Its second thread answers this, however long a chunk takes."""


@dataclass
class _Chunk:
    rows: list[InputRow]
    is_running: bool = False
    deaths: int = 0
    lines: list[bytes] | None = None


class Cluster:
    """As Worker. Ray must be connected."""

    def __init__(self, options: EngineOptions, workers: int | None) -> None:
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        device = options.device_given(int(sum(each.get("GPU", 0) for each in machines)))
        self._options = _with_whole_paths(replace(options, device=device))
        self._workers, self._needs = share_out(machines, device, workers)
        self.device_type = device.partition(":")[0]
        self._stats: dict[Any, Stats] = {}  # by actor
        self._idle: list[Any] = []
        self._calls: dict[Any, tuple[Any, _Chunk | None]] = {}  # the actor, and None as it loads
        self._failed_starts = 0

    @property
    def stats(self) -> Stats:
        total, reported = {}, list(self._stats.values()) or [Stats("", "")]
        for field in fields(Stats):
            values = [getattr(each, field.name) for each in reported]
            is_name = isinstance(values[0], str)
            total[field.name] = " and ".join(sorted({*values})) if is_name else sum(values)
        return Stats(**total)  # type: ignore[arg-type]

    def lines(self, rows: Iterable[InputRow]) -> Iterator[bytes]:
        rows, size = iter(rows), CHUNK_BATCHES * self._options.max_batch_size
        head = list(islice(rows, size * self._workers))
        rows, size = chain(head, rows), max(1, math.ceil(len(head) / self._workers))
        chunks = map(_Chunk, iter(lambda: list(islice(rows, size)), []))
        for _ in range(min(self._workers, len(head))):
            self._start_worker()

        window, most = list[_Chunk](), self._workers * WINDOW_BATCHES // CHUNK_BATCHES
        while window := [*window, *islice(chunks, most - len(window))]:
            for chunk in window:  # the oldest first
                if self._idle and not chunk.is_running and chunk.lines is None:
                    self._call(self._idle.pop(), chunk)
            self._settle(self._next_reply())
            while window and window[0].lines is not None:
                yield from window.pop(0).lines or ()

    def _start_worker(self) -> None:
        actor = ray.remote(RayWorkerActor).options(max_concurrency=2, **self._needs).remote()
        self._calls[actor.run.remote(self._options)] = actor, None

    def _call(self, actor: Any, chunk: _Chunk) -> None:
        chunk.is_running = True
        self._calls[actor.run.remote(chunk.rows)] = actor, chunk

    def _next_reply(self) -> Any:
        """A chunk may take hours, so it waits for as long as some worker answers. If none does,
        it says so, and waits on: a cluster may yet grow, or another job end."""
        start, pings = time.monotonic(), list[Any]()
        while not (done := ray.wait([*self._calls], timeout=PATIENCE_SECONDS / 2)[0]):
            if pings and not ray.wait(pings, timeout=0)[0]:
                needs = ", ".join(f"{name} {count}" for name, count in self._needs.items())
                warn(
                    f"no progress for {time.monotonic() - start:.0f} seconds: Ray has no room for "
                    f"a worker ({needs}), or the workers do not answer; still waiting"
                )
            pings = [actor.ping.remote() for actor, _ in self._calls.values()]
        return done[0]

    def _settle(self, call: Any) -> None:
        actor, chunk = self._calls.pop(call)
        try:
            reply: Reply = ray.get(call)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError):
                raise InputError(f"on a Ray worker: {error.cause}") from None
            raise error.cause from error
        except ray.exceptions.ActorUnschedulableError as error:
            raise InputError(f"Ray cannot place a worker: {error}") from None
        except ray.exceptions.RayError:  # it died, or Ray ended it for memory, or lost its machine
            return self._replace(actor, chunk)
        self._stats[actor] = reply.stats
        for message in reply.warnings:
            warn(message)
        if chunk:
            chunk.lines, self._failed_starts = reply.lines, 0
        self._idle.append(actor)

    def _replace(self, actor: Any, chunk: _Chunk | None) -> None:
        ray.kill(actor)  # one that is only out of reach must give up its place
        if chunk:
            chunk.is_running, chunk.deaths = False, chunk.deaths + 1
        else:
            self._failed_starts += 1
        if (chunk and chunk.deaths == TRIES) or self._failed_starts == TRIES * self._workers:
            when = f"on the rows from {chunk.rows[0].place}" if chunk else "as it started"
            raise InputError(f"a Ray worker died {TRIES} times {when}; is it short of memory?")
        warn("a Ray worker died; another takes its place, and its rows run again")
        self._start_worker()


def share_out(
    machines: list[dict[str, float]], device: str, workers: int | None
) -> tuple[int, dict[str, float]]:
    """How many workers, and what each takes. Ray gives a worker as many threads as CPUs."""
    gpus = 0 if device == "cpu" else int(sum(each.get("GPU", 0) for each in machines))
    if gpus or device.startswith("cuda"):
        if (workers or 1) > gpus:
            raise InputError(f"each of {workers or 1} workers needs a GPU, and Ray has {gpus}")
        return workers or gpus, {"num_gpus": 1}
    cpus = [int(each["CPU"]) for each in machines if each.get("CPU", 0) >= 1]
    workers = workers or max(1, len(cpus))
    if workers > sum(cpus):
        raise InputError(f"each of {workers} workers needs a CPU, and Ray has {sum(cpus)}")
    shares = range(1, max(cpus) + 1)
    most = max(share for share in shares if sum(each // share for each in cpus) >= workers)
    return workers, {"num_cpus": most}


def _with_whole_paths(options: EngineOptions) -> EngineOptions:
    """A worker has another working folder."""
    names = {name: getattr(options, name) for name in ("model", "draft", "tokenizer")}
    if options.draft in ("none", "self", "ngram"):
        del names["draft"]
    folders: dict[str, Any] = {
        name: str(Path(path).absolute())
        for name, path in names.items()
        if path and Path(path).is_dir()
    }
    return replace(options, **folders)
