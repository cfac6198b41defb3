"""Benchmark jobs and their results.

A job is a generator function. It prepares and checks its result, yields `None` when it is ready,
and then yields one `Row` for each measurement. A later `None` hands the turn to its rivals.
After `UNTIMED` it goes on beside the other jobs, and yields nothing more.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]
Measurements = Iterator[Row | str | None]
UNTIMED = "preparing"
_CHOICES = "FUSION_BENCH_CHOICES"


class Choices(NamedTuple):
    """What the command line tells all jobs."""

    share_weights: bool = False
    kernels: Sequence[int] = ()
    clients: Sequence[int] = (1, 8, 32, 128)
    largest_batch: int = 256

    def publish(self) -> None:
        os.environ[_CHOICES] = json.dumps(self)


def choices() -> Choices:
    return Choices(*json.loads(os.environ.get(_CHOICES, "[]")))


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
    gigabytes: float = 2
    """The GPU memory that it holds until it is timed."""
    rivalry: str = ""
    """Jobs that share one take turns, so that a slow spell of the host meets them all."""
    is_long: bool = False
    """Whether it starts before the larger jobs, so that the run does not end by waiting for it."""
    preamble: Callable[[], None] | None = None
    """Work that needs no GPU memory, which its process does while it waits for some."""
    place: int = 0
    """Jobs with a lower one start first."""

    @property
    def name(self) -> str:
        return " ".join([self.function.__name__, *filter(None, map(str, self.arguments.values()))])


def cpu_seconds() -> float:
    """Of this process and its finished children. A job may be paused while it prepares."""
    return sum(os.times()[:4])


def forget_kernels() -> None:
    """Jobs share Triton's cache, except for those that time a cold compile."""
    os.environ["TRITON_CACHE_DIR"] = os.path.join(os.environ["TMPDIR"], "triton")


def load(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def save(path: Path, rows: list[Row]) -> None:
    """One row a line. A later measurement replaces an earlier one of the same thing."""
    latest = {(r["case"], r["metric"], r["implementation"]): r for r in rows}
    path.write_text("".join(json.dumps(latest[key]) + "\n" for key in sorted(latest)))
