"""Find launch settings for `fused_linear` on this GPU, and write its table.

    python -m tools.tune --seconds 300 qwen3-8b

It climbs from the entries that the table already has, so runs add up. A setting is timed inside a
chain of decoder layers, because kernels overlap under programmatic dependent launch: the fastest
kernel alone is not always the best neighbour.
"""

import argparse
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

import fusion_kernels
from fusion_kernels.hardware import card_of
from fusion_kernels.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.linear import config as settings
from fusion_kernels.linear.config import CUBLAS, TOKEN_BUCKETS, LinearConfig, Problem
from fusion_kernels.linear.fused_linear import FusedLinear
from tools import models
from tools.accuracy import relative_error
from tools.bench.attention import PAGE, Batch
from tools.bench.kernels import randn
from tools.timing import capture, gpu_time

_MIN_GAIN = 0.003  # Of the whole chain's time; less is noise.
_GUESSES = 2
_CHAIN_BYTES = 400e6  # Several times the size of L2.


def seeds(problem: Problem) -> list[LinearConfig]:
    if problem.tokens == 1:
        whole = min(next_power_of_2(problem.k), 4096)
        tiles = [(2, 1024, 4, 1), (4, 1024, 4, 1), (8, 1024, 8, 1), (2, whole, 8, 1)]
        tiles += [(4, 512, 2, 1), (8, 512, 4, 1)]
        tiles += [(rows, 1024, 4, min(cdiv(problem.k, 1024), 4)) for rows in (2, 4)]
        return [LinearConfig("gemv", *tile, prefetch=4096, early_start=True) for tile in tiles]
    splits = min(max(128 // cdiv(problem.n, 64), 2), 8)
    found = [
        LinearConfig("gemm", 16, 64, 4, 4, slices=4),
        LinearConfig("gemm", 32, 64, 4, 4, slices=4),
        LinearConfig("gemm", 32, 256, 4, 4),
        LinearConfig("gemm", 64, 128, 4, 5),
        LinearConfig("gemm", 64, 128, 4, 5, splits=splits),
        # Two of these fit on a multiprocessor at once.
        LinearConfig("gemm", 64, 64, 4, 5),
        LinearConfig("gemm", 64, 128, 4, 2 if problem.gated else 4, splits=splits),
        LinearConfig("gemm", 64, 128, 4, 2 if problem.gated else 4, splits=2 * splits),
        LinearConfig("gemm", 32, 64, 4, 4, slices=4, splits=2),
    ]
    if problem.norm and problem.tokens <= 16:
        found.append(replace(found[0], inline_norm=True))
    return [replace(config, prefetch=512) for config in found]


def neighbours(config: LinearConfig, problem: Problem) -> Iterator[LinearConfig]:
    def scaled(*names: str) -> Iterator[LinearConfig]:
        for factor in (2, 0.5):
            changes: dict[str, Any] = {name: int(getattr(config, name) * factor) for name in names}
            yield replace(config, **changes)

    yield replace(config, early_start=not config.early_start)
    yield from (replace(config, prefetch=size) for size in (0, 512, 2048, 4096))
    yield from scaled("block_n")
    yield from scaled("block_k")
    if config.kernel == "gemv":
        yield from scaled("num_stages")
        yield from scaled("num_warps")
        yield from scaled("block_n", "num_warps")
        return
    yield from scaled("slices", "num_warps") if config.slices > 1 else scaled("num_warps")
    yield from scaled("splits")
    yield from (replace(config, num_stages=config.num_stages + step) for step in (2, -1))
    if problem.norm:
        yield replace(config, inline_norm=not config.inline_norm)


def at_random(problem: Problem, rng: random.Random) -> LinearConfig:
    """Any sensible setting with enough programs to keep the card busy, to escape a local best."""
    while True:
        if problem.tokens == 1:
            choices = [(1, 2, 4, 8, 16), (512, 1024, 2048, 4096), (1, 2, 4, 8), (1, 2, 3, 4, 8)]
            config = LinearConfig("gemv", *map(rng.choice, choices))  # type: ignore[arg-type]
        else:
            slices = rng.choice((1, 1, 2, 4, 4, 8))
            config = LinearConfig(
                "gemm",
                block_n=rng.choice((64, 64, 128) if slices == 1 else (16, 32)),
                block_k=rng.choice((64, 128, 256, 512)),
                num_warps=slices if slices > 1 else rng.choice((4, 8)),
                num_stages=rng.choice((2, 3, 4, 6, 8)),
                slices=slices,
                splits=rng.choice((1, 1, 1, 2, 3, 4, 8)),
                inline_norm=problem.norm and problem.tokens <= 16 and rng.random() < 0.4,
            )
        config = replace(config, prefetch=rng.choice((0, 512)), early_start=rng.random() < 0.6)
        if is_sensible(config, problem) and cdiv(problem.n, config.block_n) * config.splits >= 60:
            return config


def is_sensible(config: LinearConfig, problem: Problem) -> bool:
    rows = config.block_n * (2 if problem.gated else 1)
    step = config.block_k * config.slices
    if (
        min(config.block_n, config.splits, config.num_warps) < 1
        or config.num_warps > 16
        or config.slices < 1
    ):
        return False
    if step * config.splits > next_power_of_2(problem.k):
        return False
    if config.kernel == "gemv":
        per_thread = rows * step // (32 * config.num_warps)
        held = per_thread * config.num_stages
        useful = 1 <= config.num_stages <= cdiv(problem.k, step) <= 32
        return useful and per_thread >= 8 and held <= 128
    shared_memory = 2 * config.num_stages * step * (rows + problem.tokens)
    fits = config.num_stages >= 2 and shared_memory <= 220_000 and min(config.block_n, step) >= 16
    accumulators = rows * problem.tokens * config.slices // (32 * config.num_warps)
    fits = fits and accumulators <= 128
    return fits and config.block_k >= 16 and not (config.inline_norm and config.splits > 1)


def example(problem: Problem, device: str) -> FusedLinear:
    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    weight = drawn(problem.n * (2 if problem.gated else 1), problem.k).mul_(problem.k**-0.5)
    x, added = drawn(problem.tokens, problem.k), drawn(problem.tokens, problem.k)
    norm = {"x_residual": added, "norm": True, "norm_weight": drawn(problem.k)}
    return FusedLinear.bind(
        x, [weight], [], activation="silu" if problem.gated else None, constant_weights=True,
        **(norm if problem.norm else {}),
    )  # fmt: skip


class _CompileOnly(Plan):
    def _first_launch(self, kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
        kernel.warmup(grid=(programs,), **arguments)._init_handles()


def _compile(candidate: tuple[Problem, LinearConfig]) -> bool:
    """Fill Triton's cache, in a worker process. False if the card cannot run it."""
    call = example(candidate[0], "meta")
    plan = _CompileOnly([t for _, t in call.tensors()], card_of(torch.device("cuda")), pdl=True)
    try:
        call.launch(plan, candidate[1])
    except triton.OutOfResources:
        return False
    return True


def attention_step(model: str, tokens: int) -> Callable[[], Any]:
    """RoPE and attention for `tokens` requests, at a short context."""
    shape = models.SHAPES[model]
    heads = (shape["num_attention_heads"], shape["num_key_value_heads"], shape["head_dim"])
    batch = Batch(heads, tokens, 1, 160)
    cache, k, angles = randn(*batch.shape), randn(tokens, *heads[1:]), randn(tokens, heads[2])
    caches, slots = cache.transpose(1, 2).chunk(2, -1), batch.table[:, 0] * PAGE

    def step() -> None:
        torch.ops.fusion.rope_kv_cache(batch.q, k, k, angles, angles, *caches, slots, paged=True)
        batch.ours(cache)

    step()
    return step


class Chain:
    """A model's linear layers at one token count, or its output head, and their best settings."""

    def __init__(
        self, model: str, problems: list[Problem], best: dict[Problem, LinearConfig]
    ) -> None:
        self.problems, self.best = problems, best
        size = sum(2 * p.n * p.k * (2 if p.gated else 1) for p in problems)
        depth = max(int(_CHAIN_BYTES // size) + 1, 2)
        self.layers = [[example(problem, "cuda") for problem in problems] for _ in range(depth)]
        self.exact = [call.reference() for call in self.layers[0]]
        self.scratch = torch.zeros(8, device="cuda")
        is_head = len(problems) == 1  # Sampling follows it, and overlaps with nothing.
        self.between = self.scratch.zero_ if is_head else attention_step(model, problems[0].tokens)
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
                    raise AssertionError(f"{config} is wrong for {self.problems[index]}")
            plan.finish(results)
            self.plans[index, config] = plan
        return self.plans[index, config]

    def time(self, changes: dict[Problem, LinearConfig]) -> float:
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

    def improve(self, problem: Problem, candidates: list[LinearConfig]) -> None:
        times = {config: self.time({problem: config}) for config in candidates}
        for config in sorted(times, key=times.__getitem__)[:2]:
            if self.time({problem: config}) < self.time({}) * (1 - _MIN_GAIN):
                self.best[problem] = config


def chains(model: str, buckets: list[int]) -> Iterator[list[Problem]]:
    for tokens in buckets:
        problems = [
            Problem(
                tokens, n // 2 if name == "gate_up" else n, k, name == "gate_up", norm=i % 2 == 0
            )
            for i, (name, (n, k)) in enumerate(models.linears(model).items())
        ]
        yield problems[:-1]
        if tokens == 1:
            yield problems[-1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=models.SHAPES)
    parser.add_argument("--tokens", nargs="+", type=int, choices=TOKEN_BUCKETS)
    parser.add_argument("--seconds", type=float, default=300, help="when to stop climbing")
    parser.add_argument("--out", type=Path, help="the table to write; by default the package's")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    workers = multiprocessing.get_context("spawn").Pool(os.cpu_count())

    arch = card_of(torch.device("cuda")).arch
    out = options.out or Path(fusion_kernels.__file__).with_name("tables") / f"{arch}.json"
    best = dict(settings.table(arch))
    buckets = options.tokens or list(TOKEN_BUCKETS)
    groups = [(model, group) for model in options.models for group in chains(model, buckets)]
    rng = random.Random()
    tried: set[tuple[Problem, LinearConfig]] = set()

    def untried(problem: Problem) -> list[LinearConfig]:
        current = best.get(problem, CUBLAS)
        near = seeds(problem) + (
            [] if current == CUBLAS else [current, *neighbours(current, problem)]
        )
        near += [at_random(problem, rng) for _ in range(_GUESSES)]
        new = [
            c for c in dict.fromkeys(near) if is_sensible(c, problem) and (problem, c) not in tried
        ]
        tried.update((problem, config) for config in new)
        return new

    def submit(group: list[Problem]) -> dict[Problem, Any]:
        return {
            p: [(c, workers.apply_async(_compile, [(p, c)])) for c in untried(p)] for p in group
        }

    queue = [(model, group, submit(group)) for model, group in groups]
    while queue and time.monotonic() < deadline:
        model, group, compiling = queue.pop(0)
        usable = {p: [c for c, done in compiling[p] if done.get()] for p in group}
        if not any(usable.values()):
            continue
        chain = Chain(model, group, best)
        for problem in sorted(group, key=lambda p: -p.n * p.k):
            chain.improve(problem, [*usable[problem], CUBLAS])
            best.setdefault(problem, CUBLAS)
        stock = chain.time(dict.fromkeys(group, CUBLAS))
        part = "head" if len(group) == 1 else "layer"
        print(
            f"{model} {part}, {group[0].tokens} tokens: {chain.time({}):.1f} us, cuBLAS {stock:.1f}"
        )
        out.write_text(settings.format_table(best, torch.cuda.get_device_name()))
        queue.append((model, group, submit(group)))
        del chain
        torch.cuda.empty_cache()
    workers.terminate()


if __name__ == "__main__":
    main()
