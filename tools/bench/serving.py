"""Serving, as clients see it: throughput, and the time between tokens."""

import os
import random
import statistics
import time
from pathlib import Path
from typing import Any

from tools import models
from tools.bench import sharing
from tools.bench.engines import engine_options
from tools.bench.jobs import Job, Measurements, choices, row
from tools.bench.server import complete, serving

PROMPT, NEW_TOKENS = 1024, 256
_CONTROL = "default again"
"""A second engine without us, whose ratio to the first shows the noise."""
_DRAFT, _DRAFT_TOKENS, _ACCEPTED = "qwen3-0.6b", 3, 2.5


def speculation(draft: str) -> dict[str, Any]:
    """Random weights accept no draft, so vLLM is told how many tokens a step gives on average."""
    return {
        "method": "draft_model",
        "model": draft,
        "num_speculative_tokens": _DRAFT_TOKENS,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": _ACCEPTED,
    }


def _cache_bytes(name: str, clients: int, draft: str) -> int:
    """Room for all requests at once, so that none is preempted."""
    token = sum(map(models.cache_bytes, filter(None, (name, draft))))
    return token * (PROMPT + NEW_TOKENS + 64) * (clients + 1)


def serve(name: str, draft: str, clients: tuple[int, ...], implementation: str) -> Measurements:
    options = engine_options(name, implementation)
    options |= {
        "max_model_len": PROMPT + NEW_TOKENS + 16,
        "max_num_seqs": max(clients),
        "kv_cache_memory_bytes": _cache_bytes(name, max(clients), draft),
        "gpu_memory_utilization": 0.01,
    }
    if choices().share_weights:
        options["worker_cls"] = "tools.bench.worker.Worker"
    if draft:
        options["speculative_config"] = speculation(engine_options(draft, "default")["model"])
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}  # As users have it.
    drawn = random.Random(0)

    def prompts(count: int) -> list[list[int]]:
        return [drawn.choices(range(1000), k=PROMPT) for _ in range(count)]

    with serving(options, environment, log := Path(os.environ["TMPDIR"], "server.log")) as address:
        for count in clients:
            complete(address, prompts(count), 8, count)
        print(log.read_text())
        for count in clients:
            yield None
            # With twice as many requests as clients, later prompts meet running decodes.
            requests, started = prompts(2 * count), time.perf_counter()
            replies = complete(address, requests, NEW_TOKENS, count)
            seconds = time.perf_counter() - started
            every = [gap for reply in replies for gap in reply.gaps]
            gaps = statistics.quantiles(every, n=100)
            long = [gap for gap in every if gap > 3 * gaps[49]]
            print(f"{count} clients: {len(long) / len(every):.2%} of gaps are over 3 medians")
            case = f"serving {name}{' with a draft' * bool(draft)}, {count} clients"
            yield row(case, "tokens/s", implementation, len(replies) * NEW_TOKENS / seconds)
            yield row(case, "median gap us", implementation, 1e6 * gaps[49])
            yield row(case, "p99 gap us", implementation, 1e6 * gaps[98])
            yield row(case, "mean gap us", implementation, 1e6 * statistics.mean(every))


def jobs() -> list[Job]:
    small, _, large = models.HEADLINE
    both = "default", "ours"
    runs = [
        (large, both, (1, 8, 32), ""),
        (large, both, (128,), ""),
        (large, both, (1, 8), _DRAFT),
        (small, (*both, _CONTROL), (1, 8, 32), ""),
    ]
    found = []
    for name, sides, counts, draft in runs:
        if not (clients := tuple(count for count in counts if count in choices().clients)):
            continue
        gigabytes = sharing.gigabytes(name) + _cache_bytes(name, max(clients), draft) / 1e9 + 4
        # Two servers for 128 requests do not fit on one H100, so those take no turns.
        rivalry = f"serving {name} {draft}" if max(clients) < 128 else ""
        for side in sides:
            given = {"name": name, "draft": draft, "clients": clients, "implementation": side}
            found.append(Job(serve, given, gigabytes, rivalry, is_long=True))
    return found
