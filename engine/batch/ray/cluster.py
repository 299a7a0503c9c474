"""A job's rows through Ray actors, and their records back in order.

This process hands a chunk of rows only to a worker that is loaded and idle. So no worker waits for
rows, and a dead one's chunk goes to the first that is free.
"""

import math
import os
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import ray

from engine.batch.output.records import Record
from engine.batch.row import InputRow
from engine.batch.worker import WINDOW_BATCHES, Worker
from engine.console import quiet_transformers
from engine.errors import InputError, restated, warn
from engine.modeling.forward_batch import STEP_SIZES
from engine.options.engine import EngineOptions
from engine.outputs import Stats
from engine.runtime.config import EngineConfig

CHUNK_BATCHES = 4  # a worker's batch drains at the end of each chunk, so a chunk holds several
TRIES = 5  # deaths on one chunk, or of each worker as it starts
PATIENCE_SECONDS = 60


class RayWorkerActor:
    """What runs in a worker's process."""

    _worker: Worker | None = None

    def run(self, options: EngineOptions, rows: list[InputRow]) -> tuple[Any, ...]:
        """The records, the stats and the warnings. The first call has no rows, and only loads."""
        with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as seen:
            quiet_transformers()
            self._worker = self._worker or Worker(EngineConfig(options))
            records = list(self._worker.records(rows))
        told = [str(each.message) for each in seen if each.category is RuntimeWarning]
        return records, self._worker.stats, told

    def ping(self) -> None:
        """Its second thread answers this, however long a chunk takes."""


@dataclass
class _Chunk:
    rows: list[InputRow]
    is_taken: bool = False
    deaths: int = 0
    records: list[Record] | None = None


class Cluster:
    """As Worker. Ray must be connected."""

    def __init__(self, options: EngineOptions, workers: int | None) -> None:
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        device = options.device_given(int(sum(each.get("GPU", 0) for each in machines)))
        self._options = options.changed({"device": device, **_whole_paths(options)})
        self._workers, self._needs = share_out(machines, device, workers)
        self.device_type = device.partition(":")[0]
        self.stats = Stats()
        self._stats: dict[Any, Stats] = {}  # by actor
        self._idle: list[Any] = []
        self._calls: dict[Any, tuple[Any, _Chunk]] = {}  # to its actor and its chunk
        self._start = _Chunk([])  # every worker's first

    def records(self, rows: Iterable[InputRow]) -> Iterator[Record]:
        batch_size = self._options.max_batch_size or STEP_SIZES[self.device_type].sequences
        rows, size = iter(rows), CHUNK_BATCHES * batch_size
        head = list(islice(rows, size * self._workers))
        rows, size = chain(head, rows), max(1, math.ceil(len(head) / self._workers))
        chunks = map(_Chunk, iter(lambda: list(islice(rows, size)), []))
        for _ in range(min(self._workers, len(head))):
            self._start_worker()

        window, most = list[_Chunk](), self._workers * WINDOW_BATCHES // CHUNK_BATCHES
        while window := [*window, *islice(chunks, most - len(window))]:
            for chunk in window:  # the oldest first
                if self._idle and not chunk.is_taken:
                    self._call(self._idle.pop(), chunk)
            self._settle(self._next_reply())
            while window and window[0].records is not None:
                yield from window.pop(0).records or ()

    def _start_worker(self) -> None:
        actor = ray.remote(RayWorkerActor).options(max_concurrency=2, **self._needs).remote()
        self._call(actor, self._start)

    def _call(self, actor: Any, chunk: _Chunk) -> None:
        chunk.is_taken = True
        self._calls[actor.run.remote(self._options, chunk.rows)] = actor, chunk

    def _next_reply(self) -> Any:
        """A chunk may take hours, so only silence gets a warning. A cluster may yet grow."""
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
            chunk.records, self._stats[actor], told = ray.get(call)
        except ray.exceptions.RayTaskError as error:
            with restated("on a Ray worker: "):
                raise error.cause from error
        except ray.exceptions.ActorUnschedulableError as error:
            raise InputError(f"Ray cannot place a worker: {error}") from None
        except ray.exceptions.RayError:  # it died, or Ray ended it for memory, or lost its machine
            return self._replace(actor, chunk)
        for message in told:
            warn(message)
        for name in vars(self.stats):
            values = [getattr(each, name) for each in self._stats.values()]
            total = " and ".join(sorted({*values})) if name.endswith("backend") else sum(values)
            setattr(self.stats, name, total)
        if chunk.rows:
            self._start.deaths = 0
        self._idle.append(actor)

    def _replace(self, actor: Any, chunk: _Chunk) -> None:
        ray.kill(actor)  # one that is only out of reach must give up its place
        chunk.is_taken, chunk.deaths = False, chunk.deaths + 1
        if chunk.deaths == TRIES * (1 if chunk.rows else self._workers):
            when = f"on the rows from {chunk.rows[0].place}" if chunk.rows else "as it started"
            raise InputError(f"a Ray worker died {TRIES} times {when}; is it short of memory?")
        warn("a Ray worker died; another takes its place, and its rows run again")
        self._start_worker()


def share_out(
    machines: list[dict[str, float]], device: str, workers: int | None
) -> tuple[int, dict[str, float]]:
    """How many workers, and what each takes. Ray gives a worker as many threads as CPUs."""
    kind = "CPU" if device == "cpu" else "GPU"
    counts = [int(each[kind]) for each in machines if each.get(kind, 0) >= 1]
    workers = workers or max(1, len(counts) if kind == "CPU" else sum(counts))
    if workers > sum(counts):
        raise InputError(f"each of {workers} workers needs a {kind}, and Ray has {sum(counts)}")
    if kind == "GPU":
        return workers, {"num_gpus": 1}
    fitting = (n for n in range(1, max(counts) + 1) if sum(x // n for x in counts) >= workers)
    return workers, {"num_cpus": max(fitting)}


def _whole_paths(options: EngineOptions) -> dict[str, str]:
    """A worker has another working folder."""
    paths = {name: getattr(options, name) for name in ("model", "draft", "tokenizer")}
    if options.draft in ("auto", "none", "ngram", "self", "mtp"):
        del paths["draft"]
    return {
        name: os.path.abspath(path)
        for name, path in paths.items()
        if path and (os.path.exists(path) or os.path.isdir(path.rpartition(":")[0]))  # folder:TAG
    }
