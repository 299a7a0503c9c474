"""Our engines take turns by the step: a batch takes so long that the machine's pace changes."""

import time
from collections.abc import Mapping

from bench.engine import with_engine
from bench.engine.job import Job
from bench.engine.race import Lap
from bench.engine.with_engine import Ours


class _Stepper:
    def __init__(self, ours: Ours, job: Job) -> None:
        engine, params = ours.llm._engine, with_engine.sampling_params(job)
        self._requests = [*map(engine.requests.build, job.prompts, params)]
        self._owners = {sequence: each for each in self._requests for sequence in each.sequences}
        self._steps = engine.loop.run(iter(self._owners))
        self._seconds, self._count = 0.0, 0
        self.is_done = False

    def progress(self) -> tuple[int, int]:
        """Its tokens, and then its steps, since a step of a long prefill may give none."""
        return sum(sequence.generated for sequence in self._owners), self._count

    def step(self) -> None:
        start = time.perf_counter()
        finished = next(self._steps, None)
        self._seconds += time.perf_counter() - start
        self._count += 1
        self.is_done = finished is None
        for sequence in finished or []:
            self._owners[sequence].collect(sequence)

    def lap(self) -> Lap:
        results = [request.result() for request in self._requests]
        return Lap(with_engine.answer(results), self._seconds, None)


def laps(engines: Mapping[str, Ours], job: Job) -> dict[str, Lap]:
    """The one that is furthest behind goes next."""
    steppers = {name: _Stepper(ours, job) for name, ours in engines.items()}
    while running := [each for each in steppers.values() if not each.is_done]:
        min(running, key=_Stepper.progress).step()
    return {name: each.lap() for name, each in steppers.items()}
