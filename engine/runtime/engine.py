"""The loaded engine, behind both the LLM class and the command."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator

from engine.modeling.drawer import Drawer
from engine.outputs import Result, Stats
from engine.runtime.config import EngineConfig
from engine.runtime.decode_step import DecodeStep
from engine.runtime.request import Request
from engine.runtime.step_loop import StepLoop
from engine.sampling.gate import Gate
from engine.sampling.running_batch import RunningBatch
from engine.scheduling.block_manager import BlockManager, blocks_for
from engine.scheduling.sequence import Sequence
from engine.spec_decode.drafts import drafting_for
from engine.system.threads import end_torch_threads_at_each_fork


class Engine:
    def __init__(self, config: EngineConfig, result_copies: int = 1) -> None:
        end_torch_threads_at_each_fork()
        target, draft, options = config.target, config.draft, config.options
        for checkpoint in config.checkpoints:
            checkpoint.fetch_weights()
        networks = {checkpoint: checkpoint.load() for checkpoint in config.checkpoints}

        self.requests = config.request_builder(result_copies)
        blocks = blocks_for(self.requests.capacity.cache_tokens)
        self.stats = Stats(config.backend, target.backend)
        block_manager = BlockManager(blocks, options.prefix_cache, config.spare_blocks or blocks)
        runner = target.runner(networks[target], blocks)
        drawer = Drawer(runner, Gate(config.backend, self.stats), target.vocab_size)
        proposer, most, auto = drafting_for(
            config, networks[draft] if draft else None, drawer, block_manager
        )
        running, vocabulary = RunningBatch(config.device), self.requests.vocabulary
        decode_step = DecodeStep(drawer, proposer, running, vocabulary, config.candidate_window)
        is_serial = not any(each.multiplies_in_torch for each in config.checkpoints)
        self.loop = StepLoop(
            decode_step, block_manager, options.max_batch_size, most, auto, self.stats, is_serial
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
