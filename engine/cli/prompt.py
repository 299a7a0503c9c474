"""--prompt: streams one text."""

import time
from collections import Counter

from engine.batch.input.row_maker import single_prompt
from engine.batch.input.source import read_prompt
from engine.cli.summary import summary
from engine.console import say
from engine.errors import InputError, warn
from engine.options.call import Call
from engine.options.sampling import SamplingParams
from engine.runtime.config import EngineConfig
from engine.runtime.engine import Engine
from engine.runtime.request import Request, RequestBuilder
from engine.system.streams import open_stream


def run(call: Call) -> bool:
    """True if it failed."""
    text = call.command.prompt or ""
    if text == "-":
        text = read_prompt(call.input.encoding)
    prompt, params = single_prompt(text, call), call.sampling
    config = EngineConfig(call.engine)
    config.check_call(call)
    _sound_request(config.request_builder(), prompt, params)  # before the wait for the weights
    if params.logprobs is not None or params.prompt_logprobs is not None:
        warn("logprobs are written only with --input")

    engine = Engine(config)
    request = _sound_request(engine.requests, prompt, params)
    start = time.perf_counter()
    with open_stream("-") as out:
        for piece in engine.pieces(request, between="\n---\n"):
            out.write(piece.encode())
            out.flush()
    # The line is ended here, so that standard output holds the text and nothing else.
    say()
    result = request.result()
    if result.error:
        say(f"error: {result.error}")
    ends = Counter(output.finish_reason for output in result.outputs if output.is_cut)
    causes = {"length": f"cut by {request.limit.name}", "repetition": "cut in a loop"}
    figures = summary(engine.stats, call, config, start, request.seed, isinstance(prompt, str))
    say(" | ".join([*(f"{count} {causes[end]}" for end, count in ends.items()), figures]))
    return result.error is not None


def _sound_request(builder: RequestBuilder, prompt: object, params: SamplingParams) -> Request:
    request = builder.build(prompt, params)
    if request.refusal:
        raise InputError(request.refusal)
    return request
