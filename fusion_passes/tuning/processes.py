"""Jobs that compile side by side, each in a process of its own, and take turns at timing.

A kernel that faults on a new card spoils its CUDA context, and so only its own job.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

Turn = Callable[[], AbstractContextManager[None]]
"""Inside it, every other job is waiting."""

_SECONDS_TO_A_TURN = 600
_SECONDS_IN_A_TURN = 60


class JobFailed(Exception):
    """Stands for the result of a job that raised, died or hung."""

    was_killed = False
    """As Linux ends a process for want of memory."""


def _serve(job: Callable[[Turn], Any], pipe: Any, quiet: bool) -> None:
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
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, theirs, quiet))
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
