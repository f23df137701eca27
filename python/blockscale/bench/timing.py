"""How a call is timed."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

Call = Callable[[], object]

ROTATED_BYTES = 220e6
"""The calls take turns over copies of the weight, so that it comes from memory and not from a cache, as in serving."""
REPLAYS = 5
GRAPH_MICROSECONDS = 1000
MOST_GRAPH_CALLS = 256
MOST_CACHED_BYTES = 24e9
"""What earlier graphs allocated stays cached, and a capture that runs out of memory cannot free it."""


def _queue(graph: torch.cuda.CUDAGraph, replays: int) -> list[torch.cuda.Event]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    graph.replay()  # Keeps the GPU busy while the timed replays are queued.
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    return events


def _median(events: Sequence[torch.cuda.Event]) -> float:
    events[-1].synchronize()
    return statistics.median(1000 * float(start.elapsed_time(end)) for start, end in pairwise(events))


def _record(calls: Sequence[Call], like: torch.cuda.CUDAGraph | None = None) -> torch.cuda.CUDAGraph:
    """On the current stream, and with the memory pool of `like`."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=like.pool() if like else None)
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()
    return graph


def _capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    torch.cuda.synchronize()
    if torch.cuda.memory_reserved() > MOST_CACHED_BYTES:
        torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        return _record(calls)


def in_graph(calls: Sequence[Call], microseconds: float = GRAPH_MICROSECONDS, replays: int = REPLAYS) -> float:
    """Microseconds a call: the median of several replays of a CUDA graph that repeats `calls` for `microseconds`."""
    calls[0]()  # What a library sets up on its first call cannot be captured.
    graph = _capture(calls)
    laps = min(int(microseconds / _median(_queue(graph, 1))), MOST_GRAPH_CALLS // len(calls)) if microseconds else 1
    if laps > 1:
        calls = list(calls) * laps
        graph = _capture(calls)
    return _median(_queue(graph, replays)) / len(calls)


def interleaved(calls: Sequence[Call]) -> float:
    """Like `in_graph`, with a small ordinary kernel after each call, whose time is included."""
    counter = torch.zeros(1024, device="cuda")
    return 2 * in_graph([step for call in calls for step in (call, lambda: counter.add_(1))])


def eager(calls: Sequence[Call], device: torch.device) -> float:
    """Microseconds a call, by the host's clock, from Python with no graph."""
    laps = []
    for _ in range(REPLAYS):
        start = time.perf_counter()
        for call in calls:
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        laps.append(time.perf_counter() - start)
    return 1e6 * statistics.median(laps) / len(calls)


def measure(calls: Sequence[Call], device: torch.device, mode: str = "graph") -> float:
    if device.type == "cpu" or mode == "eager":
        return eager(calls, device)
    return in_graph(calls) if mode == "graph" else interleaved(calls)


class Queue:
    """Times thousands of cases: one graph each, and no wait for the GPU until a time is read.

    On a GPU it makes a stream of its own the current one, so that memory is reused in the order of the replays.
    """

    REPLAYS = 3
    GRAPH_SHARE = 0.2

    def __init__(self, device: torch.device, reserved_bytes: float = 1e6) -> None:
        """`reserved_bytes` are taken from the driver at once, for torch's allocator to divide."""
        self.device = device

        def reserve(share: float) -> None:
            torch.empty(int(share * reserved_bytes), dtype=torch.uint8, device=device)[:16].zero_()

        if device.type == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())
            reserve(1 - self.GRAPH_SHARE)
            self._pool_owner = _record([lambda: reserve(self.GRAPH_SHARE)])

    def add(self, calls: Sequence[Call]) -> Callable[[], float]:
        """Returns what reads the microseconds a call. Work that is queued after this sees the calls' results."""
        if self.device.type != "cuda":
            microseconds = eager(calls, self.device)
            return lambda: microseconds
        graph = _record(calls, self._pool_owner)
        events, count = _queue(graph, self.REPLAYS), len(calls)

        def read(running: torch.cuda.CUDAGraph = graph) -> float:
            return _median(events) / count

        return read
