"""Spreading the runs of `fusion-passes tune` over this machine's cores and memory."""

import os
from collections.abc import Sequence
from dataclasses import replace

import torch

from fusion_kernels.runtime.launch import cdiv
from fusion_passes.cli.outcome import host_memory
from fusion_passes.cli.trials import Job
from fusion_passes.tuning.processes import JobFailed, side_by_side
from fusion_passes.tuning.settle import Steps

_BESIDE_WEIGHTS = {"transformers": 2.5e9, "vllm": 5e9}
"""A process's context, caches and activations, on the GPU and on the host."""


class Crew:
    """For jobs in `host` whose model has `weights` bytes."""

    def __init__(self, host: str, weights: float, quiet: bool = True) -> None:
        beside, self._quiet = _BESIDE_WEIGHTS[host], quiet
        fitting = min(
            host_memory() / 2 / beside, torch.cuda.mem_get_info()[0] / (1.2 * weights + beside)
        )
        self._cores = len(os.sched_getaffinity(0))
        self.size = max(min(int(fitting), 2 * self._cores), 1)
        """The most processes at once."""

    def run(self, jobs: Sequence[Job]) -> list[Steps]:
        """All have the same batches. transformers compiles each anew, so they are shared out."""
        batches, parts = jobs[0].batches, 1
        if jobs[0].host == "transformers":
            most = max(min(cdiv(self._cores, len(jobs)), self.size // len(jobs)), 1)
            parts = cdiv(len(batches), cdiv(len(batches), most))
        pieces = [replace(job, batches=batches[n::parts]) for n in range(parts) for job in jobs]
        found = []
        for start in range(0, len(pieces), self.size):
            found += self._together(pieces[start : start + self.size])
        results, recurring = [Steps() for _ in jobs], set[str | None]()
        for index, (piece, steps) in enumerate(zip(pieces, found, strict=True)):
            # The others may be the cause. A faulty op fails alike in many jobs, and one proves it.
            is_suspect = steps.lacks_memory or steps.failure not in recurring
            if steps.failure and is_suspect and self.size > 1:
                (steps,) = self._together([piece])
                recurring.add(steps.failure)
            results[index % len(jobs)].add(steps)
        return results

    def _together(self, jobs: Sequence[Job]) -> list[Steps]:
        return [
            Steps(failure=str(x), lacks_memory=x.was_killed) if isinstance(x, JobFailed) else x
            for x in side_by_side(jobs, self._quiet)
        ]
