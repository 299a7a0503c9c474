"""The engine's soak: a few engines live through many rounds, each with every kind of trouble."""

import random
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import psutil
from tqdm import tqdm

from engine.options.seeds import sample_key
from engine.spec_decode.suffix import SuffixProposer
from engine.spec_decode.suffix_index import SuffixIndex
from tests import families, tiny
from tests.soak.requests import CONTEXT, POISON, random_requests
from tests.soak.saboteur import Saboteur

# A family, the options that may change a result, and those that may not.
SETUPS = [
    ("llama", {"kv_cache_tokens": 160}, {"draft": "model", "draft_tokens": 4}),
    ("gpt2", {"kv_cache_tokens": 320}, {"draft": "self", "draft_tokens": 3}),
    ("qwen3", {"kv_cache_tokens": 240}, {"draft": "ngram", "draft_tokens": 5}),
    ("mistral", {"kv_cache_tokens": 112}, {"draft": "auto", "max_batch_size": 5}),
    ("llama", {"quantize": "int8"}, {"draft": "model", "max_batch_size": 8}),
    (
        "gpt2",
        {"kv_cache_tokens": 400},
        {"draft": "model", "draft_tokens": 7, "prefix_cache": False},
    ),
    ("qwen3_5_moe", {"kv_cache_tokens": 240}, {"draft": "model", "draft_tokens": 4}),
    ("gpt_oss", {"kv_cache_tokens": 208}, {"draft": "model", "draft_tokens": 3}),
    ("lfm2", {"kv_cache_tokens": 160}, {"draft": "self", "draft_tokens": 3, "max_batch_size": 6}),
]
TOKENS, GROWTH = "tokens generated", "kB that the memory's peak grew after the first fifth"
MOST_GROWTH = 16_000  # kB: 20 bytes for each later token of a million


def soak(folder, seed, tokens, setups=SETUPS):
    """What it did, in counts. A broken promise raises AssertionError."""
    counts, memory, process = Counter(), [], psutil.Process()
    rigs = [Rig(folder / str(number), *each, counts) for number, each in enumerate(setups)]
    with warnings.catch_warnings(), tqdm(total=tokens, unit="token", disable=None) as bar:
        warnings.filterwarnings("ignore", "the cpu sampler returned")
        while counts[TOKENS] < tokens:
            number = counts["rounds"]
            try:
                rigs[number % len(rigs)].round(f"{seed} {number}")
            except Exception as error:
                error.add_note(f"in round {number} of seed {seed}")
                raise
            counts["rounds"] += 1
            held = process.memory_info()  # the system drops files' pages, which would hide a leak
            memory.append((held.rss - held.shared) // 1000)
            bar.update(counts[TOKENS] - bar.n)
    counts["illegal ids stopped by the gate"] = sum(rig.llm.stats.illegal_ids for rig in rigs)
    counts["drafted tokens"] = sum(rig.llm.stats.drafted_tokens for rig in rigs)
    counts["tokens from the prefix cache"] = sum(rig.llm.stats.reused_tokens for rig in rigs)
    counts["kB of memory at the peak"] = max(memory)
    counts[GROWTH] = max(memory) - max(memory[: max(len(rigs), len(memory) // 5)])
    assert counts[GROWTH] <= MOST_GROWTH, f"the memory grew: {counts}"
    return dict(sorted(counts.items()))


def _fill_decoded_texts(vocabulary):
    """That cache is bounded, but fills so slowly that its 4 MB would look like a leak. Its table
    grows once more when old entries have given way."""
    for number in range(2 * vocabulary._remembered.cache_info().maxsize):
        vocabulary.decode(list(divmod(number, tiny.VOCAB_SIZE)))


class Rig:
    """An engine that is sabotaged, beside one that runs each request alone and in peace."""

    def __init__(self, folder, family, shared, own, counts):
        def network():
            window = {"sliding_window": 24} if family == "mistral" else {}
            model = families.model if family in families.FAMILIES else tiny.model
            untied = model(family, tie_word_embeddings=False, **window)
            return tiny.with_nan_embedding(untied, POISON)

        target = tiny.save(network(), folder / "target", tiny.byte_tokenizer())
        if own.get("draft") == "model":
            own = own | {"draft": tiny.save(tiny.blurred(network(), 0.02), folder / "draft")}
        shared = shared | {"max_model_len": CONTEXT}
        self.llm = tiny.load(target, **shared, **own)
        self._alone = tiny.load(target, **shared, max_batch_size=1, prefix_cache=False)
        for proposer in self.llm._engine.loop.drafter.proposers:
            if isinstance(proposer, SuffixProposer):  # so small that it is soon full, and wraps
                proposer._index = SuffixIndex(4096)
        self._saboteur, self._counts = Saboteur(self.llm, counts), counts
        self._count_preemptions()
        for llm in (self.llm, self._alone):
            _fill_decoded_texts(llm._engine.requests.vocabulary)

    def round(self, name):
        rng = random.Random(name)
        requests = random_requests(rng, rng.choice([2, 8, 16, 30]))
        streamed = [(prompt, replace(params, n=1)) for prompt, params in requests[:3]]
        streamed = [(prompt, replace(params, seed=params.seed + 1)) for prompt, params in streamed]
        with self._saboteur.at_work(random.Random(f"faults {name}")):
            streams = [Stream(self.llm, *each, pieces=rng.randrange(6)) for each in streamed]
            if rng.random() < 0.3:
                with suppress(KeyboardInterrupt), self._saboteur.interrupting():
                    self.llm.generate(*zip(*requests, strict=True))
            results = self.llm.generate(*zip(*requests, strict=True))
            for stream in streams:
                stream.read_on() if rng.random() < 0.5 else stream.cancel()

        for request, result in zip(requests, results, strict=True):
            self._check_result(result, *request)
        for request, stream in zip(streamed, streams, strict=True):
            self._check_stream(stream, *request)
        self._check_blocks()

    def _is_victim(self, result, sample):
        return sample_key(result.seed, result.prompt_token_ids, sample) in self._saboteur.victims

    def _check_result(self, result, prompt, params):
        (alone,) = self._alone.generate([prompt], params)
        for sample, (ours, expected) in enumerate(zip(result.outputs, alone.outputs, strict=True)):
            self._counts[TOKENS] += len(ours.token_ids)
            if replace(ours, drafted_tokens=0, accepted_tokens=0) != expected:
                assert self._is_victim(result, sample), f"a healthy sample changed: {params}"
                # The result names the cause of its first sample that failed.
                is_first = all(each.finish_reason != "error" for each in result.outputs[:sample])
                assert ours.finish_reason == "error"
                assert "BAD_LOGITS" in result.error or not is_first
                assert ours.token_ids == expected.token_ids[: len(ours.token_ids)]
                self._counts["samples that failed on their spoiled logits"] += 1
            elif ours.finish_reason == "error":
                self._counts["samples that failed, as they do alone"] += 1
            else:
                self._counts["healthy samples, all as they are alone"] += 1
        if not any(self._is_victim(result, sample) for sample in range(params.n)):
            assert replace(result, outputs=[]) == replace(alone, outputs=[])

    def _check_stream(self, stream, prompt, params):
        (alone,) = self._alone.generate([prompt], params)
        text = alone.outputs[0].text
        if self._is_victim(alone, 0) and "BAD_LOGITS" in (stream.error or ""):
            assert text.startswith(stream.text.rstrip("\ufffd")) or params.stop, params
        elif stream.is_cancelled:
            assert text.startswith(stream.text), f"a stream changed: {params}"
        else:
            assert (stream.text, stream.error) == (text, alone.error), f"a stream changed: {params}"
        self._counts["streams cancelled" if stream.is_cancelled else "streams read to the end"] += 1

    def _check_blocks(self):
        manager = self.llm._engine.loop.block_manager
        for pool in manager.pools:
            assert not manager.tables and not pool.holders, "a cache block is still held"
            unused = sorted(block - pool._first for block in (*pool._free, *pool._idle))
            assert unused == [*range(pool.touched)], "a block was lost"

    def _count_preemptions(self):
        pool = self.llm._engine.loop.block_manager
        reserve = pool.reserve

        def counting(*asked):
            self._counts["times that the cache was full"] += not (fits := reserve(*asked))
            return fits

        pool.reserve = counting


class Stream:
    """One that pauses after some pieces."""

    def __init__(self, llm, prompt, params, pieces):
        self.text, self.error, self.is_cancelled = "", None, False
        self._pieces = llm.stream(prompt, params)
        self.read_on(pieces)

    def read_on(self, pieces=CONTEXT + 1):
        try:
            for _, piece in zip(range(pieces), self._pieces, strict=False):
                self.text += piece
        except ValueError as error:
            self.error = str(error)

    def cancel(self):
        self._pieces, self.is_cancelled = None, True
