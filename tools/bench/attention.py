"""Our attention against FlashAttention-3 and Triton as vLLM calls them, and against cuDNN."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusion_kernels
from fusion_passes.testing.accuracy import relative_error
from fusion_passes.timing import Timing, capture, copy_bandwidth, gpu_time
from tools.bench.jobs import Job, Measurements, row
from tools.bench.kernels import randn

HEADS = {"16/8x128": (16, 8, 128), "32/8x64": (32, 8, 64), "32/8x128": (32, 8, 128)}
HEADS |= {"8/4x256": (8, 4, 256), "32/32x96": (32, 32, 96)}
PAGE, MAX_MODEL_LEN = 16, 16384
DECODES = [(batch, keys) for batch in (1, 8) for keys in (128, 512, 2048, 8192)]
DECODES += [(4, 1024), (32, 128), (32, 2048), (64, 8192), (256, 128), (256, 2048)]
DECODES += [(24, 4096), (48, 4096), (72, 4096), (136, 2048)]  # These fill the GPU unevenly.
PREFILLS = [(1, 512), (1, 4096), (8, 1024)]
COLD_BYTES = 2**28
"""Calls take turns over this much cache, five times the size of L2, or over 64 layers."""

Call = Callable[[Tensor], Tensor]
"""Attention over one layer's cache."""


def lengths_of(requests: int, keys: int, uneven: bool) -> Tensor:
    """Uneven requests have from a sixteenth of `keys` to all of them, in no order."""
    lengths = torch.linspace(keys // 16 if uneven else keys, keys, requests).round().int()
    return lengths[torch.randperm(requests, generator=torch.Generator().manual_seed(0))].cuda()


@dataclass
class Batch:
    """Requests with their blocks shuffled in a cache of vLLM's layout."""

    heads: tuple[int, int, int]
    requests: int
    queries: int
    keys: int
    uneven: bool = False

    def __post_init__(self) -> None:
        heads, kv_heads, dim = self.heads
        blocks = -(-self.keys // PAGE)
        self.q = randn(self.requests * self.queries, heads, dim)
        self.out = torch.empty_like(self.q)
        self.starts = torch.arange(self.requests + 1, device="cuda").int() * self.queries
        self.lengths = lengths_of(self.requests, self.keys, self.uneven)
        self.table = self.starts.new_zeros(self.requests, MAX_MODEL_LEN // PAGE)
        self.table[:, :blocks] = torch.randperm(self.requests * blocks).view(-1, blocks)
        self.shape = (self.requests * blocks, PAGE, kv_heads, 2 * dim)
        self.bytes = 4 * self.requests * self.keys * kv_heads * dim

    def caches(self) -> list[Tensor]:
        return list(randn(min(-(-COLD_BYTES // self.bytes), 64), *self.shape))

    def ours(self, cache: Tensor) -> Tensor:
        torch.ops.fusion.paged_attention_into(
            self.out, self.q, *cache.transpose(1, 2).chunk(2, -1), self.table, self.starts,
            self.lengths, max_query_len=self.queries, settled_tables=True,
        )  # fmt: skip
        return self.out

    def _vllm_arguments(self, cache: Tensor, longest: int) -> dict[str, Any]:
        k, v = cache.chunk(2, -1)
        return {
            "q": self.q, "k": k, "v": v, "out": self.out, "cu_seqlens_q": self.starts,
            "max_seqlen_q": self.queries, "seqused_k": self.lengths, "max_seqlen_k": longest,
            "softmax_scale": self.heads[2] ** -0.5, "causal": True, "block_table": self.table,
        }  # fmt: skip

    def flash(self, captured: bool) -> Call:
        """Either as vLLM captures it, for any length, or told the length. Planning is not timed."""
        from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

        longest, splits = (MAX_MODEL_LEN, 32) if captured else (self.keys, 0)
        plan = get_scheduler_metadata(
            self.requests, self.queries, longest, *self.heads, self.lengths,
            cu_seqlens_q=self.starts, page_size=PAGE, causal=True, num_splits=splits,
        )  # fmt: skip
        return lambda cache: flash_attn_varlen_func(
            **self._vllm_arguments(cache, longest), scheduler_metadata=plan, fa_version=3,
            num_splits=splits,
        )  # fmt: skip

    def triton(self, cache: Tensor) -> Tensor:
        from vllm.v1.attention.ops.triton_unified_attention import unified_attention

        unified_attention(
            **self._vllm_arguments(cache, self.keys), window_size=(-1, -1), softcap=0,
            q_descale=None, k_descale=None, v_descale=None,
        )  # fmt: skip
        return self.out


def time_layers(call: Callable[[Any], Any], layers: list[Any]) -> Timing:
    layers = layers * -(-8 // len(layers))

    def work() -> None:
        for layer in layers:
            call(layer)

    call(layers[0])
    return gpu_time(capture(work).replay, samples=9).per(len(layers))


def check_calls(calls: dict[str, Any], layer: Any) -> None:
    first, *others = (call(layer).clone() for call in calls.values())
    assert all(relative_error(other, first) < 0.01 for other in others)


def paged(heads: str) -> Measurements:
    def calls(batch: Batch) -> dict[str, Call]:
        found = {"FA3": batch.flash(False), "ours": batch.ours}
        if batch.queries > 8:
            return found | {"vLLM's Triton": batch.triton}
        return found | {"FA3 as captured": batch.flash(True)}

    sizes = [(requests, 1, keys) for requests, keys in DECODES] + [(1, 4, 2048), (32, 8, 2048)]
    sizes += [(requests, length, length) for requests, length in PREFILLS]
    batches = [Batch(HEADS[heads], *size) for size in sizes]
    batches += [Batch(HEADS[heads], *size, 4096, uneven=True) for size in ((16, 4), (72, 1))]
    for pdl in (False, True):
        fusion_kernels.set_pdl(pdl)
        for batch in batches:
            check_calls(calls(batch), randn(*batch.shape))
    torch.cuda.empty_cache()
    yield None

    bandwidth = copy_bandwidth()
    for batch in batches:
        layers, is_prefill = batch.caches(), batch.queries > 8
        case = f"paged {'prefill' if is_prefill else 'decode'} {heads}, {batch.requests} x "
        case += f"{batch.keys}" + (f", {batch.queries} queries" if 1 < batch.queries <= 8 else "")
        case += ", uneven" * batch.uneven
        for implementation, call in calls(batch).items():
            timing = time_layers(call, layers)
            yield row(case, "GPU us", implementation, timing)
            if (batch.requests, batch.keys) == (64, 8192) and "captured" not in implementation:
                share = batch.bytes / bandwidth / timing.us
                yield row(case, "share of copy", implementation, share)
        if not is_prefill:
            fusion_kernels.set_pdl(False)
            yield row(case, "GPU us", "ours without PDL", time_layers(batch.ours, layers))
            fusion_kernels.set_pdl(True)


def dense_calls(heads: tuple[int, int, int], q: Tensor, mask: Tensor) -> dict[str, Any]:
    """Over a static cache. Ours shares the scan of the mask among layers, so that is not timed."""
    ranges = torch.ops.fusion.mask_ranges(mask)
    bias = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)

    def cudnn(cache: Tensor, repeats: int) -> Tensor:
        k, v = cache if repeats == 1 else cache.repeat_interleave(repeats, 2)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            out = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, bias, enable_gqa=True)
        return out.transpose(1, 2)

    def ours(cache: Tensor) -> Tensor:
        return torch.ops.fusion.attention(q, *cache, mask, ranges=ranges, settled_ranges=True)

    return {
        "cuDNN": functools.partial(cudnn, repeats=1),
        "repeat_kv and cuDNN": functools.partial(cudnn, repeats=heads[0] // heads[1]),
        "ours": ours,
    }


def dense(heads: str) -> Measurements:
    q_heads, kv_heads, dim = HEADS[heads]

    def causal(length: int, used: int, slots: int) -> Tensor:
        return torch.ones(length, slots, device="cuda").tril(used - length).bool()

    masks = {
        "1 x 128 of 1024 slots": (1, causal(1, 128, 1024)),
        "1 x 8192": (1, causal(1, 8192, 8192)),
        "64 x 1024": (64, causal(1, 1024, 1024)),
        "1 x 1024, random mask": (1, randn(1, 1024) > 0),
        "prefill 256": (1, causal(256, 256, 256)),
        "prefill 2048": (1, causal(2048, 2048, 2048)),
        "prefill 2048, nothing masked": (1, causal(2048, 4096, 2048)),
        "prefill 2048, random mask": (1, randn(2048, 2048) > 0),
    }
    prepared = {}
    for label, (batch, mask) in masks.items():
        shape = (2, batch, kv_heads, mask.shape[1], dim)
        calls = dense_calls(HEADS[heads], randn(batch, len(mask), q_heads, dim), mask[None, None])
        check_calls(calls, randn(*shape))
        prepared[label] = calls, torch.Size(shape)
    yield None
    for label, (calls, size) in prepared.items():
        layers = list(randn(min(-(-COLD_BYTES // (2 * size.numel())), 64), *size))
        for implementation, call in calls.items():
            yield row(
                f"dense {heads}, {label}", "GPU us", implementation, time_layers(call, layers)
            )


def jobs() -> list[Job]:
    found = [Job(paged, {"heads": heads}) for heads in HEADS]
    return found + [Job(dense, {"heads": heads}) for heads in list(HEADS)[1:]]
