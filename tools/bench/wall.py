"""Wall times that two sides can be compared by, on a host whose speed drifts."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

from fusion_passes.timing import Timing, wall_samples

ROUNDS = 8
_CHUNK_FRAMES = 136
"""So many frames of `_deeper` fill one 16 KiB chunk of CPython's stack."""


def _deeper(frames: int, work: Callable[[], Any]) -> Any:
    return _deeper(frames - 1, work) if frames else work()


def in_turns(
    measure: Callable[[], float], rounds: int = ROUNDS
) -> Generator[None, None, list[float]]:
    """One result for each round, each after a turn of the rivals and at another depth of the stack.

    A call that crosses the end of a chunk maps and unmaps the next one. Which calls do so depends
    on the caller's depth, so at one fixed depth either side can be unlucky in every sample.
    """
    results = []
    for index in range(rounds):
        yield None
        results.append(_deeper(index * _CHUNK_FRAMES // rounds, measure))
    return results


def wall_time_in_turns(
    work: Callable[[], Any], samples: int, rounds: int = ROUNDS
) -> Generator[None, None, Timing]:
    """The median over the rounds of each round's fastest sample."""
    return Timing.of((yield from in_turns(lambda: min(wall_samples(work, samples)), rounds)))


def side_by_side(
    measure: Callable[[str], float], sides: Sequence[str], rounds: int = ROUNDS
) -> dict[str, Timing]:
    """The same turns for sides that share a process: each one's median over the rounds."""
    results: dict[str, list[float]] = {side: [] for side in sides}
    for index in range(rounds):
        for side in reversed(sides) if index % 2 else sides:
            results[side].append(_deeper(index * _CHUNK_FRAMES // rounds, partial(measure, side)))
    return {side: Timing.of(samples) for side, samples in results.items()}
