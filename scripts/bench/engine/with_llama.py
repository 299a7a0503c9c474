"""llama.cpp, through its C API. Importing this needs the `bench` extra, and loads no torch.

A step is one `llama_decode` for all sequences, and one native call that draws for all of them.
"""

import ctypes
import logging
import weakref
from typing import Any

import llama_cpp
import numpy

from bench.common.llama_rows import compile_row_loop
from bench.engine.job import TEMPERATURE, TOP_P, Answer, Job


class Llama:
    """A context for up to `rows` sequences of `length` tokens each."""

    def __init__(
        self, model: str, threads: int, rows: int, length: int, flash_attention: bool
    ) -> None:
        silence()
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        weights = llama_cpp.llama_model_load_from_file(model.encode(), defaults)
        if not weights:
            raise RuntimeError(f"llama.cpp cannot read {model}")
        params = llama_cpp.llama_context_default_params()
        params.n_seq_max = rows
        params.n_ctx = params.n_batch = rows * length
        params.n_threads = params.n_threads_batch = self._threads = threads
        params.flash_attn_type = int(flash_attention)
        params.no_perf = True
        self._context = llama_cpp.llama_init_from_model(weights, params)
        self._batch = llama_cpp.llama_batch_init(rows * length, 0, 1)
        weakref.finalize(self, _free, self._batch, self._context, weights)
        if not self._context:
            raise RuntimeError(f"llama.cpp has no room for {rows} sequences of {length} tokens")
        self._token, self._position, self._wants_logits = (
            numpy.ctypeslib.as_array(field, (rows * length,))
            for field in (self._batch.token, self._batch.pos, self._batch.logits)
        )
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(weights))
        self._scratch = (llama_cpp.llama_token_data * (threads * self._vocab_size))()
        self._sample = compile_row_loop().sample_rows_on_threads

    def __call__(self, job: Job) -> Answer:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        rows = len(job.prompts)
        links = [_chain(job.greedy, seed) for seed in job.seeds]
        chains = (ctypes.c_void_p * rows)(*(ctypes.cast(each, ctypes.c_void_p) for each in links))
        drawn = numpy.empty((job.new_tokens, rows), numpy.int64)
        self._fill(job.prompts, starts=[0] * rows)
        self._step(chains, drawn[0])
        self._fill([[0]] * rows, starts=[len(prompt) - 1 for prompt in job.prompts])
        for step in range(1, job.new_tokens):
            self._token[:rows] = drawn[step - 1]
            self._position[:rows] += 1
            self._step(chains, drawn[step])
        for chain in links:
            llama_cpp.llama_sampler_free(chain)
        return Answer(drawn.T.tolist())

    def _fill(self, sequences: list[list[int]], starts: list[int]) -> None:
        """The batch holds these tokens, and asks for logits after the last of each sequence."""
        counts, owners, end = self._batch.n_seq_id, self._batch.seq_id, 0
        for row, (tokens, start) in enumerate(zip(sequences, starts, strict=True)):
            begin, end = end, end + len(tokens)
            self._token[begin:end] = tokens
            self._position[begin:end] = range(start, start + len(tokens))
            self._wants_logits[begin:end] = [0] * (len(tokens) - 1) + [1]
            for index in range(begin, end):
                counts[index], owners[index][0] = 1, row
        self._batch.n_tokens = end

    def _step(self, chains: Any, drawn: Any) -> None:
        if status := llama_cpp.llama_decode(self._context, self._batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self._sample(
            llama_cpp.llama_sampler_apply,
            chains,
            llama_cpp.llama_get_logits(self._context),
            len(drawn),
            self._vocab_size,
            self._scratch,
            ctypes.c_void_p(drawn.ctypes.data),
            self._threads,
        )


load = Llama


def silence() -> None:
    """The binding's logger takes llama.cpp's levels for others, and prints warnings as errors."""
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)


def _chain(greedy: bool, seed: int) -> Any:
    """Only the samplers that the settings need."""
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    if greedy:
        llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_greedy())
    else:
        llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_temp(TEMPERATURE))
        llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_top_p(TOP_P, 1))
        llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_dist(seed))
    return chain


def _free(batch: Any, context: Any, weights: Any) -> None:
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(weights)
