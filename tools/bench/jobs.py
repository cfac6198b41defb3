"""Running benchmark jobs: they compile side by side, then have the machine one at a time.

A job is a generator function. It prepares and checks its result, yields `None` when it is ready,
and then yields one `Row` for each measurement.
"""

import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Measurements = Iterator[Row | None]


def row(case: str, metric: str, implementation: str, result: Any) -> Row:
    """`result` is a number, or a `Timing`."""
    value, spread = result if isinstance(result, tuple) else (result, None)
    return {
        "case": case,
        "metric": metric,
        "implementation": implementation,
        "value": float(f"{value:.6g}"),
        "spread": spread and round(spread, 4),
    }


@dataclass
class Job:
    function: Callable[..., Measurements]
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return " ".join([self.function.__name__, *map(str, self.arguments.values())])


def _work(job: Job, parent: Connection, scratch: Path) -> None:
    log = os.open(scratch / "log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    # Caches of its own make every compile a cold one.
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT"):
        os.environ[variable] = str(scratch / variable)
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1", TMPDIR=str(scratch))
    try:
        importlib.import_module("torch").set_grad_enabled(False)
        for measurement in job.function(**job.arguments):
            parent.send(measurement)
            if measurement is None:
                parent.recv()
        parent.send("done")
    except Exception:
        traceback.print_exc()
    sys.stdout.flush()


def _receive(pipe: Connection, deadline: float) -> Any:
    try:
        return pipe.recv() if pipe.poll(max(deadline - time.monotonic(), 0)) else "timed out"
    except EOFError:
        return "failed"


def run(jobs: list[Job], prepare_seconds: float, emit: Callable[[Row], None]) -> list[str]:
    """Pass every job's rows to `emit`, and return the names of the jobs that failed."""
    context, failed, started = multiprocessing.get_context("spawn"), [], time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        running = []
        for index, job in enumerate(jobs):
            (scratch := Path(folder, str(index))).mkdir()
            pipe, theirs = context.Pipe()
            process = context.Process(target=_work, args=(job, theirs, scratch))
            process.start()
            theirs.close()
            running.append((job, process, pipe, scratch))

        states = [_receive(pipe, started + prepare_seconds) for _, _, pipe, _ in running]
        for (_, process, _, _), state in zip(running, states, strict=True):
            if state is not None:
                process.kill()
        print(f"prepared in {time.monotonic() - started:.0f} s", flush=True)

        for (job, process, pipe, scratch), state in zip(running, states, strict=True):
            if state is None:
                pipe.send("go")
                while isinstance(state := _receive(pipe, time.monotonic() + 120), dict):
                    emit(state)
            process.kill()
            process.join()
            if state != "done":
                failed.append(job.name)
                log = (scratch / "log").read_text(errors="replace")
                print(f"{job.name} {state}:\n{log[-3000:]}", flush=True)
    return failed


def load(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def save(path: Path, rows: list[Row]) -> None:
    """One row a line. A later measurement replaces an earlier one of the same thing."""
    latest = {(r["case"], r["metric"], r["implementation"]): r for r in rows}
    path.write_text("".join(json.dumps(latest[key]) + "\n" for key in sorted(latest)))
