import re
from dataclasses import dataclass

from engine.options.declare import Options, option
from engine.options.kinds import Kind, boolean, integer, text


def _shard(value: object) -> str | None:
    index, count = map(int, re.findall(r"\A([0-9]{1,9})/([0-9]{1,9})\Z", str(value))[0])
    return f"{index}/{count}" if index < count else None


_SHARD = Kind(str, "I/N", "I/N with I from 0 to N - 1, such as 0/4", _shard)


@dataclass(frozen=True, kw_only=True)
class JobOptions(Options):
    """How the rows of an input are run."""

    table: str | None = option(
        None,
        text("FILE"),
        "when the job is done, write its rows and outputs to this .csv or .parquet",
    )
    dry_run: bool = option(
        False, boolean(), "count rows and tokens, list bad rows and show a prompt; load no weights"
    )
    overwrite: bool = option(False, boolean(), "start again, and replace whatever --output holds")
    retry_errors: bool = option(False, boolean(), "run the rows that failed in --output again")
    shard: str = option("0/1", _SHARD, "run only every Nth row, from row I, counted from 0")
    ray: str | None = option(
        None, text("ADDRESS"), "run on Ray: local, auto (this machine's cluster) or HOST:PORT"
    )
    workers: int | None = option(
        None, integer(1), "engines on Ray; if unset, one for each GPU, or else for each machine"
    )

    @property
    def rows(self) -> slice:
        """Which of the input's rows are this shard's."""
        index, count = map(int, self.shard.split("/"))
        return slice(index, None, count)
