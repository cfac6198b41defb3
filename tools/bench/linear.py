"""`fused_linear` at one token on models that the launch table does not know, against cuBLAS."""

import torch

from fusion_kernels.cards.card import HOPPER
from fusion_kernels.linear.config import CUBLAS, LinearSizes, untuned_config
from fusion_passes.tuning.search import Chain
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


def untuned(name: str) -> Measurements:
    hidden, inner, q_heads, kv_heads, head_dim, vocabulary = _SIZES[name]
    layer = [
        LinearSizes(1, (q_heads + 2 * kv_heads) * head_dim, hidden, gated=False, norm=True),
        LinearSizes(1, hidden, q_heads * head_dim, gated=False, norm=False),
        LinearSizes(1, inner, hidden, gated=True, norm=True),
        LinearSizes(1, hidden, inner, gated=False, norm=False),
    ]
    head = [LinearSizes(1, vocabulary, hidden, gated=False, norm=True)]
    work = []
    for part, problems in (("layer", layer), ("head", head)):
        ours = {problem: untuned_config(problem, HOPPER) for problem in problems}
        chain = Chain((q_heads, kv_heads, head_dim), problems, {})
        torch.cuda.empty_cache()
        for side, configs in (("cuBLAS", dict.fromkeys(problems, CUBLAS)), ("ours", ours)):
            chain.time(configs)  # The first use of a setting compiles and checks it.
            work.append((f"untuned {name}, {part}", side, chain, configs))
    yield None
    for case, side, chain, configs in work:
        yield row(case, "GPU us", side, chain.time(configs))


def jobs() -> list[Job]:
    """The float32 reference of a head takes twice its bytes, beside two copies of it."""
    return [Job(untuned, {"name": n}, 5 + 8 * s[0] * s[-1] / 1e9) for n, s in _SIZES.items()]
