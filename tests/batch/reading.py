"""Reads rows with no model."""

import os
import threading

from engine.batch.input.rows import RowReader
from engine.options.call import Call


def open_rows(path, **options):
    return RowReader(Call.pick(options | {"input": path}))


def piped(path, content):
    """Makes `path` a pipe that holds `content`."""

    def write():
        with open(path, "wb", buffering=0) as pipe:
            try:
                pipe.write(content[:1])  # less than a BOM or gzip's mark
                pipe.write(content[1:])
            except BrokenPipeError:
                pass

    os.mkfifo(path)
    threading.Thread(target=write, daemon=True).start()
    return path


def meaning(rows):
    """All but where each row stood."""
    return [(row.id, row.prompt, row.params, row.extra, row.error) for row in rows]


def prompts(rows):
    return [row.error or row.prompt for row in rows]
