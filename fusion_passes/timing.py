"""Timing GPU work, in microseconds."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch


class Timing(NamedTuple):
    us: float
    spread: float
    """The interquartile range, as a share of the median."""

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples, n=4)
        return cls(median, (high - low) / median)

    @classmethod
    def of_host(cls, samples: Sequence[float]) -> "Timing":
        """For wall times, the first decile: whatever else a host is doing can only add to them."""
        return cls(sorted(samples)[len(samples) // 10], cls.of(samples).spread)

    def per(self, count: int) -> "Timing":
        return Timing(self.us / count, self.spread)


def capture(work: Callable[[], Any], pool: Any = None) -> torch.cuda.CUDAGraph:
    """Capture `work`, which must have run before."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin(pool)
        try:
            work()
        finally:
            graph.capture_end()
    return graph


_streams: list[torch.cuda.Stream] = []


def _capture_stream() -> torch.cuda.Stream:
    """One stream for all captures, with cuBLAS's workspace already allocated on it."""
    if not _streams:
        _streams.append(torch.cuda.Stream())
        with torch.cuda.stream(_streams[0]):
            x = torch.ones(16, 16, device="cuda", dtype=torch.bfloat16)
            torch.addmm(x[0], x, x @ x)
        torch.cuda.synchronize()
    return _streams[0]


def gpu_time(work: Callable[[], Any], samples: int = 21) -> Timing:
    """`work`, such as a graph's `replay`, between events. All runs are queued up front."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    torch.cuda._sleep(20_000 * samples)
    work()
    for event in events[:-1]:
        event.record()
        work()
    events[-1].record()
    events[-1].synchronize()
    return Timing.of([1000 * a.elapsed_time(b) for a, b in pairwise(events)])


def wall_time(work: Callable[[], Any], samples: int = 11) -> Timing:
    return Timing.of_host(wall_samples(work, samples + 1)[1:])


def wall_samples(work: Callable[[], Any], count: int) -> list[float]:
    times = []
    for _ in range(count):
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - started))
    return times


def copy_bandwidth() -> float:
    """Bytes read and written in a microsecond, by a device-to-device copy of 1 GiB."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    # Not as a CUDA graph: there a copy goes to the copy engine, which is a third slower.
    return 2 * source.nbytes / gpu_time(lambda: target.copy_(source)).us
