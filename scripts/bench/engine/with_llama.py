"""llama.cpp, through its C API. Importing this needs the `bench` extra, and loads no torch.

A step is one `llama_decode` for all sequences, and one native call that draws for all of them.
"""

import ctypes
import logging
import weakref
from functools import cached_property
from typing import Any

import llama_cpp
import numpy

from bench.common.llama_rows import compile_row_loop
from bench.engine.job import TEMPERATURE, TOP_P, Answer, Job
from bench.engine.llama_settings import Setting


def load(model: str, threads: int, rows: int, length: int, mmap: bool = False) -> "Llama":
    return Llama(Weights(model, mmap), threads, rows, length, Setting())


class Weights:
    """A loaded file, which the contexts of all settings share."""

    def __init__(self, model: str, mmap: bool) -> None:
        silence()
        llama_cpp.llama_backend_init()
        params = llama_cpp.llama_model_default_params()
        params.use_extra_bufts = True  # repacks quantized weights for its fastest kernels
        params.load_mode = getattr(llama_cpp, f"LLAMA_LOAD_MODE_{'MMAP' if mmap else 'NONE'}")
        self.handle = llama_cpp.llama_model_load_from_file(model.encode(), params)
        if not self.handle:
            raise RuntimeError(f"llama.cpp cannot read {model}")
        weakref.finalize(self, llama_cpp.llama_model_free, self.handle)
        vocab = llama_cpp.llama_model_get_vocab(self.handle)
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(vocab)

    @cached_property
    def sample_rows(self) -> Any:
        """Compiled when a batch first needs it, so that a cold start does not pay for that."""
        return compile_row_loop().sample_rows_on_threads


class Llama:
    """A context for up to `rows` sequences of `length` tokens each."""

    def __init__(
        self, weights: Weights, threads: int, rows: int, length: int, setting: Setting
    ) -> None:
        self._weights, self._threads, self._room = weights, threads, (rows, length)
        params = llama_cpp.llama_context_default_params()
        params.n_seq_max = rows
        params.n_ctx = params.n_batch = rows * length
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(setting.flash_attention)
        params.type_k = params.type_v = getattr(llama_cpp, f"GGML_TYPE_{setting.cache}")
        params.n_ubatch = setting.ubatch
        params.kv_unified = setting.unified
        params.no_perf = True
        self._context = llama_cpp.llama_init_from_model(weights.handle, params)
        self._batch = llama_cpp.llama_batch_init(rows * length, 0, 1)
        weakref.finalize(self, _free, self._batch, self._context, weights)
        if not self._context:
            raise RuntimeError(f"llama.cpp has no room for {rows} sequences of {length} tokens")
        self._token, self._position, self._wants_logits = (
            numpy.ctypeslib.as_array(field, (rows * length,))
            for field in (self._batch.token, self._batch.pos, self._batch.logits)
        )
        self._scratch = (llama_cpp.llama_token_data * (threads * weights.vocab_size))()
        self._last_prompts: list[list[int]] = []

    def using(self, setting: Setting) -> "Llama":
        return Llama(self._weights, self._threads, *self._room, setting)

    def __call__(self, job: Job) -> Answer:
        rows = len(job.prompts)
        links = [_chain(job.greedy, seed) for seed in job.seeds]
        chains = (ctypes.c_void_p * rows)(*(ctypes.cast(each, ctypes.c_void_p) for each in links))
        drawn = numpy.empty((job.new_tokens, rows), numpy.int64)
        if job.cached and job.prompts == self._last_prompts:
            self._start(job.prompts, kept=[len(prompt) - 1 for prompt in job.prompts])
        else:
            self._start(job.prompts, kept=[0] * rows)
        self._step(chains, drawn[0])
        self._fill([[0]] * rows, starts=[len(prompt) - 1 for prompt in job.prompts])
        for step in range(1, job.new_tokens):
            self._token[:rows] = drawn[step - 1]
            self._position[:rows] += 1
            self._step(chains, drawn[step])
        for chain in links:
            llama_cpp.llama_sampler_free(chain)
        return Answer(drawn.T.tolist())

    def logprobs(self, tokens: list[int]) -> list[float]:
        """Of each token but the first, given those before it."""
        self._start([tokens], kept=[0])
        self._wants_logits[: len(tokens)] = 1
        self._decode()
        shape = len(tokens), self._weights.vocab_size
        logits = numpy.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)
        return [
            float(row[token] - row.max() - numpy.log(numpy.exp(row - row.max()).sum()))
            for row, token in zip(logits, tokens[1:], strict=False)
        ]

    def _start(self, prompts: list[list[int]], kept: list[int]) -> None:
        """The cache keeps so many tokens of each prompt, and the batch holds the rest."""
        memory = llama_cpp.llama_get_memory(self._context)
        if not any(kept):
            llama_cpp.llama_memory_clear(memory, False)
        for row, count in enumerate(kept):
            llama_cpp.llama_memory_seq_rm(memory, row, count, -1)
        self._fill([each[count:] for each, count in zip(prompts, kept, strict=True)], starts=kept)
        self._last_prompts = prompts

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

    def _decode(self) -> None:
        if status := llama_cpp.llama_decode(self._context, self._batch):
            raise RuntimeError(f"llama_decode returned {status}")

    def _step(self, chains: Any, drawn: Any) -> None:
        self._decode()
        if len(drawn) == 1:
            chain = ctypes.cast(chains[0], llama_cpp.llama_sampler_p_ctypes)
            drawn[0] = llama_cpp.llama_sampler_sample(chain, self._context, -1)
            return
        self._weights.sample_rows(
            llama_cpp.llama_sampler_apply,
            chains,
            llama_cpp.llama_get_logits(self._context),
            len(drawn),
            self._weights.vocab_size,
            self._scratch,
            ctypes.c_void_p(drawn.ctypes.data),
            self._threads,
        )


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


def _free(batch: Any, context: Any, weights: Weights) -> None:
    """Holding the weights until now keeps them from being freed before their context."""
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
