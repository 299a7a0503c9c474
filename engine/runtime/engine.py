"""The loaded engine, behind both the LLM class and the command."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator

from engine.modeling.drawer import Drawer
from engine.outputs import Result, Stats
from engine.runtime.config import Plan
from engine.runtime.decode_step import Decoder
from engine.runtime.request import Request
from engine.runtime.step_loop import StepLoop
from engine.sampling.gate import Gate
from engine.sampling.running_batch import RunningBatch
from engine.scheduling.block_manager import BlockPool, blocks_for
from engine.scheduling.sequence import Sequence
from engine.spec_decode.drafts import drafting_for
from engine.system.threads import end_torch_threads_at_each_fork


class Engine:
    def __init__(self, plan: Plan, result_copies: int = 1) -> None:
        end_torch_threads_at_each_fork()
        target, draft, options = plan.target, plan.draft, plan.options
        for checkpoint in plan.checkpoints:
            checkpoint.fetch_weights()
        networks = {checkpoint: checkpoint.load() for checkpoint in plan.checkpoints}

        self.requests = plan.request_builder(result_copies)
        blocks = blocks_for(self.requests.capacity.cache_tokens)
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

    def results(
        self, requests: Iterable[Request], window: float = math.inf, are_kept: bool = False
    ) -> Iterator[Result]:
        """A result for each request, in order. Requests are read as the batch has room for them,
        and while fewer than `window` of them are unfinished or wait for an earlier one.

        Those must fit the memory for results, and so must earlier results if they `are_kept`.
        """
        pending: deque[Request] = deque()
        owners: dict[Sequence, Request] = {}
        capacity, is_exhausted = self.requests.capacity, False
        free = capacity.result_bytes

        def sequences() -> Iterator[Sequence | None]:
            nonlocal is_exhausted, free
            for request in requests:
                while pending and request.limit.result_bytes > max(free, 0):
                    yield None
                if request.limit.result_bytes > max(free, 0):
                    request.refuse("the call's earlier results fill the memory; make several calls")
                free -= request.limit.result_bytes
                pending.append(request)
                for sequence in request.sequences:
                    owners[sequence] = request
                    yield sequence
                while len(pending) >= window:
                    yield None
            is_exhausted = True

        def finished() -> Iterator[Result]:
            nonlocal free
            while pending and not pending[0].unfinished:
                request = pending.popleft()
                result = request.result()
                free += request.limit.result_bytes
                if are_kept and not result.refused:
                    generated = sum(len(output.token_ids) for output in result.outputs)
                    free -= capacity.bytes_of(request.params, len(request.prompt_ids), generated)
                yield result

        incoming = sequences()
        while not is_exhausted:  # the loop also ends on a window of refused requests
            for retired in self.loop.run(incoming):
                for sequence in retired:
                    owners.pop(sequence).collect(sequence)
                yield from finished()
            yield from finished()

    def pieces(self, request: Request, between: str = "") -> Generator[str, None, None]:
        """Runs one sample after another, and yields their text as it settles."""
        for sequence in request.sequences:
            if sequence.index:
                yield between
            sent = 0
            for _ in self.loop.run(iter([sequence])):
                if piece := sequence.settled_text[sent:]:
                    sent += len(piece)
                    yield piece
            request.collect(sequence)
