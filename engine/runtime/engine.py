"""The loaded engine, behind both the LLM class and the command."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace

from engine.modeling.backends.base import Model
from engine.modeling.checkpoint import Checkpoint
from engine.modeling.model_runner import ModelRunner
from engine.outputs import Result, Stats
from engine.runtime.cache_plan import CachePlan
from engine.runtime.config import EngineConfig
from engine.runtime.decode_step import DecodeStep
from engine.runtime.request import Request
from engine.runtime.step_loop import StepLoop
from engine.sampling.gate import Gate
from engine.sampling.running_batch import RunningBatch
from engine.scheduling.block_manager import BlockManager
from engine.scheduling.sequence import Sequence
from engine.spec_decode.draft_length import AutoDraftLength
from engine.spec_decode.draft_model import DraftModel, SelfDraft
from engine.spec_decode.early_stop import EarlyStop
from engine.spec_decode.ngram import NgramDraft
from engine.spec_decode.proposal import Proposer
from engine.system.threads import end_torch_threads_at_each_fork


class Engine:
    def __init__(self, config: EngineConfig, result_copies: int = 1) -> None:
        end_torch_threads_at_each_fork()
        target = config.target
        for checkpoint in config.checkpoints:
            checkpoint.fetch_weights()
        models = {checkpoint: checkpoint.load() for checkpoint in config.checkpoints}

        self.requests = config.request_builder(result_copies)
        self.stats = stats = Stats(config.sampler, target.backend.name)
        cache = config.cache_plan()
        block_manager = cache.block_manager(config.spare_tokens)
        gate = Gate(config.sampler, target.vocab_size, stats)
        kv_cache = target.backend.kv_cache(cache.target_size)
        model, table = target.backend.start(models[target], kv_cache, target.vocab_size)
        runner = ModelRunner(model, kv_cache, table, target.vocab_size, config.device, gate)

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
