"""Each pointwise kernel against Inductor's code for the same subgraph, and against a copy."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import fusion_kernels
import fusion_passes
from fusion_passes.testing.accuracy import assert_accurate
from fusion_passes.timing import Timing, capture, copy_bandwidth, gpu_time
from tools.bench.jobs import Job, Measurements, row

# Qwen3-8B's sizes.
HIDDEN, INNER, Q_HEADS, KV_HEADS, HEAD_DIM = 4096, 12288, 32, 8, 128
TOKENS = (1, 8, 64, 512, 2048, 8192)
LARGE = 16384
"""Tokens for the share of copy bandwidth. The data is 5 to 20 times the size of L2."""

Example = tuple[Callable[..., Any], list[Tensor], int]
"""A function, its arguments, and the fewest bytes that it must read and write."""


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _add_rms_norm(tokens: int) -> Example:
    def function(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
        return _norm(total := x + residual, weight), total

    return function, [*randn(2, tokens, HIDDEN), randn(HIDDEN)], 8 * tokens * HIDDEN


def _gate(activation: Callable[[Tensor], Tensor]) -> Callable[[int], Example]:
    def function(gate: Tensor, up: Tensor) -> Any:
        return activation(gate) * up

    return lambda tokens: (function, [*randn(2, tokens, INNER)], 6 * tokens * INNER)


def _rotate(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, *angles: Tensor) -> Any:
    def one(x: Tensor, weight: Tensor) -> Tensor:
        x = _norm(x, weight).transpose(1, 2)
        a, b = x.chunk(2, -1)
        return x * angles[0] + torch.cat((-b, a), -1) * angles[1]

    return one(q, q_weight), one(k, k_weight)


def _qk_norm_rope(tokens: int) -> Example:
    heads = [randn(1, tokens, count, HEAD_DIM) for count in (Q_HEADS, KV_HEADS)]
    others = [randn(HEAD_DIM), randn(HEAD_DIM), randn(tokens, HEAD_DIM), randn(tokens, HEAD_DIM)]
    return _rotate, heads + others, 4 * tokens * HEAD_DIM * (Q_HEADS + KV_HEADS + 1)


def _rope_kv_cache(tokens: int) -> Example:
    def function(k_cache: Tensor, v_cache: Tensor, slots: Tensor, v: Tensor, *rest: Tensor) -> Any:
        q, k = _rotate(*rest)
        k_cache.index_copy_(2, slots, k)
        v_cache.index_copy_(2, slots, v.transpose(1, 2))
        return q

    _, rest, size = _qk_norm_rope(tokens)
    caches = [randn(1, KV_HEADS, tokens + 128, HEAD_DIM) for _ in "kv"]
    slots, v = torch.arange(tokens, device="cuda") + 128, randn(1, tokens, KV_HEADS, HEAD_DIM)
    return function, [*caches, slots, v, *rest], size + 2 * v.nbytes


EXAMPLES: dict[str, Callable[[int], Example]] = {
    "add_rms_norm": _add_rms_norm,
    "gated_activation silu": _gate(F.silu),
    "gated_activation gelu": _gate(F.gelu),
    "gated_activation gelu_tanh": _gate(lambda x: F.gelu(x, approximate="tanh")),
    "qk_norm_rope": _qk_norm_rope,
    "rope_kv_cache": _rope_kv_cache,
}


def time_calls(function: Callable[..., Any], inputs: list[list[Any]]) -> Timing:
    """One call, among twenty or more that take their inputs in turn."""
    count = max(len(inputs), 20)

    def work() -> None:
        for index in range(count):
            function(*inputs[index % len(inputs)])

    work()
    return gpu_time(capture(work).replay, samples=9).per(count)


def kernel(name: str, token_counts: tuple[int, ...]) -> Measurements:
    # Back to back, our calls would overlap each other, which a lone kernel in a model cannot.
    fusion_kernels.set_pdl(False)
    torch._dynamo.config.recompile_limit = 100
    backend = fusion_passes.backend(force=True)
    prepared = []
    for tokens in token_counts:
        function, inputs, _ = EXAMPLES[name](tokens)
        compiled = {
            "inductor": torch.compile(function, dynamic=False),
            "max-autotune": torch.compile(
                function, dynamic=False, mode="max-autotune-no-cudagraphs"
            ),
            "ours": torch.compile(function, dynamic=False, backend=backend),
        }
        wide = tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, inputs)
        exact, eager = tree_leaves(function(*wide)), tree_leaves(function(*inputs))
        for each in compiled.values():
            for results in zip(tree_leaves(each(*inputs)), eager, exact, strict=True):
                assert_accurate(*results)
        prepared.append((tokens, compiled))
        del inputs, wide, exact, eager, results
        torch.cuda.empty_cache()
    assert backend.report.counts[name.split()[0]] == len(token_counts), str(backend.report)
    yield None

    bandwidth = copy_bandwidth()
    yield row("copy", "TB/s", "copy", bandwidth / 1e6)
    for tokens, compiled in prepared:
        examples = [EXAMPLES[name](tokens) for _ in range(1 if tokens == LARGE else 4)]
        for implementation, each in compiled.items():
            timing = time_calls(each, [inputs for _, inputs, _ in examples])
            if tokens == LARGE:
                size = examples[0][2]
                yield row(name, "share of copy", implementation, size / bandwidth / timing.us)
            else:
                yield row(f"{name}, {tokens} tokens", "GPU us", implementation, timing)


def jobs() -> list[Job]:
    sizes: dict[str, list[tuple[int, ...]]] = {name: [(LARGE,)] for name in EXAMPLES}
    sizes["add_rms_norm"] = sizes["gated_activation silu"] = [(1, 512, LARGE)]
    sizes["qk_norm_rope"] = [(1, 512, LARGE)]
    sizes["rope_kv_cache"] = [TOKENS[:3], TOKENS[3:5], (TOKENS[5], LARGE)]
    return [
        Job(kernel, {"name": name, "token_counts": counts}, gigabytes=5)
        for name, parts in sizes.items()
        for counts in parts
    ]
