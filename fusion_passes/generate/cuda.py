"""All that differs on a GPU: a graph is replayed, and results reach the host behind an event."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

CAPTURE_LOCK = threading.Lock()
"""A process has one capture at a time. In PyTorch 2.11 no thread may draw numbers during it."""


def capture(work: Callable[[], object], device: torch.device) -> Callable[[], object] | None:
    """What replays `work`, which has run before. Capturing does not run it. The CPU gets None."""
    if device.type != "cuda":
        return None
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with CAPTURE_LOCK, _without_collection():
        try:
            _record(graph, pool, work, device)
        except BaseException:
            _recover(graph, pool, device)
            raise
    return graph.replay


def _record(graph: Any, pool: Any, work: Callable[[], object], device: torch.device) -> None:
    stream = torch.cuda.Stream(device)
    # cuBLAS's workspace must lie in the graph's own memory: Inductor's graphs free all others.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        # The outer context restores the caller's stream even if the capture fails.
        with (
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
        ):
            work()
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def _recover(graph: Any, pool: Any, device: torch.device) -> None:
    """After a capture that CUDA has rejected, PyTorch 2.11 takes it to be still under way.

    Its allocator then cannot give memory back, and every draw of random numbers raises.
    """
    graph.reset()
    with contextlib.suppress(RuntimeError):  # The allocator has already left the pool.
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
    # Only a capture that succeeds takes the generator out of capture mode.
    _record(torch.cuda.CUDAGraph(), None, lambda: torch.zeros(1, device=device), device)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The garbage collector could destroy another graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def finish(device: torch.device) -> None:
    """Wait for all that this thread has queued."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class Mailbox:
    """Takes a copy of a device buffer to the host, which waits only when it reads.

    The copy has a stream of its own, so the next step need not wait for it. Until `read`, the
    buffer must keep its values.
    """

    def __init__(self, source: Tensor) -> None:
        self._source = source
        self._copy = torch.empty_like(source, device="cpu", pin_memory=source.is_cuda)
        if source.is_cuda:
            self._main, self._side = torch.cuda.current_stream(), torch.cuda.Stream()
            self._written, self._arrived = torch.cuda.Event(), torch.cuda.Event()

    def post(self) -> None:
        if not self._source.is_cuda:
            self._copy.copy_(self._source)
            return
        self._written.record(self._main)
        self._written.wait(self._side)
        with torch.cuda.stream(self._side):
            self._copy.copy_(self._source, non_blocking=True)
        self._arrived.record(self._side)

    def read(self) -> list[int]:
        if self._source.is_cuda:
            self._arrived.synchronize()
        return self._copy.tolist()
