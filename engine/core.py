"""The loaded engine, behind both the LLM class and the command."""

from collections import deque
from collections.abc import Iterable, Iterator

from engine.blocks import BlockPool, blocks_for
from engine.decoder import Decoder
from engine.drawer import drawer_for
from engine.loop import StepLoop
from engine.plan import Plan
from engine.request import Request
from engine.results import Result, Stats
from engine.running_batch import RunningBatch
from engine.sampling.gate import Gate
from engine.sequence import Sequence
from engine.spec_decode.draft_model import DraftModel


class Engine:
    def __init__(self, plan: Plan) -> None:
        target, draft, options = plan.target, plan.draft, plan.options
        for checkpoint in plan.checkpoints:
            checkpoint.fetch_weights()
        draft_network = draft.load() if draft else None  # the smaller fails sooner
        network = target.load()

        self.requests = plan.request_builder()
        blocks = blocks_for(self.requests.cache_tokens)
        self.stats = Stats(plan.backend)
        gate = Gate(plan.backend, self.stats)
        draft_model = None
        if draft and draft_network:
            drawer = drawer_for(draft.runner(draft_network, blocks), gate, target.vocab_size)
            draft_model = DraftModel(drawer, draft.context)
        drawer = drawer_for(target.runner(network, blocks), gate, target.vocab_size)

        running, vocabulary = RunningBatch(plan.device), self.requests.vocabulary
        self.loop = StepLoop(
            Decoder(drawer, draft_model, running, vocabulary, plan.candidate_window),
            BlockPool(blocks),
            options.max_batch_size,
            options.draft_tokens if draft else 0,
            self.stats,
        )

    def results(self, requests: Iterable[Request]) -> Iterator[Result]:
        """A result for each request, in order. Requests are read as the batch has room for them."""
        pending: deque[Request] = deque()

        def sequences() -> Iterator[Sequence]:
            for request in requests:
                pending.append(request)
                yield from request.sequences

        for _ in self.loop.run(sequences()):
            while pending and pending[0].is_done:
                yield pending.popleft().result()
        for refused in pending:
            yield refused.result()

    def pieces(self, sequence: Sequence) -> Iterator[str]:
        """Runs one sequence, and yields its text as it settles."""
        sent = 0
        for _ in self.loop.run(iter([sequence])):
            if piece := sequence.settled_text[sent:]:
                sent += len(piece)
                yield piece
