"""Feeds requests to the step loop as it has room, and hands their results back in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from engine.outputs import Result
from engine.runtime.request import Request
from engine.scheduling.limits import Capacity
from engine.scheduling.sequence import Sequence


class RequestQueue:
    """Requests are read while fewer than `window` are unfinished or wait for an earlier one.

    Those must fit the memory for results, and so must earlier results if they `are_kept`.
    `on_finish` hears of each request as it ends, in any order.
    """

    def __init__(
        self,
        requests: Iterable[Request],
        capacity: Capacity,
        window: float,
        are_kept: bool,
        on_finish: Callable[[Request], object],
    ) -> None:
        self._capacity, self._window, self._are_kept = capacity, window, are_kept
        self._on_finish, self._free = on_finish, capacity.result_bytes
        self._unread = iter(requests)
        self._next: Request | None = None  # read, and waiting for memory
        self._pending: deque[Request] = deque()
        self._to_start: deque[tuple[Request, Iterator[Sequence]]] = deque()
        self._owners: dict[Sequence, Request] = {}
        self._is_exhausted = False

    @property
    def is_done(self) -> bool:
        return self._is_exhausted and not self._pending

    def __iter__(self) -> Iterator[Sequence | None]:
        """It never ends: None is "not yet"."""
        while True:
            if not (self._to_start or self._admit()):
                yield None
            elif sequence := next(self._to_start[0][1], None):
                self._owners[sequence] = self._to_start[0][0]
                yield sequence
            else:
                self._to_start.popleft()

    def collect(self, sequence: Sequence) -> None:
        request = self._owners.pop(sequence)
        if follow_ups := request.collect(sequence):
            self._to_start.appendleft((request, follow_ups))  # while its text is still cached
        if not request.unfinished:
            self._on_finish(request)

    def finished(self) -> Iterator[Result]:
        while self._pending and not self._pending[0].unfinished:
            request = self._pending.popleft()
            result = request.result()
            self._free += request.limit.result_bytes
            if self._are_kept and not result.refused:
                generated = sum(len(output.token_ids) for output in result.outputs)
                prompt = len(request.prompt_ids)
                self._free -= self._capacity.bytes_of(request.params, prompt, generated)
            yield result

    def _admit(self) -> bool:
        if len(self._pending) >= self._window:
            return False
        if (request := self._next or next(self._unread, None)) is None:
            self._is_exhausted = True
            return False
        self._next = None
        if request.limit.result_bytes > max(self._free, 0):
            if self._pending:
                self._next = request
                return False
            request.refuse("the call's earlier results fill the memory; make several calls")
        self._free -= request.limit.result_bytes
        self._pending.append(request)
        self._to_start.append((request, request.sequences))
        if not request.unfinished:
            self._on_finish(request)
        return True
