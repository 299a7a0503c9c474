"""The loaded engine, behind both the LLM class and the command."""

import math
from collections import deque
from collections.abc import Iterable, Iterator

from engine.blocks import BlockPool, blocks_for
from engine.decoder import Decoder
from engine.drawer import Drawer
from engine.loop import StepLoop
from engine.plan import Plan
from engine.request import Request
from engine.results import Result, Stats
from engine.running_batch import RunningBatch
from engine.sampling.gate import Gate
from engine.sequence import Sequence
from engine.spec_decode.drafts import drafting_for
from engine.threads import end_torch_threads_at_each_fork


class Engine:
    def __init__(self, plan: Plan) -> None:
        end_torch_threads_at_each_fork()
        target, draft, options = plan.target, plan.draft, plan.options
        for checkpoint in plan.checkpoints:
            checkpoint.fetch_weights()
        networks = {checkpoint: checkpoint.load() for checkpoint in plan.checkpoints}

        self.requests = plan.request_builder()
        blocks = blocks_for(self.requests.cache_tokens)
        self.stats = Stats(plan.backend, target.backend)
        pool = BlockPool(blocks, options.prefix_cache, plan.spare_blocks or blocks)
        runner = target.runner(networks[target], blocks)
        drawer = Drawer(runner, Gate(plan.backend, self.stats), target.vocab_size)
        proposer, most, auto = drafting_for(plan, networks[draft] if draft else None, drawer, pool)
        running, vocabulary = RunningBatch(plan.device), self.requests.vocabulary
        decoder = Decoder(drawer, proposer, running, vocabulary, plan.candidate_window)
        is_serial = not any(each.multiplies_in_torch for each in plan.checkpoints)
        self.loop = StepLoop(
            decoder, pool, options.max_batch_size, most, auto, self.stats, is_serial
        )

    def results(self, requests: Iterable[Request], window: float = math.inf) -> Iterator[Result]:
        """A result for each request, in order. Requests are read as the batch has room for them,
        and while fewer than `window` of them are unfinished or wait for an earlier one."""
        pending: deque[Request] = deque()
        is_exhausted = False

        def sequences() -> Iterator[Sequence | None]:
            nonlocal is_exhausted
            for request in requests:
                pending.append(request)
                yield from request.sequences
                while len(pending) >= window:
                    yield None
            is_exhausted = True

        def finished() -> Iterator[Result]:
            while pending and pending[0].is_done:
                yield pending.popleft().result()

        incoming = sequences()
        while not is_exhausted:  # the loop also ends on a window of refused requests
            for _ in self.loop.run(incoming):
                yield from finished()
            yield from finished()

    def pieces(self, sequence: Sequence) -> Iterator[str]:
        """Runs one sequence, and yields its text as it settles."""
        sent = 0
        for _ in self.loop.run(iter([sequence])):
            if piece := sequence.settled_text[sent:]:
                sent += len(piece)
                yield piece
