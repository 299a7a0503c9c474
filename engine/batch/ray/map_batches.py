"""The class that a user's Ray Data pipeline maps."""

import functools
from os import PathLike, fspath
from typing import Any

import pyarrow as pa

from engine.batch.column_names import free_name
from engine.batch.input.row_maker import RowMaker
from engine.batch.row import InputRow
from engine.batch.worker import Worker
from engine.errors import warn
from engine.options.call import Call
from engine.options.chat import ChatOptions
from engine.options.declare import by_name, require_known
from engine.options.engine import EngineOptions
from engine.options.sampling import SamplingParams
from engine.options.seeds import random_seed, row_seed
from engine.runtime.config import EngineConfig

_ROW_OPTIONS = {"chat", "system", "template", "prompt_column", "id_column", "row_settings"}


class RayWorker:
    """An engine for `Dataset.map_batches`. docs/clusters.md lists its keywords and columns."""

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
        self._call = call = Call.pick(options | {"model": fspath(model)})
        known = by_name([EngineOptions, SamplingParams, ChatOptions]).keys() | _ROW_OPTIONS
        require_known(options, known)
        self._rows = RowMaker(call)

    def __call__(self, batch: Any) -> Any:
        """The batch's columns, with `generated_text`, `error` and `record` added."""
        if not isinstance(batch, pa.Table):
            columns = {name: pa.array(list(each), from_pandas=True) for name, each in batch.items()}
            batch = pa.table(columns)
        if misnamed := self._rows.columns.misnamed(batch.column_names):
            warn(misnamed)
        rows = self._seeded([self._rows.row(fields, "a row", "") for fields in batch.to_pylist()])
        added: dict[str, list[str | None]] = {"generated_text": [], "error": [], "record": []}
        for row, result in self._worker.results(rows):
            added["generated_text"].append(result.outputs[0].text)
            added["error"].append(result.error)
            added["record"].append(self._worker.record(row, result).line.decode().rstrip())
        for name, values in added.items():
            free = free_name(name, batch.column_names)
            batch = batch.append_column(free, pa.array(values, pa.string()))
        return batch

    def _seeded(self, rows: list[InputRow]) -> list[InputRow]:
        """A worker cannot know a row's index, so rows with no id and no seed come with one seed."""
        job_seed = self._call.sampling.seed
        shared = row_seed(job_seed or 0, "")
        alike = [row for row in rows if row.params.seed == shared]
        if job_seed is None:
            for row in alike:
                row.params = row.params.changed({"seed": random_seed()})
        elif alike:
            warn(
                "rows with no id and no seed of their own share one seed, so equal prompts get "
                "equal texts; add an id column, or leave seed unset"
            )
        return rows

    @functools.cached_property
    def _worker(self) -> Worker:
        """Loaded in the first call, where Ray passes an error on to the caller as it is."""
        return Worker(EngineConfig(self._call.engine))
