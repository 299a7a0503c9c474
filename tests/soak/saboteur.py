"""Makes an engine's sampler, models and caller misbehave, and watches what its embeddings see."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from engine.sampling import Status, cpu
from tests import tiny

_GARBAGE = [-1, tiny.VOCAB_SIZE, 1057103872, -1062346752, 2**40]


class Saboteur:
    def __init__(self, llm, counts: Counter):
        self.victims = set()  # the keys of the samples whose own logits it has spoiled
        self._counts, self._rng, self._may_interrupt = counts, None, False
        loop = llm._engine.loop
        step = loop.decode_step

        def run(batch):
            self._batch = batch
            return step.run(batch)

        self._watch(tiny.runner_of(llm), is_target=True)
        if step.drafter and step.drafter.model:
            self._watch(tiny.runner_of(llm, "draft"), is_target=False)
        loop.decode_step = SimpleNamespace(run=run)

    @contextmanager
    def at_work(self, rng):
        self._rng = rng
        self.victims.clear()
        with mock.patch.object(cpu, "sample_rows", self._garbling(cpu.sample_rows)):
            yield

    @contextmanager
    def interrupting(self):
        self._may_interrupt = True
        try:
            yield
        finally:
            self._may_interrupt = False

    def _happens(self, chance, name):
        does = self._rng.random() < chance
        self._counts[name] += does
        return does

    def _watch(self, runner, is_target):
        network = runner.model

        def watched(batch, cache):
            ids = batch.token_ids.tolist()
            assert min(ids) >= 0 and max(ids) < tiny.VOCAB_SIZE, f"an embedding saw one of {ids}"
            self._counts["ids seen by an embedding, all legal"] += len(ids)
            logits = network(batch, cache)
            if self._may_interrupt and self._happens(0.02, "calls interrupted"):
                raise KeyboardInterrupt
            drawn = [
                place for place, chunk in enumerate(batch.chunks) for _ in range(chunk.sampled)
            ]
            if drawn and self._happens(0.01, "rows of logits spoiled"):
                row = self._rng.randrange(len(drawn))
                logits[row, self._rng.randrange(tiny.VOCAB_SIZE)] = self._rng.choice(
                    [torch.nan, torch.inf]
                )
                if is_target:
                    self.victims.add(self._batch[drawn[row]].sequence.params.seed)
            return logits

        runner.model = watched

    def _garbling(self, sample_rows):
        def faulty(logits, batch, positions, bitmask, out):
            if not len(batch) or not self._happens(0.05, "sampler calls made faulty"):
                return sample_rows(logits, batch, positions, bitmask, out)
            kind, row = self._rng.random(), self._rng.randrange(len(batch))
            if kind < 0.1:  # it writes nothing, and the memory holds a legal id
                return out.token_ids.fill_(5)
            sample_rows(logits, batch, positions, bitmask, out)
            if kind < 0.8:
                out.token_ids[row], out.status[row] = self._rng.choice(_GARBAGE), int(Status.OK)
            else:
                out.token_ids[row], out.status[row] = 7, self._rng.choice([3, -1, 1057103872])

        return faulty
