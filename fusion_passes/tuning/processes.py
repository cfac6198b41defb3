"""Jobs that compile side by side, each in a process of its own, and take turns at timing.

A kernel that faults on a new card spoils its CUDA context, and so only its own job.
"""

import contextlib
import functools
import multiprocessing.forkserver
import os
import pickle
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
import triton

Turn = Callable[[], AbstractContextManager[None]]
"""Inside it, every other job is waiting."""

_SECONDS_TO_A_TURN = 600
_SECONDS_IN_A_TURN = 60


class JobFailed(Exception):
    """Stands for the result of a job that raised, died or hung."""

    was_killed = False
    """As Linux ends a process for want of memory."""


@functools.cache
def preload() -> None:
    """Start the imports that all later processes share. It does not wait for them."""
    multiprocessing.set_forkserver_preload([f"{__package__}.preloaded"])
    # The imports must not start CUDA, or come from the working directory, which may be a model's.
    settings = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "PYTHONSAFEPATH": "1"}
    with mock.patch.dict(os.environ, settings, PYTHONWARNINGS="ignore"):
        multiprocessing.forkserver.ensure_running()


@functools.cache
def starter() -> Any:
    """A context of `multiprocessing`. If an import has started CUDA, no fork can use it."""
    if torch.cuda.is_available():
        preload()
        forking = multiprocessing.get_context("forkserver")
        with contextlib.suppress(OSError, EOFError):  # An import has failed.
            (probe := forking.Process(target=_probe)).start()
            probe.join()
            if probe.exitcode == 0:
                return forking
    return multiprocessing.get_context("spawn")


def _probe() -> None:
    try:
        torch.cuda.mem_get_info()
    except RuntimeError:
        os._exit(1)


def environment() -> dict[str, str]:
    """For a new process. Inductor would move Triton's cache, and all must share one."""
    return {**os.environ, "TRITON_CACHE_DIR": triton.knobs.cache.dir}


def adopt(given: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(given)


def _serve(job: Callable[[Turn], Any], pipe: Any, quiet: bool, given: dict[str, str]) -> None:
    adopt(given)
    if quiet:
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)

    def report() -> None:
        pipe.send_bytes(b"")
        pipe.recv_bytes()

    @contextlib.contextmanager
    def turn() -> Iterator[None]:
        report()
        yield
        report()

    try:
        result = job(turn)
    except Exception as error:
        words = " ".join(str(error).split("\n\n")[0].split())[:200]
        result = JobFailed(f"{type(error).__name__}: {words}")
    pipe.send_bytes(pickle.dumps(result))  # `send` would leave tensors in this process's memory.
    os._exit(0)  # An engine's threads would keep the process.


class _Worker:
    def __init__(self, job: Callable[[Turn], Any], quiet: bool) -> None:
        self.pipe, theirs = starter().Pipe()
        self.process = starter().Process(target=_serve, args=(job, theirs, quiet, environment()))
        self.process.start()
        theirs.close()
        self.result: Any = None

    def proceed(self) -> None:
        with contextlib.suppress(OSError):  # `is_waiting` finds out that it has died.
            self.pipe.send_bytes(b"")

    def is_waiting(self, deadline: float) -> bool:
        """False once it has ended, and has its `result`."""
        try:
            if not self.pipe.poll(max(deadline - time.monotonic(), 0)):
                self.result = JobFailed("it hung")
            elif message := self.pipe.recv_bytes():
                self.result = pickle.loads(message)
            else:
                return True
        except (EOFError, OSError):
            self.process.join(5)
            self.result = JobFailed(f"its process ended with code {self.process.exitcode}")
            self.result.was_killed = self.process.exitcode == -signal.SIGKILL
        self.stop()
        return False

    def take_turn(self) -> bool:
        self.proceed()
        return self.is_waiting(time.monotonic() + _SECONDS_IN_A_TURN)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def side_by_side(jobs: Sequence[Callable[[Turn], Any]], quiet: bool = True) -> list[Any]:
    """Each job's result, or a `JobFailed`."""
    workers: list[_Worker] = []
    try:
        workers += (_Worker(job, quiet) for job in jobs)
        running = workers
        while running:
            deadline = time.monotonic() + _SECONDS_TO_A_TURN
            running = [each for each in running if each.is_waiting(deadline)]
            running = [each for each in running if each.take_turn()]
            for each in running:
                each.proceed()
    finally:
        for each in workers:
            each.stop()
    return [each.result for each in workers]
