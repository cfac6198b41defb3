"""The `attention` pass in vLLM: our kernel for decode batches, and the layer's own for the rest.

Attention is opaque in vLLM's graphs, so this rewrites none. It replaces the `forward` of each
layer's backend, from before CUDA graphs are captured.
"""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fusion_kernels.attention.config import WIDE_HEAD, AttentionSizes, attention_config
from fusion_kernels.attention.ragged import decode_variant
from fusion_kernels.cards.card import card_of
from fusion_kernels.cards.problem import Baseline, Count, Problem
from fusion_passes.vllm.known import Fields, known_name, replaced_method, unknown_signature
from fusion_passes.vllm.paged_attention import FP8_CACHES, PLAIN_CACHES, attend, lacks_fp8
from fusion_passes.vllm.takeovers import ahead
from fusion_passes.vllm.takeovers.takeover import Place, Takeover, Undo, replace

_METADATA = {
    "FlashAttentionImpl.forward": "vllm.v1.attention.backends.flash_attn:FlashAttentionMetadata",
    "TritonAttentionImpl.forward": "vllm.v1.attention.backends.triton_attn:TritonAttentionMetadata",
}
_PARAMETERS = (
    "self, layer, query, key, value, kv_cache, attn_metadata, output, output_scale, "
    "output_block_scale"
)
_FIELDS = Fields(
    read="num_actual_tokens max_query_len query_start_loc seq_lens block_table causal",
    harmless=" ".join(
        (
            "sliding_window use_cascade",  # Read where a release has them.
            "common_prefix_len cu_prefix_query_lens prefix_kv_lens suffix_kv_lens",  # For cascades.
            "max_dcp_context_kv_len dcp_context_kv_lens",  # For context parallelism, as the next.
            "num_decode_reqs num_prefill_reqs num_decode_tokens num_prefill_tokens",
            # How vLLM's kernels share out their work.
            "max_seq_len scheduler_metadata prefix_scheduler_metadata max_num_splits",
            "seq_threshold_3D num_par_softmax_segments",
            "softmax_segm_output softmax_segm_max softmax_segm_expsum",
            # Not read by `forward`. Of the multimodal ranges it reads only the tensor.
            "slot_mapping mm_prefix_range make_virtual_batches_block_table",
            "logits_indices_padded num_logits_indices _attention_backend_variant",
        )
    ),
)


class Decodes(Takeover):
    """With `force` it takes the prefills too. A layer on our own backend counts as it is."""

    def serves(self, layer: Any) -> bool:
        impl = getattr(layer, "impl", None)
        return impl is not None and not hasattr(impl, "forward_mqa")

    def unsupported(self, place: Place) -> str | None:
        return None if _is_our_backend(place.layer) else _unsupported(place.layer, place.device)

    def unprofitable(self, place: Place) -> str | None:
        return None if _is_our_backend(place.layer) else _unprofitable(place.layer, place.device)

    def declines(self, place: Place, requests: int, queries: int) -> str | None:
        if place.force or _is_our_backend(place.layer):
            return None
        if queries > 1 + place.config.num_speculative_tokens:
            return "prefills stay with vLLM's backend"
        return _unprofitable(place.layer, place.device, queries, requests)

    def install(self, place: Place) -> Undo:
        if _is_our_backend(layer := place.layer):
            return lambda: None
        forward = _Forward(place)
        if (cache := ahead.cache_of(place)) is not None and not forward.by_tokens:
            _compile_ahead(place, cache, forward.slopes)
        return replace(layer.impl, "forward", forward)


class _Forward:
    """Takes the place of one backend object's `forward`."""

    def __init__(self, place: Place) -> None:
        impl, config, device = place.layer.impl, place.config, place.device
        self.theirs, self.force, self.device = impl.forward, place.force, device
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
            pays = longest <= self.limit and not _unprofitable(
                layer, self.device, longest, batch.seq_lens.shape[0]
            )
            if (pays or self.force) and _is_plain(batch, options):
                attend(layer, query, kv_cache, batch, output, self.slopes, longest, output_scale)
                return output
        return self.theirs(
            layer, query, key, value, kv_cache, batch, output, output_scale, **options
        )


def _compile_ahead(place: Place, cache: Tensor, slopes: Tensor | None) -> None:
    layer, impl, card = place.layer, place.layer.impl, card_of(place.device)

    def variant_of(requests: int, queries: int) -> Hashable | None:
        if not place.force and _unprofitable(layer, place.device, queries, requests):
            return None
        rows, heads = queries * impl.num_queries_per_kv, requests * impl.num_kv_heads
        is_plain = cache.itemsize > 1
        sizes = AttentionSizes(rows, heads, impl.head_size, layer.dtype.itemsize, paged=is_plain)
        return decode_variant(attention_config(sizes, card), requests, impl.num_kv_heads)

    def decode(batch: Any) -> None:
        shape = batch.num_actual_tokens, impl.num_heads, impl.head_size
        q, out = (cache.new_zeros(shape, dtype=layer.dtype) for _ in range(2))
        attend(layer, q, cache, batch, out, slopes, batch.max_query_len, None)

    options = impl.sinks is None, slopes is None, not impl.logits_soft_cap
    kind = impl.num_heads, layer.dtype, cache.dtype, cache.shape[1:], cache.stride(), options
    ahead.decode_each(place, kind, variant_of, decode)


def _is_plain(batch: Any, options: dict[str, Any]) -> bool:
    if batch.causal is not True or getattr(batch, "use_cascade", False):
        return False
    return _FIELDS.cover(batch) and all(each is None for each in options.values())


def _is_our_backend(layer: Any) -> bool:
    return known_name(type(layer.impl).forward) == "FusionAttentionImpl.forward"


def _unsupported(layer: Any, device: torch.device) -> str | None:
    impl = layer.impl
    if (metadata := _METADATA.get(known_name(type(impl).forward))) is None:
        return f"it stands in only for FlashAttention and Triton, not for {type(impl).__name__}"
    if reason := unknown_signature(type(impl).forward, _PARAMETERS) or _FIELDS.unsupported(
        metadata
    ):
        return reason
    if reason := replaced_method(impl, "forward"):
        return reason
    if impl.attn_type != "decoder":
        return f"an {getattr(impl.attn_type, 'value', impl.attn_type)} layer is left to vLLM"
    if impl.total_cp_world_size > 1:
        return "our kernel has no context parallelism"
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


def _unprofitable(
    layer: Any, device: torch.device, queries: int = 1, requests: int = 1
) -> str | None:
    impl, fp8 = layer.impl, layer.kv_cache_dtype in FP8_CACHES
    rows, heads = Count(queries * impl.num_queries_per_kv), requests * impl.num_kv_heads
    problem = Problem(
        rows, layer.dtype, (impl.head_size,), heads, fp8=fp8, requests=Count(requests)
    )
    return card_of(device).loses("paged_attention", problem, against=Baseline.FLASH_ATTENTION)
