"""vLLM with and without our passes: steps, start-up, and our RoPE kernel against its ops."""

import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
from torch import Tensor

import fusion_kernels
from fusion_passes.timing import Timing, copy_bandwidth
from fusion_passes.vllm.timing import ENVIRONMENT, StepTimer, generator, randomise_weights
from tools import checkpoints, models
from tools.bench.jobs import Job, Measurements, cpu_seconds, forget_kernels, row
from tools.bench.kernels import HEAD_DIM, KV_HEADS, Q_HEADS, TOKENS, randn, time_calls
from tools.bench.wall import in_turns, wall_time_in_turns

BATCHES, PREFILLS, PROMPT = (1, 8, 32, 64, 128, 256), (1024, 4096), 128
LONG_PROMPT, LONG_BATCHES = 8192, (1, 8, 24)
QUANTISED = [(models.HEADLINE[2], stored) for stored in ("FP8", "block FP8")]
QUANTISED += [(models.HEADLINE[0], "FP8"), (models.HEADLINE[1], "W8A8 INT8")]
PASSES = {"default": [], "ours": ["all"]}


def _architecture(name: str) -> str:
    return type(models.config(name)).__name__.replace("Config", "ForCausalLM")


def import_engine(name: str) -> None:
    """vLLM inspects a model's class in another process, and stores what it finds."""
    os.environ.update(ENVIRONMENT)
    from vllm import LLM, ModelRegistry  # noqa: F401

    ModelRegistry.models[_architecture(name)].inspect_model_cls()


def engine_options(
    name: str, implementation: str, stored: str = "", layers: int | None = None
) -> dict[str, Any]:
    os.environ.update(ENVIRONMENT)
    folder, config = tempfile.mkdtemp(dir=os.environ["TMPDIR"]), models.config(name, layers)
    config.architectures = [_architecture(name)]
    quantisation = checkpoints.configure(config, stored) if stored else {}
    config.save_pretrained(folder)
    return {
        **quantisation,
        "model": folder,
        "load_format": "dummy",
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "max_model_len": LONG_PROMPT + 256,
        "max_num_seqs": BATCHES[-1],
        "enable_prefix_caching": False,
        "compilation_config": {"custom_passes": PASSES[implementation]},
    }


def _cache_plan(name: str, stored: str) -> tuple[list[int], int]:
    """The batches of long prompts to time, and the bytes of KV cache that all steps need."""
    request_bytes = models.cache_bytes(name) * (LONG_PROMPT + 256)
    room = 12e9 if name in models.SHAPES else 3e9  # Two such engines fit into 80 GB.
    batches = [] if stored else [each for each in LONG_BATCHES if each * request_bytes < room]
    return batches, max([8, *batches]) * request_bytes


def engine(name: str, implementation: str, stored: str = "") -> Measurements:
    """`stored` is one of the 8-bit formats in `checkpoints`, or nothing for bfloat16."""
    options, label = engine_options(name, implementation, stored), f"vLLM {name} {stored}".strip()
    from vllm import LLM

    if name not in models.SHAPES:
        randomise_weights()
    options["compilation_config"]["cudagraph_capture_sizes"] = list(BATCHES)
    long_batches, cache_bytes = _cache_plan(name, stored)
    llm = LLM(**options, kv_cache_memory_bytes=cache_bytes, gpu_memory_utilization=0.01)
    (timer,) = llm.collective_rpc(lambda worker: StepTimer(worker))
    generate = generator(llm)
    for batch, length in [*((b, PROMPT) for b in BATCHES), *((1, n) for n in PREFILLS)]:
        generate(batch, length, 3)
    torch.cuda.empty_cache()
    yield None

    for batch in BATCHES:
        case = f"{label}, batch {batch}"
        yield from _decode_rows(llm, timer, case, implementation, batch)
    for batch in long_batches:
        timer.start(head_start=16_000_000)
        generate(batch, LONG_PROMPT, 16 + batch)
        case = f"{label}, batch {batch} at {LONG_PROMPT}"
        yield row(case, "GPU us", implementation, timer.gpu_time(batch))
    for length in PREFILLS:
        case = f"{label}, prefill {length}"
        timer.start()
        prefill = functools.partial(generate, 1, length, 1)
        wall = yield from wall_time_in_turns(prefill, samples=2, rounds=16)
        yield row(case, "wall us", implementation, wall)
        timer.start(head_start=int(4000 * wall.us))  # In cycles: twice the host's time.
        for _ in range(4):
            generate(1, length, 1)
        yield row(case, "GPU us", implementation, timer.gpu_time(length))
    # The largest batch that vLLM schedules is what it sizes the KV cache by.
    torch.cuda.reset_peak_memory_stats()
    generate(8, PREFILLS[-1], 1)
    peak = torch.cuda.max_memory_allocated() - cache_bytes
    yield row(f"{label}, prefill 4096", "peak MB", implementation, peak / 1e6)


def _decode_rows(
    llm: Any, timer: StepTimer, case: str, implementation: str, batch: int
) -> Measurements:
    """One batch of requests, stepped by hand: first for the GPU's time, then for the wall time."""
    from vllm import SamplingParams

    def steps(count: int, head_start: int = 0) -> None:
        timer.start(head_start)
        for _ in range(count):
            llm.llm_engine.step()
        torch.cuda.synchronize()

    def mean_step() -> float:
        steps(12)
        return statistics.mean(timer.wall_samples(batch)[3:])  # The queue is full by then.

    sampling = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True, detokenize=False)
    prompts = torch.randint(1000, (batch, PROMPT)).tolist()
    add = llm.llm_engine.add_request
    names = [add(f"{batch}-{i}", {"prompt_token_ids": x}, sampling) for i, x in enumerate(prompts)]
    steps(3 + batch * PROMPT // 4096)
    steps(14, head_start=16_000_000)
    yield row(case, "GPU us", implementation, timer.gpu_time(batch))
    yield row(case, "wall us", implementation, Timing.of((yield from in_turns(mean_step))))
    llm.llm_engine.abort_request(names, internal=True)
    steps(2)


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
    plain = [(name, "") for name in (*models.HEADLINE, "deepseek-v2-lite", "qwen3-30b-a3b")]
    found = []
    for name, stored in plain + QUANTISED:
        weights = models.gigabytes(name) * (0.6 if stored else 1)
        gigabytes = weights + _cache_plan(name, stored)[1] / 1e9 + 3
        for implementation in PASSES:
            given = {"name": name, "implementation": implementation}
            given |= {"stored": stored} if stored else {}
            preamble = functools.partial(import_engine, name)
            found.append(Job(engine, given, gigabytes, f"{name} {stored}", preamble=preamble))
    small = models.HEADLINE[0]
    for implementation in PASSES:
        given = {"name": small, "implementation": implementation}
        found.append(Job(start_up, given, 4, rivalry="start-up", is_long=True))
    return [*found, Job(paged_kernel)]
