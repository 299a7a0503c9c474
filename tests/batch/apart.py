"""Runs the command in a process of its own, forked from one that has imported it already."""

import multiprocessing
import os
import resource
import runpy
import signal
import sys

from engine.batch import worker


def run_apart(arguments, folder, before_row=None, most_bytes=None):
    """Its exit code, its standard error, and the ids of the rows that it began.

    `before_row` is (count, number, seconds): once it has begun `count` rows and then used that much
    processor time, it gets that signal. So the moment does not depend on the machine's load.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["engine.cli.job", "transformers.models.llama.modeling_llama"])
    process = context.Process(
        target=_child, args=([*map(str, arguments)], folder, before_row, most_bytes)
    )
    process.start()
    process.join()
    begun = [int(each) for each in (folder / "begun").read_text().split()]
    return process.exitcode, (folder / "stderr").read_text(), begun


def _child(arguments, folder, before_row, most_bytes):
    os.dup2(os.open(folder / "stderr", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    log = os.open(folder / "begun", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    if most_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    count, number, seconds = before_row or (-1, 0, 0)
    request_for, begun = worker.request_for, 0

    def arm():
        if begun == count:
            # The default action of SIGPROF is to die at once, inside native code too.
            if number != signal.SIGPROF:
                signal.signal(signal.SIGPROF, lambda *_: os.kill(os.getpid(), number))
            signal.setitimer(signal.ITIMER_PROF, seconds)

    def logged(row, builder):
        nonlocal begun
        os.write(log, f"{row.id}\n".encode())
        begun += 1
        arm()
        return request_for(row, builder)

    worker.request_for = logged
    arm()
    sys.argv[1:] = arguments
    runpy.run_module("engine.generate", run_name="__main__")
