"""The loaded engine, behind both the LLM class and the command."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator

from engine.modeling.model_runner import ModelRunner
from engine.outputs import Result, Stats
from engine.runtime.config import EngineConfig
from engine.runtime.decode_step import DecodeStep
from engine.runtime.drafting import make_drafter
from engine.runtime.request import Request
from engine.runtime.request_queue import RequestQueue
from engine.runtime.step_loop import StepLoop
from engine.sampling.gate import Gate
from engine.sampling.running_batch import RunningBatch
from engine.system.threads import check_threads, end_torch_threads_at_each_fork, torch_threads


class Engine:
    def __init__(self, config: EngineConfig, result_copies: int = 1) -> None:
        end_torch_threads_at_each_fork()
        target = config.target
        config.fetch_weights()
        check_threads(threads := config.options.threads)
        with torch_threads(is_serial=False, threads=threads):
            models = {checkpoint: checkpoint.load() for checkpoint in config.checkpoints}

        self.requests = config.request_builder(result_copies)
        self.stats = stats = Stats(config.sampler, target.backend.name)
        cache = config.cache_plan()
        gate = Gate(config.sampler, target.vocab_size, stats)
        kv_cache = target.backend.kv_cache(cache.target_size)
        model, table = target.backend.start(models[target], kv_cache, target.vocab_size)
        runner = ModelRunner(model, kv_cache, table, target.vocab_size, config.device, gate)
        block_manager = cache.block_manager(config.spare_tokens, runner.copy_block)

        drafter = make_drafter(config, models, runner, cache, block_manager)
        running, vocabulary = RunningBatch(config.device), self.requests.vocabulary
        step = DecodeStep(runner, drafter, running, vocabulary, config.candidate_window)
        is_serial = not any(each.backend.multiplies_in_torch for each in config.checkpoints)
        self.loop = StepLoop(
            step,
            block_manager,
            config.step_size,
            config.reserved_lookahead,
            drafter,
            stats,
            is_serial,
            threads,
        )

    def results(
        self,
        requests: Iterable[Request],
        window: float = math.inf,
        are_kept: bool = False,
        on_finish: Callable[[], object] = lambda: None,
    ) -> Iterator[Result]:
        """A result for each request, in order. RequestQueue explains the rest."""

        def count(request: Request) -> None:
            self.stats.generated_tokens += request.label_tokens
            on_finish()

        queue = RequestQueue(requests, self.requests.capacity, window, are_kept, count)
        while not queue.is_done:  # the loop also ends on a window of refused requests
            for retired in self.loop.run(iter(queue)):
                for sequence in retired:
                    queue.collect(sequence)
                yield from queue.finished()
            yield from queue.finished()

    def pieces(
        self, request: Request, between: str = "", on_thought: Callable[[str], object] | None = None
    ) -> Generator[str, None, None]:
        """Runs one sample after another, and yields their text as it settles."""
        if request.params.labels:  # nothing settles before all are scored
            for output in next(self.results([request])).outputs:
                if on_thought and output.reasoning:
                    on_thought(output.reasoning)
                yield between * bool(output.index) + output.text
        for sequence in request.sequences:
            if sequence.index:
                yield between
            sent = thought = 0
            for _ in self.loop.run(iter([sequence])):
                if on_thought and (piece := sequence.settled_thought[thought:]):
                    thought += len(piece)
                    on_thought(piece)
                if piece := sequence.settled_text[sent:]:
                    sent += len(piece)
                    yield piece
            request.collect(sequence)
