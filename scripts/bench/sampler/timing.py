"""Clocks. A turn runs one contender for a while, and returns its microseconds a call."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Turn = Callable[[], float]


def take_turns(turns: Mapping[str, Turn], rounds: int) -> dict[str, float]:
    """Each contender's median. They alternate, to share any drift in the machine's speed."""
    times = [{name: turn() for name, turn in turns.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in turns}


def host_turn(call: Callable[[], object], seconds: float, threads: int = 1) -> Turn:
    """The mean over `seconds`, since a draw's cost depends on its winner."""

    def turn() -> float:
        torch.set_num_threads(threads)
        start = time.perf_counter()
        call()
        # The first call only warms the caches, unless it is so long that they do not matter.
        if (first := time.perf_counter() - start) > 2 * seconds:
            return first * 1e6
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or not calls:
            call()
            calls += 1
        return elapsed / calls * 1e6

    return turn


def graph_turn(call: Callable[[int], object], calls: int, positions: Tensor) -> Turn:
    """Replays call(0) to call(calls - 1) as one CUDA graph, and advances `positions` in between.

    The graph holds bare addresses, so the caller must keep the calls' tensors alive.
    """
    call(0)  # kernels load on first use, which a capture does not allow
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(calls):
            call(index)

    def turn() -> float:
        graph.replay()  # keeps the device busy while the host launches the timed replay
        positions.add_(calls)
        return _device_microseconds(graph.replay) / calls

    return turn


def queued_turn(call: Callable[[int], object], calls: int) -> Turn:
    """For a peer that no graph can capture. The device sleeps while the host queues the calls."""
    call(0)

    def turn() -> float:
        torch.cuda._sleep(calls * 10**6)  # in cycles
        return _device_microseconds(lambda: [*map(call, range(calls))]) / calls

    return turn


def _device_microseconds(queue: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    queue()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3
