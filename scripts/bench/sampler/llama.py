"""llama.cpp's sampler, through its C API. Importing this needs the `bench` extra.

Its time covers filling a row's token array and applying the row's chain. The loop over rows is
native, so it pays for one call from Python, as we do. Three things are in its favour: all rows
share one token array, which stays in the cache; 16-bit logits are widened beforehand; and it does
not accept the drawn token, so that the history stays as it is.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import llama_cpp
import torch
from torch import Tensor

from bench.common.llama_rows import compile_row_loop
from bench.sampler.case import Case
from engine.sampling import SamplingParams


def sampler(case: Case) -> Callable[[], Tensor]:
    sample_rows = compile_row_loop().sample_rows
    logits = case.logits.float().contiguous()
    rows, vocab_size = logits.shape
    chains = (ctypes.c_void_p * rows)()
    for row, params in enumerate(case.params):
        chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        weakref.finalize(chains, llama_cpp.llama_sampler_free, chain)
        for link in _links(params, vocab_size, case.history.shape[1]):
            llama_cpp.llama_sampler_chain_add(chain, link)
        for token_id in case.history[row].tolist():
            llama_cpp.llama_sampler_accept(chain, token_id)
        chains[row] = ctypes.cast(chain, ctypes.c_void_p)

    apply = llama_cpp.llama_sampler_apply
    scratch = (llama_cpp.llama_token_data * vocab_size)()
    token_ids = torch.empty(rows, dtype=torch.int64)

    def draw() -> Tensor:
        source, target = ctypes.c_void_p(logits.data_ptr()), ctypes.c_void_p(token_ids.data_ptr())
        sample_rows(apply, chains, source, rows, vocab_size, scratch, target)
        return token_ids

    return draw


def _links(params: SamplingParams, vocab_size: int, history_length: int) -> Iterator[Any]:
    """Only the samplers that these settings need, in the cheapest order that means the same."""
    if params.has_penalty:
        penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        yield llama_cpp.llama_sampler_init_penalties(vocab_size, history_length, *penalties)
    if params.temperature == 0:
        yield llama_cpp.llama_sampler_init_greedy()
        return
    if params.top_k:  # first, so that the temperature divides k logits and not all
        yield llama_cpp.llama_sampler_init_top_k(params.top_k)
    if params.temperature != 1:
        yield llama_cpp.llama_sampler_init_temp(params.temperature)
    if params.top_p < 1:
        yield llama_cpp.llama_sampler_init_top_p(params.top_p, 1)
    if params.min_p:
        yield llama_cpp.llama_sampler_init_min_p(params.min_p, 1)
    yield llama_cpp.llama_sampler_init_dist(params.seed or 0)
