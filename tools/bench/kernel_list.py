"""Where a step's time goes: its kernels, with their launches and microseconds."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch

Launch = tuple[str, float, float]
"""A kernel's name, start and end."""
_PAUSE = "spin_kernel"
"""That of `torch.cuda._sleep`, with which each step must begin."""


def of(step: Callable[[], None], repeats: int = 9) -> list[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            step()
    on_gpu = [x for x in profile.events() if x.device_type == torch.profiler.DeviceType.CUDA]
    return summarise((x.name, x.time_range.start, x.time_range.end) for x in on_gpu)


def summarise(launches: Iterable[Launch]) -> list[str]:
    """A kernel that starts early is charged from the end of the one before it.

    Each launch counts with its median over the steps, since other processes interrupt some.
    """
    steps: list[dict[str, list[float]]] = []
    busy_until = 0.0
    for name, start, end in sorted(launches, key=lambda launch: launch[1]):
        if _PAUSE in name:
            steps.append(defaultdict(list))
        elif steps:
            steps[-1][name].append(max(0, end - max(start, busy_until)))
        busy_until = max(busy_until, end)
    rows = []
    for name in {name for step in steps for name in step}:
        count = statistics.mode(len(step[name]) for step in steps)
        alike = zip(*(step[name] for step in steps if len(step[name]) == count), strict=True)
        rows += [(sum(map(statistics.median, alike)), count, name[:110])] * bool(count)
    total = sum(us for us, _, _ in rows), sum(count for _, count, _ in rows), "in all"
    return [f"{us:9.1f} us {n:5} x {name}" for us, n, name in (total, *sorted(rows, reverse=True))]
