"""Compiling several kernels at once, in threads. It only saves time: a kernel that fails here, or
that is left out, is compiled by its first launch.
"""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import triton

from fusion_kernels.runtime.launch import Plan

_MOST_THREADS = 8
_started: ContextVar[list[Any] | None] = ContextVar("started", default=None)


class Rehearsal(Plan):
    """Starts to compile each kernel, and launches none. Its results have no values."""

    def _first_launch(self, kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
        self._compile(kernel, arguments)

    def _compile(self, kernel: Any, arguments: dict[str, Any]) -> None:
        if (started := _started.get()) is not None:
            started.append((kernel, kernel.warmup(grid=(1,), **arguments)))


def is_on() -> bool:
    return _started.get() is not None


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """An op that is new in this block is only rehearsed. At its end, the kernels are compiled."""
    started: list[Any] = []
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        token = _started.set(started)
        try:
            with triton.AsyncCompileMode(pool, ignore_errors=True):
                yield
        finally:
            _started.reset(token)
            for function in {function for function, _ in started}:
                _forget_failures(function)
        # Triton 3.6 runs a C compiler for each signature, and keeps the result on disk.
        done = (each.kernel for _, each in started if isinstance(each, triton.FutureKernel))
        for kernel in {str(each.src.signature): each for each in done if each}.values():
            pool.submit(_build_launcher, kernel)


def _forget_failures(function: Any) -> None:
    """Triton 3.8 caches a compile that has failed, and would raise its error at every launch."""
    for cache, *_ in function.device_caches.values():
        for key, each in list(cache.items()):
            if isinstance(each, triton.FutureKernel) and each.kernel is None:
                del cache[key]


def _build_launcher(kernel: Any) -> None:
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
