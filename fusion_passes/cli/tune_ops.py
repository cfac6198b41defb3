"""The second half of `fusion-passes tune`: which ops pay on this card, judged by the whole step."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fusion_kernels.cards.card import Card
from fusion_kernels.cards.verdicts import TOGETHER, Verdict
from fusion_passes.cli.crew import Crew
from fusion_passes.cli.models import Requests, Source, experts_of
from fusion_passes.cli.outcome import Answer, Exit, Failure, columns, progress
from fusion_passes.cli.trials import Job
from fusion_passes.tuning.settle import LOSS, Settling, Steps

_ROUND = 7
"""The most ops in a round."""


def settle_ops(
    source: Source,
    card: Card,
    options: Any,
    stored: list[Verdict],
    keep: Callable[[list[Verdict]], None],
    deadline: float,
) -> Answer:
    """`keep` is given the new verdicts after each round."""
    dtype, batches = getattr(torch, options.dtype), sorted({*options.tokens})
    try:
        model = source.build("meta", dtype, options.layers)
    except Failure as failure:
        return _nothing(str(failure))
    if options.host == "transformers" and Requests(model, 1).cache is None:
        return _nothing(f"{source.name} has no static cache in transformers; try --host vllm")
    crew = Crew(options.host, sum(x.nbytes for x in model.parameters()), not options.traceback)
    job = Job(
        source.name, source.trusted, options.layers, options.tp, options.host, options.dtype,
        batches, card,
    )  # fmt: skip

    def run(lists: list[list[Verdict] | None]) -> list[Steps]:
        progress(f"Compiling the step in {options.host}, in {len(lists)} variants")
        return crew.run([replace(job, verdicts=each) for each in lists])

    has_experts = bool(experts_of(model.config))
    settling = Settling(run, _name_of(source), stored, batches, dtype, has_experts)
    if obstacle := settling.obstacle:
        return _nothing(obstacle + "; --layers makes it smaller" * settling.host.lacks_memory)
    for ops in settling.rounds(min(max(crew.size - 1, 3), _ROUND), deadline):
        keep([settling.found[op] for op in ops])
        progress(f"Timed with and without {', '.join(ops)}")
    return _answer(settling, batches, options.host)


def _name_of(source: Source) -> str:
    """The same for a model wherever it lies."""
    settings = source.whole.to_dict() | {"_name_or_path": "", "transformers_version": ""}
    text = json.dumps(settings, default=str).replace(source.location, "")
    return f"{source.whole.model_type} {hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _nothing(cause: str) -> Answer:
    return Answer(f"No op was timed: {cause}", {"verdicts": [], "not_timed": cause})


def _answer(settling: Settling, batches: list[int], host: str) -> Answer:
    rows, notes = [["Gain of the step", *(f"Batch {n}" for n in batches), "On at"]], []

    def add(name: str, gains: dict[int, float] | str, on_at: str = "") -> None:
        if isinstance(gains, str):
            notes.append(f"{name}: {gains}")
            gains = {}
        rows.append([name, *(f"{gains[n]:.2f}x" if n in gains else "" for n in batches), on_at])

    for op, gains in settling.tried.items():
        add(op, gains, ", ".join(map(str, settling.now.batches_with(op))) or "none")
    if together := sorted(op for op, x in settling.found.items() if x.remark == TOGETHER):
        notes.append(f"Turned on together: {', '.join(together)}")
    whole = {
        when: settling.fault(steps) or steps.gains_over(settling.host)
        for when, steps in (("before", settling.before), ("after", settling.now))
    }
    for when, gains in whole.items():
        add(f"All passes, {when} the verdicts", gains)
    if left := settling.untried():
        notes.append(f"Not timed alone: {', '.join(left)}; run it again, or give it more --seconds")
    code, after = Exit.OK, whole["after"]
    if isinstance(after, str):
        code = Exit.UNAVAILABLE if settling.now.lacks_memory else Exit.FAILED
    elif slower := [str(n) for n in batches if after[n] < LOSS]:
        notes.append(f"At batch {', '.join(slower)}, {host} is faster without the passes.")
    data = {"verdicts": [*map(vars, settling.found.values())], "gains": settling.tried | whole}
    return Answer("\n".join([columns(rows), *notes]), data, code)
