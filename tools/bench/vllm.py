"""vLLM with and without our passes: steps, start-up, and our RoPE kernel against its ops."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import fusion_kernels
from fusion_passes.timing import Timing, copy_bandwidth
from fusion_passes.vllm.timing import ENVIRONMENT, StepTimer, generator, randomise_weights
from tools import checkpoints, models
from tools.bench import kernel_list, sharing
from tools.bench.engines import ENGINES, PROMPT, Engine, engine_options
from tools.bench.jobs import UNTIMED, Job, Measurements, choices, cpu_seconds, forget_kernels, row
from tools.bench.kernels import HEAD_DIM, KV_HEADS, Q_HEADS, TOKENS, randn, time_calls
from tools.bench.wall import in_turns, wall_time_in_turns

_ROUNDS, _STEPS = 4, 10
_PREFILL_ROUNDS = 12
"""A prefill outside CUDA graphs waits for the host, whose speed varies more than the GPU's."""
_HEAD_START = 16_000_000
"""In cycles. In that time the host queues a whole step."""
_TIMED_START = """
import json, os, sys
from vllm import LLM
from vllm.model_executor.models import registry
import vllm.v1.worker.gpu_worker
registry._run_in_subprocess = lambda function: function()
before = sum(os.times()[:4])
llm = LLM(**json.loads(sys.argv[1]))
print(sum(os.times()[:4]) - before, flush=True)
os._exit(0)
"""


def import_engine(engine: Engine) -> None:
    """With the model's class, which vLLM would otherwise inspect in yet another process."""
    os.environ.update(ENVIRONMENT)
    from vllm import LLM, ModelRegistry  # noqa: F401

    (name,) = models.for_vllm(models.config(engine.model))[0].architectures
    for each in (name, "Qwen3_5MTP") if engine.drafts else (name,):
        ModelRegistry.register_model(each, ModelRegistry.models[each].load_model_cls())


def _start(engine: Engine, implementation: str) -> tuple[Any, float]:
    """An engine, and the bytes that it does not hold because its layers share weights."""
    from vllm import LLM

    is_mixture = engine.model in models.MOE_SHAPES | models.LATENT_SHAPES
    if is_mixture or engine.stored in checkpoints.FOUR_BIT:
        randomise_weights(telling=True)
    sharing.share_autotuning()
    sharing.share_dummy_weights()
    llm = LLM(**engine.options(implementation))

    def finish(model: Any) -> float:
        for name, weight in model.named_parameters():
            if is_mixture and "embed" in name:  # Each token then chooses experts of its own.
                weight.data.mul_(2**15)
        return sharing.saved_bytes(model)

    return llm, llm.apply_model(finish)[0]


def steps(engine: Engine, implementation: str) -> Measurements:
    if engine.is_cold:
        forget_kernels()
    started = cpu_seconds()
    llm, saved = _start(engine, implementation)
    start_up = cpu_seconds() - started
    (timer,) = llm.collective_rpc(lambda worker: StepTimer(worker))
    generate, label = generator(llm), f"vLLM {engine.name}"
    for batch in engine.batches:
        generate(batch, engine.prompt, 3)
    prefill = functools.partial(generate, 1, engine.prefill, 1)
    prefill()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    generate(engine.step_tokens // engine.prefill, engine.prefill, 1)
    peak = torch.cuda.max_memory_allocated() + saved - engine.cache_bytes
    yield None

    for batch in engine.batches:
        case = f"{label}, batch {batch}" + f" at {engine.prompt}" * (engine.prompt != PROMPT)
        with _decoding(llm, timer, engine, batch) as step:
            yield from _decode_rows(step, timer, case, implementation, batch, engine.drafts)
    case = f"{label}, prefill {engine.prefill}"
    wall = yield from wall_time_in_turns(prefill, samples=2, rounds=_PREFILL_ROUNDS)
    yield row(case, "wall us", implementation, wall)
    timer.start(head_start=int(3000 * wall.us))  # In cycles: 1.5 times the host's time.
    for _ in range(4):
        prefill()
    yield row(case, "GPU us", implementation, timer.gpu_time(engine.prefill))
    yield row(case, "peak MB", implementation, peak / 1e6)
    if engine.prompt == PROMPT:
        metric = "cold CPU s" if engine.is_cold else "CPU s"
        yield row(f"{label}, start-up", metric, implementation, start_up)
    if listed := [batch for batch in engine.batches if batch in choices().kernels]:
        yield UNTIMED
    for batch in listed:
        with _decoding(llm, timer, engine, batch) as step:
            print(f"Kernels of {label}, batch {batch}, {implementation}:")
            print(*kernel_list.of(functools.partial(step, 1, _HEAD_START * 3)), sep="\n")


@contextlib.contextmanager
def _decoding(llm: Any, timer: StepTimer, engine: Engine, batch: int) -> Iterator[Any]:
    """A function that steps one batch of requests, all of which are past their prompts."""
    from vllm import SamplingParams

    def step(count: int, head_start: int = 0) -> None:
        timer.start(head_start)
        for _ in range(count):
            llm.llm_engine.step()
        torch.cuda.synchronize()

    sampling = SamplingParams(
        temperature=0, max_tokens=engine.new_tokens, ignore_eos=True, detokenize=False
    )
    prompts = torch.randint(1000, (batch, engine.prompt)).tolist()
    add = llm.llm_engine.add_request
    names = [add(f"{batch}-{i}", {"prompt_token_ids": x}, sampling) for i, x in enumerate(prompts)]
    step(3 + batch * engine.prompt // (engine.step_tokens - batch))
    yield step
    llm.llm_engine.abort_request(names, internal=True)
    step(2)


def _decode_rows(
    step: Any, timer: StepTimer, case: str, implementation: str, batch: int, drafts: int
) -> Measurements:
    tokens = batch * (1 + drafts)

    def mean_step() -> float:
        step(_STEPS)
        return statistics.mean(timer.wall_samples(tokens)[3:])  # The queue is full by then.

    step(_STEPS, _HEAD_START * (3 if drafts else 1))
    yield row(case, "GPU us", implementation, timer.gpu_time(tokens))
    wall = yield from in_turns(mean_step, _ROUNDS)
    yield row(case, "wall us", implementation, Timing.of(wall))


def start_up(name: str, implementation: str) -> Measurements:
    """With vLLM's default CUDA-graph sizes. Only the warm start has the machine to itself."""
    forget_kernels()

    def start(**memory: Any) -> str:
        program = "import json, os, sys, vllm; vllm.LLM(**json.loads(sys.argv[1])); os._exit(0)"
        command = [sys.executable, "-c", program, json.dumps(options | memory)]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        assert done.returncode == 0, done.stdout
        return done.stdout

    options, case = engine_options(name, implementation), f"vLLM {name}, start-up"
    started = cpu_seconds()
    start(kv_cache_memory_bytes=2**30, gpu_memory_utilization=0.01)
    cold = cpu_seconds() - started
    yield None
    yield row(case, "cold s", implementation, cold)
    started = time.monotonic()
    log = start(gpu_memory_utilization=0.1)
    warm = time.monotonic() - started
    assert "Directly load" in log, "the second start did not find the cache"
    capacity = re.findall(r"KV cache size: ([\d,]+) tokens", log)[0].replace(",", "")
    yield row(case, "warm s", implementation, warm)
    yield row(case, "KV-cache tokens", implementation, int(capacity))


def restart(engine: Engine, implementation: str) -> Measurements:
    """Two starts on one set of caches, in CPU time from after vLLM's import."""
    forget_kernels()
    options = engine.options(implementation)
    if choices().share_weights:
        options["worker_cls"] = "tools.bench.worker.Worker"
    seconds = {}
    for metric in ("cold CPU s", "warm CPU s"):
        command = [sys.executable, "-c", _TIMED_START, json.dumps(options)]
        log = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        print(log)
        seconds[metric] = float(log.split()[-1])
    yield None
    for metric, spent in seconds.items():
        yield row(f"vLLM {engine.name}, start-up", metric, implementation, spent)


def paged_kernel() -> Measurements:
    """From the packed projection to q and a filled cache, at Qwen3-8B's sizes."""
    from vllm import _custom_ops as ops

    fusion_kernels.set_pdl(False)
    heads = (Q_HEADS, KV_HEADS, KV_HEADS)
    table, q_weight, k_weight = randn(32768, HEAD_DIM), randn(HEAD_DIM), randn(HEAD_DIM)
    one = torch.ones((), device="cuda")

    def split(qkv: Tensor) -> Any:
        return qkv.unflatten(1, (-1, HEAD_DIM)).split(heads, 1)

    def write(k: Tensor, v: Tensor, cache: Tensor, slots: Tensor) -> None:
        ops.reshape_and_cache_flash(k, v, *cache.split(HEAD_DIM, 3), slots, "auto", one, one)

    def native(qkv: Tensor, positions: Tensor) -> Any:
        cos, sin = table[positions, None].chunk(2, -1)

        def turn(x: Tensor, weight: Tensor) -> Tensor:
            a, b = torch.nn.functional.rms_norm(x, (HEAD_DIM,), weight, 1e-6).chunk(2, -1)
            return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)

        q, k, _ = split(qkv)
        return turn(q, q_weight), turn(k, k_weight)

    # As vLLM compiles it: once for all token counts, with q and k side by side in one kernel.
    options: dict[str, Any] = {"combo_kernels": True, "benchmark_combo_kernel": True}
    compiled = torch.compile(native, options=options)

    def unfused(qkv: Tensor, positions: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
        q, k = compiled(qkv, positions)
        write(k, split(qkv)[2], cache, slots)
        return q

    def fused(qkv: Tensor, positions: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
        ops.fused_qk_norm_rope(
            qkv, *heads, HEAD_DIM, 1e-6, q_weight, k_weight, table, True, positions
        )
        q, k, v = split(qkv)
        write(k, v, cache, slots)
        return q

    def ours(qkv: Tensor, positions: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
        return torch.ops.fusion.rope_kv_cache(
            *split(qkv), *table.chunk(2, 1), *cache.transpose(1, 2).split(HEAD_DIM, 3), slots,
            positions, q_weight, k_weight, norm="head", paged=True,
        )[0]  # fmt: skip

    def example(tokens: int) -> list[Tensor]:
        cache = torch.zeros_like(randn(tokens // 16 + 1, 16, KV_HEADS, 2 * HEAD_DIM))
        positions = torch.arange(tokens, device="cuda")
        return [randn(tokens, sum(heads) * HEAD_DIM), positions, cache, positions.clone()]

    implementations = {"vLLM": unfused, "vLLM's fusion": fused, "ours": ours}
    inputs = example(TOKENS[-1])
    for tensor in inputs[:2]:
        torch._dynamo.mark_dynamic(tensor, 0)
    compiled(*inputs[:2])
    for tokens in TOKENS[:2]:
        inputs, results = example(tokens), []
        for function in implementations.values():
            copies = [tensor.clone() for tensor in inputs]
            results.append((function(*copies), copies[2]))
            torch.testing.assert_close(results[-1], results[0], atol=0.25, rtol=0.03)
    yield None

    for tokens in TOKENS:
        examples = [example(tokens) for _ in range(4)]
        for implementation, function in implementations.items():
            timing = time_calls(function, examples)
            yield row(f"paged rope_kv_cache, {tokens} tokens", "GPU us", implementation, timing)
    size = 32768 * HEAD_DIM * 2 * (2 * sum(heads) + KV_HEADS + 1)
    share = size / copy_bandwidth() / time_calls(ours, [example(32768)]).us
    yield row("paged rope_kv_cache", "share of copy", "ours", share)


def jobs() -> list[Job]:
    found = []
    for whole in ENGINES:
        batches = tuple(each for each in whole.batches if each <= choices().largest_batch)
        engine = dataclasses.replace(whole, batches=batches)
        preamble = functools.partial(import_engine, engine)
        for side in engine.sides:
            given = {"engine": engine, "implementation": side}
            found.append(Job(steps, given, engine.gigabytes, str(engine), preamble=preamble))
            if not engine.is_compiled and engine.is_cold:
                found.append(Job(restart, given, engine.gigabytes, is_long=True))
    small = models.HEADLINE[0]
    for implementation in ("default", "ours"):
        given = {"name": small, "implementation": implementation}
        found.append(Job(start_up, given, 4, rivalry="start-up", is_long=True))
    return [*found, Job(paged_kernel)]
