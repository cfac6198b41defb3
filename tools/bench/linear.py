"""`fused_linear` on shapes that the launch table lacks, against cuBLAS."""

from dataclasses import replace

import torch

from fusion_kernels.cards.card import HOPPER
from fusion_kernels.linear.config import CUBLAS, LinearSizes, bucket, linear_config, untuned_config
from fusion_passes.tuning.search import Chain, Heads
from tools.bench.jobs import Job, Measurements, row

# The hidden and inner widths, the query and KV heads and their size, and the vocabulary.
_SIZES = {
    "qwen2.5-0.5b": (896, 4864, 14, 2, 64, 151936),
    "qwen2.5-1.5b": (1536, 8960, 12, 2, 128, 151936),
    "llama-3.2-3b": (3072, 8192, 24, 8, 128, 128256),
    "yi-34b": (7168, 20480, 56, 8, 128, 64000),
    "phi-4": (5120, 17920, 40, 10, 128, 100352),
    "gemma-3-27b": (5376, 21504, 32, 16, 128, 262144),
    "llama-3.1-70b": (8192, 28672, 64, 8, 128, 128256),
}


_UNSEEN = [
    ("qwen2.5-1.5b", 1), ("llama-3.2-3b", 1), ("phi-4", 1), ("yi-34b", 1), ("gemma-3-27b", 2),
    ("llama-3.1-70b", 4), ("llama-3.1-70b", 1),
]  # fmt: skip
"""Models to which the rules were not fitted, and their ranks of tensor parallelism."""


def _layer(name: str, tokens: int, ranks: int = 1) -> tuple[Heads, list[LinearSizes]]:
    hidden, *divided, head_dim, _ = _SIZES[name]
    inner, q_heads, kv_heads = (size // ranks for size in divided)
    return (q_heads, kv_heads, head_dim), [
        LinearSizes(tokens, (q_heads + 2 * kv_heads) * head_dim, hidden, gated=False, norm=True),
        LinearSizes(tokens, hidden, q_heads * head_dim, gated=False, norm=False),
        LinearSizes(tokens, inner, hidden, gated=True, norm=True),
        LinearSizes(tokens, hidden, inner, gated=False, norm=False),
    ]


def batches(name: str, ranks: int) -> Measurements:
    """A layer with its attention, under the rules for shapes that no table has."""
    for is_timed in (False, True):  # The first use of a setting compiles and checks it.
        for tokens in (1, 4, 8, 16, 32, 64):
            heads, problems = _layer(name, tokens, ranks)
            chain = Chain(heads, problems, {})
            ours = {
                p: linear_config(replace(p, tokens=bucket(tokens)), HOPPER, tokens)
                for p in problems
            }
            case = f"layer {name}{f' on {ranks} ranks' * (ranks > 1)}, batch {tokens}"
            for side, configs in (("cuBLAS", dict.fromkeys(problems, CUBLAS)), ("ours", ours)):
                time = chain.time(configs)
                if is_timed:
                    yield row(case, "GPU us", side, time)
            del chain
            torch.cuda.empty_cache()
        if not is_timed:
            yield None


def untuned(name: str) -> Measurements:
    (heads, layer), (hidden, *_, vocabulary) = _layer(name, 1), _SIZES[name]
    head = [LinearSizes(1, vocabulary, hidden, gated=False, norm=True)]
    work = []
    for part, problems in (("layer", layer), ("head", head)):
        ours = {problem: untuned_config(problem, HOPPER) for problem in problems}
        chain = Chain(heads, problems, {})
        torch.cuda.empty_cache()
        for side, configs in (("cuBLAS", dict.fromkeys(problems, CUBLAS)), ("ours", ours)):
            chain.time(configs)  # The first use of a setting compiles and checks it.
            work.append((f"untuned {name}, {part}", side, chain, configs))
    yield None
    for case, side, chain, configs in work:
        yield row(case, "GPU us", side, chain.time(configs))


def jobs() -> list[Job]:
    """The float32 reference of a head takes twice its bytes, beside two copies of it."""
    found = [Job(untuned, {"name": n}, 5 + 8 * s[0] * s[-1] / 1e9) for n, s in _SIZES.items()]
    for name, ranks in _UNSEEN:
        hidden, inner = _SIZES[name][:2]
        found.append(
            Job(batches, {"name": name, "ranks": ranks}, 2 + 25e-9 * hidden * inner / ranks)
        )
    return found
