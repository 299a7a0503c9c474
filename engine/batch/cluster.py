"""A job's rows through Ray Data, and their records back in order."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from itertools import islice
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from engine.batch.feed import Feed
from engine.batch.input_row import InputRow
from engine.batch.ray_worker import RayWorker
from engine.batch.worker import WINDOW_BATCHES
from engine.errors import InputError, warn
from engine.options.engine import EngineOptions
from engine.results import Stats

CHUNK_BATCHES = 4  # a worker's batch drains at the end of each chunk, so a chunk holds several


class Cluster:
    """As Worker, for `count` rows, if that is known. Ray must be connected."""

    def __init__(self, options: EngineOptions, workers: int | None, count: int | None) -> None:
        self._options, self._count = options, count
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._workers, self._needs = share_out(machines, options.device, workers)
        self._stats: dict[str, Stats] = {}  # by worker

    @property
    def stats(self) -> Stats:
        total, reported = {}, list(self._stats.values()) or [Stats("", "")]
        for field in fields(Stats):
            values = [getattr(each, field.name) for each in reported]
            is_name = isinstance(values[0], str)
            total[field.name] = " and ".join(sorted({*values})) if is_name else sum(values)
        return Stats(**total)  # type: ignore[arg-type]

    def lines(self, rows: Iterable[InputRow]) -> Iterator[bytes]:
        if (count := self._count) is None:
            count = len(rows := list(rows))
        rows, ahead = iter(rows), self._workers * WINDOW_BATCHES // CHUNK_BATCHES
        size = min(CHUNK_BATCHES * self._options.max_batch_size, math.ceil(count / self._workers))

        # Beside this process, so that the loss of any other machine spares it.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        feed = ray.remote(Feed).options(num_cpus=0, scheduling_strategy=here).remote()

        def put(number: int) -> None:
            ray.get(feed.put.remote(number, list(islice(rows, size))))

        for number in range(ahead):
            put(number)
        try:
            for number, chunk in enumerate(self._map(math.ceil(count / size), feed)):
                self._hear(json.loads(chunk["report"][0].as_py()))
                yield from chunk["lines"][0].as_py().splitlines(keepends=True)
                if ray.get(feed.retire.remote(number)):
                    warn("a Ray worker died, and its rows were run again")
                put(number + ahead)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError):
                raise InputError(f"on a Ray worker: {error.cause}") from None
            raise

    def _map(self, chunks: int, feed: Any) -> Any:
        numbers = ray.data.from_items(list(range(chunks)), override_num_blocks=chunks)
        context = numbers.context
        context.execution_options.preserve_order = True
        context.execution_no_progress_timeout_s = -1  # a chunk of long texts may take hours
        context.raise_original_map_exception = True
        context.enable_progress_bars = False
        # One task at a time, so that the oldest chunk never queues behind one that awaits its rows.
        pool = ray.data.ActorPoolStrategy(
            size=min(self._workers, chunks), max_tasks_in_flight_per_actor=1
        )
        return numbers.map_batches(
            RayWorker,
            fn_constructor_kwargs=_with_whole_paths(self._options),
            fn_kwargs={"_feed": feed},
            compute=pool,
            **self._needs,
        ).iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)

    def _hear(self, report: dict[str, Any]) -> None:
        self._stats[report["worker"]] = Stats(**report["stats"])
        for message in report["warnings"]:
            warn(message)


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


def _with_whole_paths(options: EngineOptions) -> dict[str, Any]:
    """A worker has another working folder."""
    values = asdict(options)
    for name in ("model", "draft"):
        if values[name] and Path(values[name]).is_dir():
            values[name] = str(Path(values[name]).absolute())
    return values
