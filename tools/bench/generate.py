"""`generate()` by the wall clock: eager, with Inductor over a static cache, and accelerated."""

import statistics
import time
from functools import partial
from itertools import pairwise
from typing import Any

import torch

import fusion_passes
from fusion_passes.timing import gpu_time
from tools.bench import sharing
from tools.bench.huggingface import HYBRID, NEW_TOKENS, PROMPT, _model
from tools.bench.jobs import Job, Measurements, row
from tools.bench.wall import wall_time_in_turns

_SIDES = ("eager", "inductor", "ours")
_CHOICES: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8},
}


class _Stopwatch:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.started, self.arrivals = time.perf_counter(), list[float]()

    def put(self, tokens: Any) -> None:
        self.arrivals.append(1e6 * (time.perf_counter() - self.started))

    def end(self) -> None:
        pass


def wall(name: str, batch: int, implementation: str) -> Measurements:
    model, ids = _model(name, None), torch.randint(1, 1000, (batch, PROMPT), device="cuda")
    options: dict[str, Any] = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    if implementation == "inductor":
        options["cache_implementation"] = "static"
    elif implementation == "ours":
        fusion_passes.accelerate(model)

    def run(choice: str, streamer: Any = None) -> None:
        model.generate(ids, **options, **_CHOICES[choice], pad_token_id=0, streamer=streamer)

    # Eager decoding takes seconds, and its sampling is a small part of that.
    choices = list(_CHOICES)[: 1 if implementation == "eager" else None]
    for choice in choices:
        run(choice)
    if implementation == "ours":
        skipped = fusion_passes.report_of(model).skipped
        assert not [each for each in skipped if each.pass_name == "generate"], skipped
    yield None

    for index, choice in enumerate(choices):
        case = f"generate() {name}, batch {batch}, {choice}"
        run(choice, watch := _Stopwatch())
        whole: Any = watch.arrivals[-1] / NEW_TOKENS
        if implementation != "eager":
            timing = yield from wall_time_in_turns(partial(run, choice), samples=1, rounds=2)
            whole = timing.per(NEW_TOKENS)
        yield row(case, "wall us a token", implementation, whole)
        _, *arrivals = watch.arrivals
        gaps = [later - earlier for earlier, later in pairwise(arrivals)]
        yield row(case, "wall us to the first token", implementation, arrivals[0])
        yield row(case, "wall us between tokens", implementation, statistics.median(gaps))
        if implementation == "ours":  # The buffers have room for these steps past the end.
            program = list(model.generate.loop._decoders[model]._programs.values())[index]
            yield row(case, "GPU us", implementation, gpu_time(program.run, samples=41))


def jobs() -> list[Job]:
    return [
        Job(
            wall,
            {"name": name, "batch": batch, "implementation": side},
            sharing.gigabytes(name) + 2,
            f"generate {name} {batch}",
        )
        for name in ("qwen3-0.6b", "qwen3-8b", HYBRID)
        for batch in (1, 8)
        for side in _SIDES
    ]
