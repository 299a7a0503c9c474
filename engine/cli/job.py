"""--input: runs the rows of an input, and writes their records in the same order."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING

from engine.batch.input.rows import RowReader
from engine.batch.output.results import Resumable, Stream
from engine.batch.output.resume import Settings, resumed
from engine.batch.output.state import VERSION, JobState
from engine.batch.ray.session import ray_session
from engine.batch.row import InputRow
from engine.batch.table.export import foresee_table, write_table
from engine.batch.worker import Worker
from engine.cli import dry_run
from engine.cli.progress import with_bar
from engine.cli.summary import summary
from engine.console import counted, printable, say
from engine.errors import InputError, require_extra, warn
from engine.options.call import Call
from engine.runtime.config import EngineConfig
from engine.system.streams import is_stream, naming, open_stream, write_line

if TYPE_CHECKING:
    from engine.batch.ray.cluster import Cluster


def run(call: Call) -> bool:
    """True if some rows failed."""
    call, data_columns = resumed(call)
    with RowReader(call, data_columns) as rows:
        if rows.settings:
            say(f"read as settings: {', '.join(rows.settings)} (--no-row-settings turns that off)")
        if rows.unread_settings:
            why = "as when this job began" if data_columns else "--row-settings applies them"
            say(f"kept as data: {', '.join(rows.unread_settings)} ({why})")
        job = Job(call, rows)
        return job.dry_run() if call.job.dry_run else job.run()


class Job:
    """Making it refuses all that can be refused without the weights."""

    def __init__(self, call: Call, rows: RowReader) -> None:
        self._call, self._rows = call, rows
        if call.job.ray:
            require_extra("ray", "ray", "--ray")
        is_elsewhere = call.job.ray or call.job.dry_run  # this machine need not hold the model
        backend = "auto" if call.engine.model_backend == "cuda" else call.engine.model_backend
        here = {"device": "cpu", "sampler": "auto", "model_backend": backend}
        options = call.engine.changed(here if is_elsewhere else {})
        self._config = EngineConfig(options, sys.maxsize if is_elsewhere else None)
        self._config.check_call(call)
        self._settings = Settings(call, self._config, rows)
        self._has_plain_prompts = False
        self._total = None if rows.total is None else len(range(rows.total)[call.job.rows])

    def dry_run(self) -> bool:
        for line in dry_run.report(self._own_rows(), self._config.request_builder()):
            write_line(printable(line))
        return False

    def run(self) -> bool:
        with ExitStack() as stack:
            results = self._open_results(stack)
            try:
                figures = self._run_rest(results, stack)
                if self._call.job.table:
                    write_table(self._call, self._rows, results.lines)
            except InputError:
                raise  # running again would not mend it
            except BaseException:
                if isinstance(results, Resumable) and results.has_begun and self._rows.is_file:
                    without = ", without --overwrite," * self._call.job.overwrite
                    say(f"not done: the same command{without} continues the job")
                raise
        if isinstance(results, Resumable) and results.state.first_version < VERSION:
            figures = f"an earlier release began this job, and its defaults are kept | {figures}"
        say(f"done: {results.tally} | {figures}")
        return results.tally.failed > 0

    def _run_rest(self, results: Stream | Resumable, stack: ExitStack) -> str:
        if (first := next(results.todo, None)) is None:
            results.write([])
            return "nothing was left to run"
        if results.kept:
            say(f"continuing after {counted(results.kept, 'row')}")
        if self._call.job.table:
            foresee_table(self._call, self._rows)
        # On a terminal, a bar would break into the records.
        is_hidden = self._call.command.output == "-" and sys.stdout.isatty()
        worker = self._start_worker(stack)
        if isinstance(results, Resumable):  # only now is it known where Ray's workers run
            results.state.settings.update(self._settings.dtypes(worker.device_type))
        start = time.perf_counter()
        records = worker.records(map(self._noted, chain([first], results.todo)))
        shown = with_bar(records, results.kept, self._total, lambda: worker.stats.generated_tokens)
        with closing(shown):
            results.write(records if is_hidden else shown)
        seed = self._call.sampling.seed or 0
        return summary(worker.stats, self._call, self._config, start, seed, self._has_plain_prompts)

    def _noted(self, row: InputRow) -> InputRow:
        self._has_plain_prompts |= isinstance(row.prompt, str) and not row.endpoint
        return row

    @cached_property
    def _revision(self) -> str:
        return self._config.target.revision()

    def _own_rows(self) -> Iterator[InputRow]:
        shard = self._call.job.rows
        return islice(self._rows, shard.start, None, shard.step)

    def _open_results(self, stack: ExitStack) -> Stream | Resumable:
        output = self._call.command.output
        if is_stream(output):
            out = stack.enter_context(open_stream(output))
            copy = stack.enter_context(TemporaryFile()) if self._call.job.table else None  # noqa: SIM115
            return Stream(out, self._own_rows, self._config.context, copy)
        if Path(output).suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".gz"):
            warn(f"{output} gets plain JSON Lines, whatever its name says; --table writes a table")
        call, settings = self._call, self._settings.stored()
        model, digest = str(call.engine.model), self._rows.sha256()
        state = JobState(False, model, self._revision, digest, call.input.limit, settings)
        stack.enter_context(naming(output))
        return Resumable(Path(output), state, self._settings, self._own_rows, call.job, stack)

    def _start_worker(self, stack: ExitStack) -> "Worker | Cluster":
        job = self._call.job
        if not job.ray:
            return Worker(self._config)
        stack.enter_context(ray_session(job.ray))
        from engine.batch.ray.cluster import Cluster

        pinned = {"revision": self._revision, "chat_date": self._config.date}
        return Cluster(self._call.engine.changed(pinned), job.workers)
