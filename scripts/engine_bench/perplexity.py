"""The suite that measures what int8 costs in quality."""

import math
import statistics

from bench import table

from engine import LLM, SamplingParams
from engine.errors import InputError, one_line
from engine_bench.contenders import OURS
from engine_bench.plan import Plan
from engine_bench.report import Verdict, judged, unmeasured

WINDOW = 512


def suite(plan: Plan) -> list[Verdict]:
    model = plan.small
    windows = spread_windows(plan.text, plan.text_tokens)
    scored = sum(len(window) - 1 for window in windows)
    caption = f"{model.name}: {scored:,} tokens, in windows spread over the text."
    table.begin(caption, "contender", "perplexity")
    figures = {}
    for name in ("ours", "ours-int8"):
        try:
            llm = LLM(model.folder, **{"device": "cpu"} | OURS[name] | plan.options)
            figures[name] = perplexity(llm, windows)
            table.line(name, f"{figures[name]:.3f}")
        except Exception as error:
            table.line(name, f"failed: {one_line(error)}")
    what, target = "perplexity: ours-int8 beside ours", "within 1%"
    if len(figures) < 2:
        return [unmeasured(what, target)]
    change = figures["ours-int8"] / figures["ours"] - 1
    return [judged(what, f"{change:+.2%}", target, abs(change) <= 0.01)]


def spread_windows(tokens: list[int], wanted: int) -> list[list[int]]:
    """About `wanted` tokens, in windows of one size that do not overlap."""
    size = min(WINDOW, wanted, len(tokens))
    count = min(wanted, len(tokens)) // size
    return [tokens[index * (len(tokens) // count) :][:size] for index in range(count)]


def perplexity(llm: LLM, windows: list[list[int]]) -> float:
    logprobs = []
    for result in llm.generate(windows, SamplingParams(max_tokens=0, prompt_logprobs=0)):
        if result.error or not result.prompt_logprobs:
            raise InputError(result.error)
        for token, position in zip(result.prompt_token_ids, result.prompt_logprobs, strict=True):
            if position is not None:
                logprobs.append(position[token].logprob)
    return math.exp(-statistics.fmean(logprobs))
