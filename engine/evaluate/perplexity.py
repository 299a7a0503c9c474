"""A text's perplexity, in windows that overlap."""

import json
from collections.abc import Iterator
from functools import partial

from tqdm import tqdm

from engine.console import say
from engine.errors import InputError
from engine.evaluate.scoring import Passage, perplexity_of, scores
from engine.evaluate.text import Text
from engine.options.engine import EngineOptions
from engine.options.evaluate import PerplexityOptions
from engine.runtime.config import EngineConfig
from engine.runtime.engine import Engine
from engine.system.streams import write_line


def run(text: Text, options: PerplexityOptions, engine_options: EngineOptions) -> int:
    config = EngineConfig(engine_options.changed({"draft": "none"}))
    context, stride = config.context, options.stride or max(1, config.context // 2)
    if stride > context:
        raise InputError(f"stride is {stride}, which would skip tokens: the context is {context}")
    if (tokenizer := config.target.tokenizer) is None:
        raise InputError("the model has no tokenizer, so it cannot read a text")
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    token_ids = text.tokens(encode, options.limit)
    if len(token_ids) < 2:
        raise InputError(f"{text.name}: it takes two tokens to score one, and it has fewer")
    if (cache := config.request_builder().capacity.cache_tokens) < min(context, len(token_ids) - 1):
        raise InputError(
            f"a window of {context} tokens does not fit the cache of {cache}; "
            "lower max_model_len or raise kv_cache_tokens"
        )

    engine, logprob, tokens = Engine(config), 0.0, 0
    with tqdm(total=len(token_ids) - 1, unit="token", disable=None) as bar:
        for score in scores(engine, windows(token_ids, context, stride)):
            logprob, tokens = logprob + score.logprob, tokens + score.tokens
            bar.update(score.tokens)
    value = perplexity_of(logprob, tokens)
    if options.json:
        write_line(json.dumps({"perplexity": value, "tokens": tokens}))
    else:
        write_line(f"perplexity {value:.4f} over {tokens:,} tokens")
    how = f"quantize {config.options.quantize} | model {engine.stats.model_backend}"
    say(f"context {context} | stride {stride} | {how}")
    return 0


def windows(token_ids: list[int], context: int, stride: int) -> Iterator[Passage]:
    """Each scores the tokens that no earlier one did.

    Where windows do not overlap, each also scores the next one's first token.
    """
    start, done = 0, 1
    while done < len(token_ids):
        end = min(len(token_ids), start + max(context, stride + 1))
        yield Passage(token_ids[start:end], end - done)
        start, done = start + stride, end
