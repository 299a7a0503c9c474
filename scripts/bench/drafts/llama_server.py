"""llama.cpp's speculative decoding. Of its programs, only the server can sample its drafts."""

import http.client
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from bench.engine.job import TEMPERATURE, TOP_P, Answer, Generate, Job
from engine.errors import InputError

HOST, CONTEXT = "127.0.0.1", 2048


class Setting(NamedTuple):
    tokens: int  # the most in a draft
    p_min: float = 0  # a draft ends at a token that is less likely
    sampling: str = "probabilistic"  # or "greedy"
    flash_attention: str = "on"

    def __str__(self) -> str:
        return (
            f"up to {self.tokens} {self.sampling} tokens, p-min {self.p_min:g}, "
            f"flash attention {self.flash_attention}"
        )


@dataclass(frozen=True)
class Server:
    program: Path
    target: Path
    draft: Path
    threads: int

    @contextmanager
    def running(self, setting: Setting) -> Iterator[Generate]:
        with socket.create_server((HOST, 0)) as free:
            port = free.getsockname()[1]
        flags = {"host": HOST, "port": port, "model": self.target, "threads": self.threads}
        flags |= {"ctx-size": CONTEXT, "parallel": 1, "cache-ram": 0}
        flags |= {"flash-attn": setting.flash_attention, "spec-type": "draft-simple"}
        flags |= {"spec-draft-model": self.draft, "spec-draft-sampling": setting.sampling}
        flags |= {"spec-draft-n-max": setting.tokens, "spec-draft-p-min": setting.p_min}
        words = [str(word) for name, value in flags.items() for word in (f"--{name}", value)]
        with (
            tempfile.TemporaryFile("w+", errors="replace") as log,
            subprocess.Popen([self.program, *words], stdout=log, stderr=log) as process,
        ):
            try:
                while process.poll() is None and not _is_ready(port):
                    time.sleep(0.1)
                if process.poll() is not None:
                    log.seek(0)
                    raise InputError(f"{self.program} ended at its start: {log.read()[-500:]}")
                yield partial(_generate, port)
            finally:
                process.kill()


def _is_ready(port: int) -> bool:
    with suppress(OSError):
        return bool(_ask(port, "GET", "/health").get("status") == "ok")
    return False


def _generate(port: int, job: Job) -> Answer:
    (prompt,), (seed,) = job.prompts, job.seeds
    body = {"prompt": prompt, "n_predict": job.new_tokens, "seed": seed, "ignore_eos": True}
    body |= {"temperature": 0 if job.greedy else TEMPERATURE, "top_p": TOP_P, "top_k": 0}
    body |= {"samplers": ["temperature", "top_p"], "cache_prompt": False, "return_tokens": True}
    reply = _ask(port, "POST", "/completion", json.dumps(body))
    if "error" in reply:
        raise InputError(f"llama.cpp's server: {reply['error']}")
    counts = (reply["timings"].get(name, 0) for name in ("draft_n", "draft_n_accepted"))
    return Answer([reply["tokens"]], *counts)


def _ask(port: int, method: str, path: str, body: str | None = None) -> Any:
    connection = http.client.HTTPConnection(HOST, port)
    try:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        return json.load(connection.getresponse())
    finally:
        connection.close()
