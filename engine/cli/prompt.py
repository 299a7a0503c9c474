"""--prompt: streams one text."""

import sys
import time
from collections import Counter

from engine.batch.input.row_maker import single_prompt
from engine.cli.summary import summary
from engine.console import printable, say
from engine.errors import InputError, warn
from engine.options.call import Call
from engine.options.sampling import SamplingParams
from engine.runtime.config import EngineConfig
from engine.runtime.engine import Engine
from engine.runtime.request import Request
from engine.runtime.request_builder import RequestBuilder
from engine.system.streams import open_stream

_DIM, _PLAIN = "\x1b[2m", "\x1b[22m"


def run(call: Call, text: str) -> bool:
    """True if it failed."""
    prompt, params = single_prompt(text, call), call.sampling
    config = EngineConfig(call.engine)
    config.check_call(call)
    _sound_request(config.request_builder(), prompt, params)  # before the wait for the weights
    if params.logprobs is not None or params.prompt_logprobs is not None:
        warn("logprobs are written only with --input")

    engine, thought = Engine(config), ThoughtPrinter()
    request = _sound_request(engine.requests, prompt, params)
    start = time.perf_counter()
    with open_stream("-") as out:
        for piece in engine.pieces(request, "\n---\n", thought):
            thought.end()
            out.write(piece.encode())
            out.flush()
    # The line is ended here, so that standard output holds the text and nothing else.
    say()
    report(request)
    figures = summary(engine.stats, call, config, start, request.seed, isinstance(prompt, str))
    say(" | ".join([*cuts(request), figures]))
    return request.result().error is not None


class ThoughtPrinter:
    """Writes a thought to standard error, and dims it on a terminal."""

    _is_open = False

    def __call__(self, piece: str) -> None:
        before, after = (_DIM, _PLAIN) if sys.stderr.isatty() else ("", "")
        print(f"{before}{printable(piece)}{after}", end="", file=sys.stderr, flush=True)
        self._is_open = True

    def end(self) -> None:
        if self._is_open:
            self._is_open = False
            say("\n")


def report(request: Request) -> None:
    """What its texts do not show: the labels' shares, and an error."""
    result = request.result()
    for shares in (output.label_probs for output in result.outputs if output.label_probs):
        ranked = sorted(shares.items(), key=lambda each: -each[1])
        say(", ".join(f"{printable(label)} {share:.3f}" for label, share in ranked))
    if result.error:
        say(f"error: {result.error}")


def cuts(request: Request) -> list[str]:
    ends = Counter(output.finish_reason for output in request.result().outputs if output.is_cut)
    causes = {"length": f"cut by {request.limit.name}", "repetition": "cut in a loop"}
    return [f"{count} {causes[end]}" for end, count in ends.items()]


def _sound_request(builder: RequestBuilder, prompt: object, params: SamplingParams) -> Request:
    request = builder.build(prompt, params)
    if request.refusal:
        raise InputError(request.refusal)
    return request
