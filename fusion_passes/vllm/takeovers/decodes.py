"""The `attention` pass in vLLM: our kernel for decode batches, and the layer's own for the rest.

Attention is opaque in vLLM's graphs, so this rewrites none. It stands in front of each layer's
backend, from before CUDA graphs are captured.
"""

import math
from typing import Any

import torch
from torch import Tensor
from vllm import envs

from fusion_kernels.attention.config import WIDE_HEAD
from fusion_kernels.cards.card import card_of
from fusion_kernels.cards.problem import Baseline, Count, Problem
from fusion_passes.report import Report, Skip
from fusion_passes.vllm.backends.dense import FusionAttentionImpl
from fusion_passes.vllm.hooks.workers import stand_in
from fusion_passes.vllm.known import known_name, replaced_method
from fusion_passes.vllm.paged_attention import FP8_CACHES, PLAIN_CACHES, attend, lacks_fp8

_KNOWN = ("FlashAttentionImpl.forward", "TritonAttentionImpl.forward")
# A batch that has any of these is not plain attention.
_EXTRAS = ("mm_prefix_range_tensor", "mm_prefix_query_range_tensor", "rswa_prefix_lens")


class _Router:
    """Takes the place of one backend object's `forward`."""

    def __init__(self, impl: Any, config: Any, device: torch.device, force: bool) -> None:
        self.theirs, self.force, self.device = impl.forward, force, device
        # A graph that is captured for mixed batches is replayed whatever their longest query.
        self.by_tokens = config.compilation_config.cudagraph_mode.mixed_mode().name == "FULL"
        # Short prefills stay with vLLM too: their kernels would be compiled during a request.
        self.limit = math.inf if self.by_tokens else 1 + config.num_speculative_tokens
        self.slopes = None if impl.alibi_slopes is None else impl.alibi_slopes.to(device)

    def __call__(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        if (batch := attn_metadata) is not None:
            longest = batch.num_actual_tokens if self.by_tokens else batch.max_query_len
            sizes = longest, len(batch.seq_lens)
            pays = longest <= self.limit and not _objection(layer, self.device, *sizes)
            if (pays or self.force) and _is_plain(batch, options):
                attend(layer, query, kv_cache, batch, output, self.slopes, longest, output_scale)
                return output
        return self.theirs(
            layer, query, key, value, kv_cache, batch, output, output_scale, **options
        )


def _is_plain(batch: Any, options: dict[str, Any]) -> bool:
    if batch.causal is not True or getattr(batch, "use_cascade", False):
        return False
    extras = [*options.values(), *(getattr(batch, name, None) for name in _EXTRAS)]
    return all(extra is None for extra in extras)


def route_decodes(config: Any, device: torch.device, force: bool) -> Report:
    """Count the layers whose decodes are now ours. With `force`, so are their prefills."""
    report = Report()
    for name, layer in config.compilation_config.static_forward_context.items():
        if (impl := getattr(layer, "impl", None)) is None or hasattr(impl, "forward_mqa"):
            continue  # Latent attention is the `mla` pass's.
        if not isinstance(impl, FusionAttentionImpl) and not isinstance(impl.forward, _Router):
            if reason := _obstacle(layer, impl, device) or (
                not force and _objection(layer, device)
            ):
                report.skipped.append(Skip("attention", reason, name))
                continue
            stand_in(impl, "forward", _Router(impl, config, device, force))
        report.counts["attention"] += 1
    return report


def _obstacle(layer: Any, impl: Any, device: torch.device) -> str | None:
    if known_name(type(impl).forward) not in _KNOWN:
        return f"it stands in only for FlashAttention and Triton, not for {type(impl).__name__}"
    if reason := replaced_method(impl, "forward"):
        return reason
    if impl.attn_type != "decoder":
        return f"an {getattr(impl.attn_type, 'value', impl.attn_type)} layer is left to vLLM"
    if impl.total_cp_world_size > 1:
        return "our kernel has no context parallelism"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and how our kernel splits keys depends on the batch"
    if getattr(impl, "use_alibi_sqrt", False) or getattr(impl, "chunk_lookback", -1) >= 0:
        return "our kernel has neither square-root ALiBi nor chunked look-back"
    if layer.kv_cache_dtype not in PLAIN_CACHES + FP8_CACHES:
        return f"our kernel cannot read a cache of dtype {layer.kv_cache_dtype!r}"
    if layer.kv_cache_dtype in FP8_CACHES and (reason := lacks_fp8(device)):
        return reason
    if layer.kv_cache_dtype not in ("auto", str(layer.dtype).removeprefix("torch."), *FP8_CACHES):
        return "the cache has another dtype than the model"
    if impl.head_size > WIDE_HEAD or layer.head_size_v != impl.head_size:
        return f"its heads are above {WIDE_HEAD} channels, or of two sizes"
    return None


def _objection(layer: Any, device: torch.device, queries: int = 1, requests: int = 1) -> str | None:
    impl, fp8 = layer.impl, layer.kv_cache_dtype in FP8_CACHES
    rows, heads = Count(queries * impl.num_queries_per_kv), requests * impl.num_kv_heads
    problem = Problem(rows, layer.dtype, (impl.head_size,), heads, fp8=fp8)
    return card_of(device).loses("paged_attention", problem, against=Baseline.FLASH_ATTENTION)
