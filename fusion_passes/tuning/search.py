"""Finding launch settings for `fused_linear` on this GPU.

It climbs from the settings that it is given, so runs add up. A setting is timed inside a chain of
decoder layers, because kernels overlap under programmatic dependent launch: the fastest kernel
alone is not always the best neighbour.
"""

import contextlib
import functools
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from fusion_kernels.cards.card import card_of
from fusion_kernels.linear.config import CUBLAS, LinearConfig, LinearSizes, untuned_config
from fusion_kernels.linear.fused_linear import FusedLinear
from fusion_kernels.runtime.launch import Plan
from fusion_passes.testing.accuracy import relative_error
from fusion_passes.timing import capture, gpu_time
from fusion_passes.tuning.candidates import at_random, by_rule, is_sensible, neighbours, seeds
from fusion_passes.tuning.processes import adopt, environment, starter

Heads = tuple[int, int, int]
"""Query heads, KV heads and their size."""

_MIN_GAIN = 0.003  # Of the whole chain's time; less is noise.
_GUESSES = 2
_PER_VISIT = 4  # Settings for each problem, so that a short search reaches every group.
_CHAIN_BYTES = 400e6  # Several times the size of L2.
_MAX_DEPTH = 64
_COMPILE_SECONDS = 120
_MAX_WORKERS = 16  # Each has a CUDA context.


@dataclass
class Round:
    """One visit to a group of problems. The times are for one of each, with attention between."""

    problems: list[LinearSizes]
    us: float
    cublas_us: float


class WrongResult(AssertionError):
    """A setting's kernel does not compute what the reference does."""


def _randn(*shape: int, device: str = "cuda") -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def example(sizes: LinearSizes, device: str) -> FusedLinear:
    drawn = functools.partial(_randn, device=device)
    weight = drawn(sizes.n * (2 if sizes.gated else 1), sizes.k).mul_(sizes.k**-0.5)
    x, added = drawn(sizes.tokens, sizes.k), drawn(sizes.tokens, sizes.k)
    norm = {"x_residual": added, "norm": True, "norm_weight": drawn(sizes.k)}
    return FusedLinear.bind(
        x, [weight], [], activation="silu" if sizes.gated else None, constant_weights=True,
        **(norm if sizes.norm else {}),
    )  # fmt: skip


class _CompileOnly(Plan):
    def _first_launch(self, kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
        kernel.warmup(grid=(programs,), **arguments)._init_handles()


def _compile(candidate: tuple[LinearSizes, LinearConfig]) -> bool:
    """Fill Triton's cache, in a worker process. False if the card cannot run it."""
    call = example(candidate[0], "meta")
    plan = _CompileOnly([t for _, t in call.tensors()], card_of(torch.device("cuda")), pdl=True)
    try:
        call.launch(plan, candidate[1])
    except (triton.TritonError, RuntimeError):  # Mostly too little shared memory.
        return False
    return True


def _has_compiled(job: Any) -> bool:
    try:
        return job.get(_COMPILE_SECONDS)
    except multiprocessing.TimeoutError:  # A worker that was killed never answers.
        return False


def attention_step(heads: Heads, tokens: int) -> Callable[[], Any]:
    """RoPE and attention for `tokens` requests, at a short context."""
    blocks, page = 10, 16
    q, k = (_randn(tokens, count, heads[2]) for count in heads[:2])
    angles, cache = _randn(tokens, heads[2]), _randn(tokens * blocks, page, heads[1], 2 * heads[2])
    caches = cache.transpose(1, 2).chunk(2, -1)
    table = torch.arange(tokens * blocks, device=q.device).int().view(tokens, blocks)
    starts, slots = torch.arange(tokens + 1, device=q.device).int(), table[:, 0] * page
    lengths, ops = torch.full_like(slots, blocks * page), torch.ops.fusion

    def step() -> None:
        ops.rope_kv_cache(q, k, k, angles, angles, *caches, slots, paged=True)
        ops.paged_attention(
            q, *caches, table, starts, lengths, max_query_len=1, settled_tables=True
        )

    step()
    return step


class Chain:
    """A model's linear layers at one token count, or its output head, and their best settings."""

    def __init__(
        self, heads: Heads, problems: list[LinearSizes], best: dict[LinearSizes, LinearConfig]
    ) -> None:
        self.problems, self.best = problems, best
        size = sum(2 * p.n * p.k * (2 if p.gated else 1) for p in problems)
        depth = min(max(int(_CHAIN_BYTES // size) + 1, 2), _MAX_DEPTH)
        self.layers = [[example(sizes, "cuda") for sizes in problems] for _ in range(depth)]
        self.exact = [call.reference() for call in self.layers[0]]
        self.scratch = torch.zeros(8, device="cuda")
        is_head = len(problems) == 1  # Sampling follows it, and overlaps with nothing.
        self.between = self.scratch.zero_ if is_head else attention_step(heads, problems[0].tokens)
        self.pool = torch.cuda.graph_pool_handle()
        self.keep_pool = capture(self.scratch.clone, self.pool)
        self.plans: dict[tuple[int, LinearConfig], Plan] = {}

    def _plan(self, index: int, config: LinearConfig) -> Plan:
        if (index, config) not in self.plans:
            call = self.layers[0][index]
            plan = Plan([t for _, t in call.tensors()], card_of(call.x.device), pdl=True)
            results = call.launch(plan, config)
            for result, exact in zip(results, self.exact[index], strict=True):
                if not relative_error(result, exact) < 0.01:
                    raise WrongResult(f"{config} is wrong for {self.problems[index]}")
            plan.finish(results)
            self.plans[index, config] = plan
        return self.plans[index, config]

    def time(self, changes: dict[LinearSizes, LinearConfig]) -> float:
        """Microseconds for each layer."""
        configs = self.best | changes
        plans = [self._plan(i, configs.get(p, CUBLAS)) for i, p in enumerate(self.problems)]

        def work() -> None:
            for layer in self.layers:
                for index, (plan, call) in enumerate(zip(plans, layer, strict=True)):
                    plan.replay([tensor for _, tensor in call.tensors()])
                    if index == 0:
                        self.between()

        return gpu_time(capture(work, self.pool).replay, samples=7).us / len(self.layers)

    def begin_with(self, configs: dict[LinearSizes, LinearConfig]) -> None:
        """All at once: a kernel of ours among those of cuBLAS has none to overlap with."""
        with contextlib.suppress(WrongResult):
            if configs and self.time(configs) < self.time({}):
                self.best |= configs

    def improve(self, sizes: LinearSizes, candidates: list[LinearConfig]) -> None:
        times = {}
        for config in candidates:
            with contextlib.suppress(WrongResult):
                times[config] = self.time({sizes: config})
        for config in sorted(times, key=times.__getitem__)[:2]:
            if self.time({sizes: config}) < self.time({}) * (1 - _MIN_GAIN):
                self.best[sizes] = config


def climb(
    groups: list[tuple[Heads, list[LinearSizes]]],
    best: dict[LinearSizes, LinearConfig],
    seconds: float,
) -> Iterator[Round]:
    """Improve `best` in place. A group is the problems of one layer at one token count.

    Each group is visited at least once, however long that takes.
    """
    deadline, rng = time.monotonic() + seconds, random.Random()
    card = card_of(torch.device("cuda"))
    tried: set[tuple[LinearSizes, LinearConfig]] = set()

    def in_use(sizes: LinearSizes) -> LinearConfig:
        """What a new setting has to beat."""
        return best.get(sizes) or untuned_config(sizes, card)

    def untried(sizes: LinearSizes) -> list[LinearConfig]:
        current = in_use(sizes)
        others = seeds(sizes) + ([] if current == CUBLAS else [*neighbours(current, sizes)])
        others += filter(None, (at_random(sizes, rng) for _ in range(_GUESSES)))
        near = [current, by_rule(sizes, card), *(c for c in others if is_sensible(c, sizes))]
        new = [c for c in dict.fromkeys(near) if c != CUBLAS and (sizes, c) not in tried]
        tried.update((sizes, config) for config in new[:_PER_VISIT])
        return new[:_PER_VISIT]

    def submit(group: list[LinearSizes]) -> dict[LinearSizes, Any]:
        return {
            p: [(c, workers.apply_async(_compile, [(p, c)])) for c in untried(p)] for p in group
        }

    count = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
    with starter().Pool(count, adopt, [environment()]) as workers:
        queue, unvisited = [(heads, x, submit(x)) for heads, x in groups], len(groups)
        while queue and (unvisited > 0 or time.monotonic() < deadline):
            (heads, group, compiling), unvisited = queue.pop(0), unvisited - 1
            if not any(compiling.values()):
                continue
            usable = {p: [c for c, done in compiling[p] if _has_compiled(done)] for p in group}
            best |= {sizes: in_use(sizes) for sizes in group}
            chain = Chain(heads, group, best)
            chain.begin_with({p: c for p in group if (c := by_rule(p, card)) in usable[p]})
            for sizes in sorted(group, key=lambda p: -p.n * p.k):
                chain.improve(sizes, [*usable[sizes], CUBLAS])
            yield Round(group, chain.time({}), chain.time(dict.fromkeys(group, CUBLAS)))
            if time.monotonic() < deadline:
                queue.append((heads, group, submit(group)))
            del chain
            torch.cuda.empty_cache()
