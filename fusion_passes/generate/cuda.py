"""All that differs on a GPU: a graph is replayed, and results reach the host behind an event."""

from collections.abc import Callable

import torch
from torch import Tensor


def capture(work: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """What repeats `work`, which has run before. Capturing does not run it."""
    if device.type != "cuda":
        return work
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    # cuBLAS's workspace must lie in the graph's own memory: Inductor's graphs free all others.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        # The outer context restores the caller's stream even if the capture fails.
        with (
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
        ):
            work()
    finally:
        torch._C._cuda_clearCublasWorkspaces()
    return graph.replay


def finish(device: torch.device) -> None:
    """Wait for all that this thread has queued."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class Mailbox:
    """Takes a copy of a device buffer to the host, which waits only when it reads."""

    def __init__(self, source: Tensor) -> None:
        self._source = source
        self._copy = torch.empty_like(source, device="cpu", pin_memory=source.is_cuda)
        self._arrived = torch.cuda.Event() if source.is_cuda else None

    def post(self) -> None:
        self._copy.copy_(self._source, non_blocking=True)
        if self._arrived is not None:
            self._arrived.record()

    def read(self) -> list[int]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy.tolist()
