"""The loaded engine, behind both the LLM class and the command."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace

from engine.modeling.backends.base import Model
from engine.modeling.checkpoint import Checkpoint
from engine.modeling.model_runner import ModelRunner
from engine.outputs import Result, Stats
from engine.runtime.cache_plan import CachePlan
from engine.runtime.config import EngineConfig
from engine.runtime.decode_step import DecodeStep
from engine.runtime.request import Request
from engine.runtime.request_queue import RequestQueue
from engine.runtime.step_loop import StepLoop
from engine.sampling.gate import Gate
from engine.sampling.running_batch import RunningBatch
from engine.scheduling.block_manager import BlockManager
from engine.spec_decode.draft_length import AutoDraftLength
from engine.spec_decode.draft_model import DraftModel, SelfDraft
from engine.spec_decode.early_stop import EarlyStop
from engine.spec_decode.ngram import NgramDraft
from engine.spec_decode.proposal import Proposer
from engine.system.threads import check_threads, end_torch_threads_at_each_fork, torch_threads


class Engine:
    def __init__(self, config: EngineConfig, result_copies: int = 1) -> None:
        end_torch_threads_at_each_fork()
        target = config.target
        for checkpoint in config.checkpoints:
            checkpoint.fetch_weights()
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

        proposer, auto = _drafting(config, models, runner, cache, block_manager)
        running, vocabulary = RunningBatch(config.device), self.requests.vocabulary
        step = DecodeStep(runner, proposer, running, vocabulary, config.candidate_window)
        is_serial = not any(each.backend.multiplies_in_torch for each in config.checkpoints)
        self.loop = StepLoop(
            step,
            block_manager,
            config.step_size,
            config.lookahead,
            config.most_verified,
            auto,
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


def _drafting(
    config: EngineConfig,
    models: dict[Checkpoint, Model],
    target: ModelRunner,
    cache: CachePlan,
    blocks: BlockManager,
) -> tuple[Proposer | None, AutoDraftLength | None]:
    """The proposer, and what chooses how many tokens it drafts."""
    early_stop, share = None, 0.0
    if draft := config.draft:
        is_self = config.options.draft == "self"
        kv_cache = target.kv_cache if is_self else draft.backend.kv_cache(cache.draft_size)
        model, _ = draft.backend.start(models[draft], kv_cache, draft.vocab_size)
        runner = replace(target, model=model, kv_cache=kv_cache, vocab_size=draft.vocab_size)
        is_free_to_read = config.device.type == "cpu" and config.sampler != "cuda"
        early_stop = EarlyStop() if is_free_to_read else None
        share = draft.backend.weight_bytes / config.target.backend.weight_bytes
        kind = SelfDraft if is_self else DraftModel
        proposer: Proposer = kind(
            runner,
            draft.context,
            config.step_size.tokens,
            blocks,
            early_stop,
            cache.draft.is_bounded,
        )
    elif config.options.draft == "ngram":
        proposer = NgramDraft(config.device)
    else:
        return None, None
    is_auto = config.draft_tokens is None
    return proposer, AutoDraftLength(proposer, share, early_stop) if is_auto else None
