"""The second half of `fusion-passes tune`: which ops pay on this card, judged by the whole step."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fusion_kernels.cards.card import Card
from fusion_kernels.cards.verdicts import Verdict
from fusion_kernels.linear.config import TOKEN_BUCKETS
from fusion_passes.cli.bench import as_checkpoint
from fusion_passes.cli.models import Requests, Source, experts_of
from fusion_passes.cli.outcome import Answer, Exit, columns, progress
from fusion_passes.cli.trials import Job
from fusion_passes.tuning.processes import JobFailed, side_by_side
from fusion_passes.tuning.settle import Settling, Steps

_MAX_PROCESSES = 8
_BESIDE_WEIGHTS = 5e9
"""A process's context, caches and activations, on the GPU and on the host."""


def settle_ops(
    source: Source,
    card: Card,
    options: Any,
    stored: list[Verdict],
    keep: Callable[[list[Verdict]], None],
    deadline: float,
) -> Answer:
    """`keep` is given the new verdicts after each round."""
    dtype, batches = getattr(torch, options.dtype), sorted({*(options.tokens or TOKEN_BUCKETS)})
    model = source.build("meta", dtype, options.layers)
    if options.host == "transformers" and Requests(model, 1).cache is None:
        return _nothing(f"{source.name} has no static cache in transformers; try --host vllm")
    at_once = _processes(1.5 * sum(each.nbytes for each in model.parameters()))
    with as_checkpoint(source, options.layers) as folder:
        job = Job(folder, source.trusted, options.host, options.dtype, batches, card)

        def run(lists: list[list[Verdict] | None]) -> list[Steps]:
            jobs, results = [replace(job, verdicts=each) for each in lists], []
            for start in range(0, len(jobs), at_once):
                results += side_by_side(jobs[start : start + at_once], not options.traceback)
            return [Steps(failure=str(x)) if isinstance(x, JobFailed) else x for x in results]

        progress(f"Compiling the step in {options.host}, in up to {at_once} processes")
        name = source.name + f" over {options.tp} ranks" * (options.tp > 1)
        settling = Settling(run, name, stored, dtype, bool(experts_of(model.config)))
        if failure := settling.host.failure:
            hint = "; --layers makes the model smaller" * ("memory" in failure.lower())
            return _nothing(f"the step fails without the passes ({failure}){hint}")
        for ops in settling.rounds(max(at_once - 1, 3), deadline):
            keep([*settling.found.values()])
            progress(f"Timed with and without {', '.join(ops)}")
    return _answer(settling, batches, options.host)


def _processes(weights: float) -> int:
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2 / _BESIDE_WEIGHTS
    gpu = torch.cuda.mem_get_info()[0] / (weights + _BESIDE_WEIGHTS)
    return max(int(min(len(os.sched_getaffinity(0)) / 2, host, gpu, _MAX_PROCESSES)), 1)


def _nothing(cause: str) -> Answer:
    return Answer(f"No op was timed: {cause}", {"verdicts": [], "not_timed": cause})


def _answer(settling: Settling, batches: list[int], host: str) -> Answer:
    rows, notes = [["Gain of the step", *(f"Batch {n}" for n in batches), "On at"]], []

    def add(name: str, gains: dict[int, float] | str, verdict: str = "") -> None:
        if isinstance(gains, str):
            notes.append(f"{name}: {gains}")
        cells = ["" if isinstance(gains, str) else f"{gains[n]:.2f}x" for n in batches]
        rows.append([name, *cells, verdict])

    for op, gains in settling.tried.items():
        if found := settling.found.get(op):
            add(op, gains, ", ".join(str(n) for n in batches if not found.losses[n]) or "none")
        else:
            add(op, gains, "as before")
    whole = {
        when: settling.fault(steps) or steps.gains_over(settling.host)
        for when, steps in (("before", settling.before), ("after", settling.now))
    }
    for when, gains in whole.items():
        add(f"All passes, {when}", gains)
    if left := settling.untried():
        notes.append(f"Not reached: {', '.join(left)}; run it again, or give it more --seconds")
    if is_faulty := isinstance(whole["after"], str):
        notes.append(f"Do not use the passes for this model in {host} on this card.")
    data = {"verdicts": [*map(vars, settling.found.values())], "gains": settling.tried | whole}
    return Answer("\n".join([columns(rows), *notes]), data, Exit.FAILED if is_faulty else Exit.OK)
