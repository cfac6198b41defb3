"""Running jobs: they prepare side by side, and are paused while one that is ready is timed."""

import contextlib
import gc
import importlib
import math
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from tools.bench.jobs import UNTIMED, Job, Row

# Imported once for all jobs. vLLM is left out, because it patches Inductor.
_PRELOADED = ["torch._inductor.compile_fx", "triton", "transformers.modeling_utils"]
_ROW_SECONDS = 120
_DRAIN_SECONDS = 0.2
"""For the GPU to finish what the paused jobs had queued."""
_GROUPS_AHEAD = 3
"""So many groups run their preambles before it is their turn."""
_NOTABLE = r"fusion-passes: (?!.*\| ).*|Using \S+Kernel .*|Using .* backend.*MoE.*"
"""What is shown of the log of a job that succeeds. Progress bars are not."""


def start_importing() -> None:
    """In the background. Jobs get the environment as it is at the first call."""
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The other check cannot be forked.
    os.environ["PYTHONUNBUFFERED"] = "1"  # Jobs are killed when they are done.
    multiprocessing.set_forkserver_preload(_PRELOADED)
    forkserver.ensure_running()


def _work(job: Job, parent: Connection, scratch: Path) -> None:
    os.setpgid(0, 0)  # A pause must reach its compilers too.
    gc.freeze()  # Collections would copy the pages of the preloaded modules.
    log = os.open(scratch / "log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT"):
        os.environ[variable] = str(scratch / variable)
    os.environ.setdefault("TRITON_CACHE_DIR", str(scratch.parent / "triton"))
    os.environ["TMPDIR"] = str(scratch)
    try:
        importlib.import_module("torch").set_grad_enabled(False)
        if job.preamble:
            job.preamble()
        parent.recv()
        for measurement in job.function(**job.arguments):
            parent.send(measurement)
            if measurement in (None, UNTIMED):
                parent.recv()
        parent.send("done")
        parent.recv()  # Its exit would disturb its rivals.
    except Exception:
        traceback.print_exc()
        sys.stdout.flush()
        parent.send("failed")


class _Worker:
    """A job in a process of its own."""

    def __init__(self, job: Job, folder: str) -> None:
        self.job, self.preparing, self.timing = job, 0.0, 0.0
        self.scratch = Path(tempfile.mkdtemp(dir=folder))
        self.state: Any = "preparing"
        """Then `None` while it has more to measure, and at last how it ended."""
        context = multiprocessing.get_context("forkserver")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(job, theirs, self.scratch))
        self.process.start()
        theirs.close()

    def receive(self, seconds: float) -> Any:
        try:
            return self.pipe.recv() if self.pipe.poll(seconds) else "timed out"
        except (EOFError, ConnectionError):
            return "failed"

    def go(self) -> None:
        with contextlib.suppress(ConnectionError):
            self.pipe.send("go")

    def take_turn(self, emit: Callable[[Row], None]) -> None:
        started = time.monotonic()
        self.go()
        while isinstance(message := self.receive(_ROW_SECONDS), dict):
            emit(message)
        self.state = message
        self.timing += time.monotonic() - started

    def signal(self, number: int) -> None:
        for send in (os.killpg, os.kill):  # At first it has no group of its own.
            with contextlib.suppress(ProcessLookupError):
                return send(self.process.pid or 0, number)


def _urgency(group: list[Job]) -> tuple[int, bool, float]:
    place = min(job.place for job in group)
    return -place, any(job.is_long for job in group), sum(job.gigabytes for job in group)


class Runner:
    """`at_once` jobs prepare together, if they and the ready ones fit into `gigabytes`."""

    def __init__(
        self,
        emit: Callable[[Row], None],
        at_once: int,
        gigabytes: float,
        prepare_seconds: float,
        keep_log: Callable[[str], None] = lambda log: None,
    ) -> None:
        self.emit, self.at_once, self.gigabytes = emit, at_once, gigabytes
        self.prepare_seconds, self.keep_log = prepare_seconds, keep_log
        self.workers: list[_Worker] = []
        self.early: dict[str, _Worker] = {}
        """By job name, the workers that have been given no memory yet."""
        self.failed: list[str] = []
        self.started = time.monotonic()

    def run(self, jobs: list[Job], seconds: float = math.inf) -> list[str]:
        """Pass every job's rows to `emit`, and return the names of the jobs that did not finish.

        After `seconds`, only a timing that has begun is completed.
        """
        start_importing()
        groups: dict[str, list[Job]] = {}
        for job in jobs:
            groups.setdefault(job.rivalry or job.name, []).append(job)
        waiting = sorted(groups.values(), key=_urgency, reverse=True)
        started: list[list[_Worker]] = []
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            try:
                while (waiting or self.workers) and (left := seconds - self._elapsed()) > 0:
                    while group := next(filter(self._has_room, waiting), None):
                        waiting.remove(group)
                        started.append([self._start(job, folder) for job in group])
                    self._start_preambles(waiting, folder)
                    self._await_preparation(left)
                    for rivals in [x for x in started if set(x).isdisjoint(self._preparing())]:
                        started.remove(rivals)
                        self._time([worker for worker in rivals if worker.state is None])
            finally:
                for worker in (*self.workers, *self.early.values()):
                    worker.signal(signal.SIGKILL)
            for worker in [*self.workers]:
                worker.state = "stopped"
                self._end(worker)
        return self.failed + [job.name for group in waiting for job in group]

    def _elapsed(self) -> float:
        return time.monotonic() - self.started

    def _start(self, job: Job, folder: str) -> _Worker:
        worker = self.early.pop(job.name, None) or _Worker(job, folder)
        worker.go()
        self.workers.append(worker)
        return worker

    def _start_preambles(self, waiting: list[list[Job]], folder: str) -> None:
        for group in [each for each in waiting if each[0].preamble][:_GROUPS_AHEAD]:
            self.early |= {j.name: _Worker(j, folder) for j in group if j.name not in self.early}

    def _preparing(self) -> list[_Worker]:
        return [worker for worker in self.workers if worker.state == "preparing"]

    def _has_room(self, group: list[Job]) -> bool:
        held = sum(job.gigabytes for job in (*group, *(worker.job for worker in self.workers)))
        has_cpu = len(self._preparing()) < self.at_once
        return not self.workers or (has_cpu and held <= self.gigabytes)

    def _await_preparation(self, seconds: float) -> None:
        preparing, started = self._preparing(), time.monotonic()
        left = self.prepare_seconds - max(worker.preparing for worker in preparing)
        pipes = wait([worker.pipe for worker in preparing], min(left, seconds))
        for worker in preparing:
            worker.preparing += time.monotonic() - started
            if worker.pipe in pipes or worker.preparing >= self.prepare_seconds:
                worker.state = worker.receive(0)
                if worker.state is not None:
                    self._end(worker)

    def _time(self, rivals: list[_Worker]) -> None:
        with self._others_paused():
            while turns := [worker for worker in rivals if worker.state is None]:
                for worker in turns:
                    worker.take_turn(self.emit)
                rivals = rivals[::-1]  # So that neither side is always the later one.
        for worker in rivals:
            worker.go() if worker.state == UNTIMED else self._end(worker)

    @contextlib.contextmanager
    def _others_paused(self) -> Iterator[None]:
        others = [*self._preparing(), *self.early.values()]
        for worker in others:
            worker.signal(signal.SIGSTOP)
        time.sleep(_DRAIN_SECONDS)
        yield
        for worker in others:
            worker.signal(signal.SIGCONT)

    def _end(self, worker: _Worker) -> None:
        worker.signal(signal.SIGKILL)
        worker.process.join()
        self.workers.remove(worker)
        spent = f"prepared for {worker.preparing:.0f} s, timed for {worker.timing:.0f} s"
        title = f"{worker.job.name}: {worker.state} at {self._elapsed():.0f} s ({spent})"
        path = worker.scratch / "log"
        log = path.read_text(errors="replace") if path.exists() else ""
        self.keep_log(f"==== {title}\n{log}\n")
        shown = log[-3000:] if worker.state in ("failed", "timed out") else ""
        print(title, *re.findall(_NOTABLE, log), *filter(None, [shown]), sep="\n    ", flush=True)
        if worker.state != "done":
            self.failed.append(worker.job.name)
