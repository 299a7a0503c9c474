"""One LLM among threads, and what becomes of its memory."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from engine import SamplingParams
from engine.structured.token_table import TokenTable
from tests import tiny

DRAFTS = [{}, {"draft": "self"}, {"draft": "ngram"}, {"model_backend": "reference"}]
LONG = SamplingParams(seed=1, max_tokens=60, ignore_eos=True)


def work(llm, number):
    params = SamplingParams(seed=number, max_tokens=40, ignore_eos=True, repetition_penalty=1.3)
    prompt = f"A start that all of them share, and then {number}"
    if number % 3 == 0:
        return "".join(llm.stream(prompt, params))
    if number % 3 == 1:
        return next(llm.stream(prompt, params))[0]  # and the rest is abandoned
    return tiny.essence(llm.generate([prompt, [number + 3]], params))


def test_threads_get_what_each_would_get_alone(target, draft, plain):
    llm = tiny.load(target, draft=draft, draft_tokens=3, kv_cache_tokens=128)
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(partial(work, llm), range(24)))
    finally:
        sys.setswitchinterval(before)
    assert together == [work(plain, number) for number in range(24)]
    assert not llm._engine.loop.block_manager.tables


def test_a_paused_stream_holds_up_no_other_thread_and_may_change_threads(plain):
    stream = plain.stream("Hi", LONG)
    first = next(stream)
    with ThreadPoolExecutor(1) as pool:
        (result,) = pool.submit(plain.generate, "Hi", LONG).result(timeout=60)
        rest = pool.submit("".join, stream).result(timeout=60)
    assert first + rest == result.outputs[0].text


def watch(llm):
    runner = tiny.runner_of(llm)
    return [weakref.ref(runner.model), weakref.ref(runner.kv_cache)]


@pytest.mark.parametrize("options", DRAFTS, ids=str)
def test_the_last_reference_takes_the_weights_and_the_cache_with_it(target, options):
    llm = tiny.load(target, **options)
    llm.generate("Hi", SamplingParams(logprobs=1, regex="a+"))
    held = watch(llm)
    gc.disable()
    try:
        del llm
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("options", DRAFTS, ids=str)
def test_closing_frees_them_under_an_open_stream_and_later_calls_are_refused(target, options):
    with tiny.load(target, **options) as llm:
        begun, unread, held = llm.stream("Hi", LONG), llm.stream("Ho", LONG), watch(llm)
        next(begun)
        with pytest.raises(ValueError, match="outside 0 to") as kept:
            list(llm.stream([-1]))
    assert kept.value.__traceback__
    assert [each() for each in held] == [None, None]
    for call in (
        begun.__next__,
        unread.__next__,
        partial(llm.generate, "Hi"),
        partial(llm.stream, "Hi"),
    ):
        with pytest.raises(ValueError, match="this LLM is closed"):
            call()
    llm.close()
    assert llm.stats.generated_tokens > 0


def test_a_grammars_copy_of_the_vocabulary_is_freed_too():
    table = weakref.ref(TokenTable(tiny.byte_tokenizer(), tiny.VOCAB_SIZE))
    assert table() is None
