"""The small file beside the results, which says whose they are. docs/jobs.md gives its format."""

import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from engine.errors import InputError

FORMAT, VERSION = "tokenrace job", 2


def companions(output: Path) -> tuple[Path, Path]:
    """The job's state, and the next version of the results while rows are run again."""
    return Path(f"{output}.job"), Path(f"{output}.job.retry")


@dataclass(frozen=True)
class JobState:
    complete: bool
    model: str  # for people: the revision is what must match
    model_revision: str
    input_sha256: str | None  # None for a pipe
    limit: int | None
    settings: dict[str, Any]
    first_version: int = VERSION  # of the state with which the job began
    redoes_cut_rows: bool = False  # max_tokens has grown, and cut records are still the old ones

    @classmethod
    def read(cls, path: Path) -> Self | None:
        if not path.exists():
            return None
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] == FORMAT and stored["version"] > VERSION:
                raise InputError(f"{path} is from a later Tokenrace, so upgrade to continue it")
            if stored["version"] == 1:  # a setting that it lacks reads as unset
                stored |= {"first_version": 1, "redoes_cut_rows": False}
            state = cls(**{each.name: stored[each.name] for each in fields(cls)})
            if isinstance(state.settings, dict) and isinstance(state.limit, int | None):
                return state
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        raise InputError(f"{path} is damaged, or is not a job's state")

    def write(self, path: Path) -> None:
        """A kill at any moment leaves the old state or the new one."""
        text = json.dumps({"format": FORMAT, "version": VERSION} | asdict(self), indent=1)
        new = path.with_name(path.name + ".new")
        with new.open("w") as file:
            print(text, file=file, flush=True)
            os.fsync(file.fileno())
        new.replace(path)
