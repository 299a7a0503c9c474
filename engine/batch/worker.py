"""One engine, turning rows into records."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import starmap

from engine.batch.output.records import RESULT_COPIES, Record
from engine.batch.row import InputRow
from engine.outputs import Result
from engine.runtime.config import EngineConfig
from engine.runtime.engine import Engine
from engine.runtime.request import Request
from engine.runtime.request_builder import RequestBuilder

# Rows in flight, in units of max_batch_size. With fewer, one long row would drain the batch.
WINDOW_BATCHES = 16


def request_for(row: InputRow, builder: RequestBuilder) -> Request:
    if row.error:
        return Request(row.params, row.params.seed or 0, refusal=row.error)
    return builder.build(row.prompt, row.params, row.echo)


class Worker:
    def __init__(self, config: EngineConfig) -> None:
        self._engine, self._config = Engine(config, RESULT_COPIES), config
        self.stats = self._engine.stats
        self.device_type = config.device.type

    def records(self, rows: Iterable[InputRow]) -> Iterator[Record]:
        return starmap(self.record, self.results(rows))

    def record(self, row: InputRow, result: Result) -> Record:
        return Record.of(row, result, self._config.target.name, self._engine.requests.vocabulary)

    def results(self, rows: Iterable[InputRow]) -> Iterator[tuple[InputRow, Result]]:
        in_flight: deque[InputRow] = deque()

        def requests() -> Iterator[Request]:
            for row in rows:
                in_flight.append(row)
                yield request_for(row, self._engine.requests)

        window = WINDOW_BATCHES * self._config.step_size.sequences
        for result in self._engine.results(requests(), window):
            yield in_flight.popleft(), result
