"""The `mla` pass in vLLM's opaque attention: our kernels for the decodes of dense layers."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fusion_kernels.attention.ragged import decode_variant
from fusion_kernels.cards.card import card_of
from fusion_kernels.cards.problem import UNCOUNTED, Baseline, Count, Problem
from fusion_kernels.mla.config import MAX_LATENT, MAX_ROPE, LatentSizes, latent_config
from fusion_kernels.mla.decode import MlaDecode
from fusion_kernels.mla.head_linear import FEW_TOKENS, HeadLinear, HeadLinearInto
from fusion_kernels.runtime.op import FP8
from fusion_passes.vllm.known import Fields, known_name, replaced_method, unknown_signature
from fusion_passes.vllm.paged_attention import FP8_CACHES, PLAIN_CACHES, lacks_fp8
from fusion_passes.vllm.rules.latent_cache import is_local
from fusion_passes.vllm.takeovers import ahead
from fusion_passes.vllm.takeovers.takeover import Place, Takeover, Undo, replace

_BACKENDS = "vllm.v1.attention.backends.mla"
_COMMON = "vllm.model_executor.layers.attention.mla_attention:MLACommon"
# The names of each backend's dataclasses, without their endings `Metadata` and `DecodeMetadata`.
_VENDORS = {
    "FlashAttnMLAImpl.forward_mqa": f"{_BACKENDS}.flashattn_mla:FlashAttnMLA",
    "FlashMLAImpl.forward_mqa": f"{_BACKENDS}.flashmla:FlashMLA",
}
_METADATA = _VENDORS | {"TritonMLAImpl.forward_mqa": _COMMON, "FusionMlaImpl.forward_mqa": _COMMON}
_PARAMETERS = (
    "self, q, k_c_normed, k_pe, kv_cache, attn_metadata, output, output_scale, output_block_scale, "
    "quant_group_size, quant_scale_ue8m0, quant_col_major, quant_tma_aligned",
    "q_dcp_replicated, mqa_q_prepared",
)
_FIELDS = Fields(
    read="num_actual_tokens max_query_len query_start_loc num_prefills decode",
    harmless="causal num_reqs max_seq_len slot_mapping num_decodes num_decode_tokens head_dim "
    "prefill",
)
_DECODE_FIELDS = Fields(
    read="block_table seq_lens",
    harmless="dcp_tot_seq_lens query_start_loc max_query_len max_seq_len scheduler_metadata "
    "max_num_splits",
)


def attend(
    layer: Any, q: Tensor, q_rope: Tensor, cache: Tensor, batch: Any, longest: int
) -> tuple[Tensor, Tensor]:
    """For the requests at the front of a batch that vLLM takes for decodes."""
    scale, decode = None, batch.decode
    if layer.kv_cache_dtype in FP8_CACHES:
        cache, scale = cache.view(FP8), layer._k_scale
    starts = batch.query_start_loc[: decode.seq_lens.shape[0] + 1]
    # The tables are settled: vLLM fills them before the step, whose first kernel does not use PDL.
    return MlaDecode.run(
        q, q_rope, cache, decode.block_table, decode.seq_lens, starts, layer.impl.scale,
        getattr(batch, "causal", True), max(longest, 1), scale, True,
    )  # fmt: skip


class LatentDecodes(Takeover):
    def serves(self, layer: Any) -> bool:
        impl = getattr(layer, "impl", None)
        return hasattr(impl, "forward_mqa") and not getattr(impl, "is_sparse", False)

    def unsupported(self, place: Place) -> str | None:
        return _unsupported(place.layer) or unsupported_latents(place)

    def unprofitable(self, place: Place) -> str | None:
        return _unprofitable(place, 1)

    def declines(self, place: Place, requests: int, queries: int) -> str | None:
        if queries > 1 + place.config.num_speculative_tokens:
            unless = ", unless that takes so few tokens for a decode" * place.force
            return f"prefills stay with vLLM's backend{unless}"
        return None if place.force else _unprofitable(place, queries, requests)

    def install(self, place: Place) -> Undo:
        forward = _Forward(place)
        if (cache := ahead.cache_of(place)) is not None:
            _compile_ahead(place, cache, forward.limit)
        return replace(place.layer, "forward_impl", forward)


class _Forward:
    """Takes the place of one layer's `forward_impl`, and so also of its two up-projections."""

    def __init__(self, place: Place) -> None:
        self.place, self.layer, self.theirs = place, place.layer, place.layer.forward_impl
        # Short prefills stay with vLLM: their kernels would be compiled during a request.
        queries = range(1, 2 + place.config.num_speculative_tokens)
        self.limit = max((n for n in queries if not _unprofitable(place, n)), default=0)

    def __call__(
        self, q: Tensor, latent: Tensor, k_rope: Tensor, cache: Tensor, batch: Any, **options: Any
    ) -> Tensor:
        if not self._takes(batch, options):
            return self.theirs(q, latent, k_rope, cache, batch, **options)
        return _decode(self.layer, q, cache, batch, options["output"])

    def _takes(self, batch: Any, options: dict[str, Any]) -> bool:
        if batch is None or batch.num_prefills or batch.decode is None:
            return False
        if [name for name, value in options.items() if value is not None] != ["output"]:
            return False
        sizes = batch.max_query_len, batch.decode.seq_lens.shape[0]
        pays = sizes[0] <= self.limit and not _unprofitable(self.place, *sizes)
        is_wanted = pays or self.place.force
        return is_wanted and _FIELDS.cover(batch) and _DECODE_FIELDS.cover(batch.decode)


def _decode(layer: Any, q: Tensor, cache: Tensor, batch: Any, output: Tensor) -> Tensor:
    tokens = batch.num_actual_tokens
    q, q_rope = q[:tokens].split_with_sizes((layer.qk_nope_head_dim, layer.qk_rope_head_dim), 2)
    q = HeadLinear.run(q, layer.W_UK_T, True)
    result, _ = attend(layer, q, q_rope, cache, batch, batch.max_query_len)
    HeadLinearInto.run(output[:tokens].view(tokens, layer.num_heads, -1), result, layer.W_UV, True)
    return output


def _compile_ahead(place: Place, cache: Tensor, limit: int) -> None:
    layer, card, dtype = place.layer, card_of(place.device), place.layer.W_UV.dtype
    widths = layer.qk_nope_head_dim + layer.qk_rope_head_dim, layer.W_UV.shape[2]

    def variant_of(requests: int, queries: int) -> Hashable | None:
        pays = queries <= limit and not _unprofitable(place, queries, requests)
        if not (pays or place.force):
            return None
        rows = queries * layer.num_heads
        sizes = LatentSizes(rows, requests, dtype.itemsize, cache.itemsize == 1, paged=True)
        is_few = requests * queries <= FEW_TOKENS
        return decode_variant(latent_config(sizes, card), requests, 1), is_few

    def decode(batch: Any) -> None:
        rows = batch.num_actual_tokens, layer.num_heads
        q, output = (cache.new_zeros(*rows, width, dtype=dtype) for width in widths)
        _decode(layer, q, cache, batch, output)

    kind = layer.num_heads, widths, dtype, cache.dtype, cache.shape[1:], cache.stride(), limit
    ahead.decode_each(place, kind, variant_of, decode)


def _name_of(impl: Any) -> str:
    return known_name(type(impl).forward_mqa)


def _unsupported(layer: Any) -> str | None:
    impl, method = layer.impl, getattr(type(layer), "forward_impl", None)
    if known_name(method) != "MLAAttention.forward_impl":
        return f"it does not know what {type(layer).__name__} does around its attention"
    if (metadata := _METADATA.get(_name_of(impl))) is None:
        return (
            f"it stands in only for FlashAttention, FlashMLA and Triton, not {type(impl).__name__}"
        )
    if reason := (
        unknown_signature(method, *_PARAMETERS)
        or _FIELDS.unsupported(f"{metadata}Metadata")
        or _DECODE_FIELDS.unsupported(f"{metadata}DecodeMetadata")
        or replaced_method(layer, "forward_impl", "_v_up_proj")
        or replaced_method(impl, "forward_mqa")
    ):
        return reason
    if getattr(layer, "sliding_window", None) or getattr(impl, "sinks", None) is not None:
        return "our latent attention has no window and no sinks"
    if layer.kv_cache_dtype not in PLAIN_CACHES + FP8_CACHES:
        return f"our kernel cannot read a cache of dtype {layer.kv_cache_dtype!r}"
    if not hasattr(layer, "W_UV") or hasattr(layer.kv_b_proj, "apply_mla_absorbed_kv_b_lora"):
        return "the latent's up-projection is quantised, or has a LoRA adapter"
    return None if layer.qk_nope_head_dim <= MAX_LATENT else f"its heads are above {MAX_LATENT}"


def unsupported_latents(place: Place) -> str | None:
    """What holds for dense and for sparse layers."""
    layer, config = place.layer, place.config
    if config.parallel_config.decode_context_parallel_size > 1 or not is_local(layer):
        return "our kernel has no context parallelism, and no cache on the host"
    if not (layer.kv_lora_rank <= MAX_LATENT and 0 < layer.qk_rope_head_dim <= MAX_ROPE):
        return (
            f"our kernel takes a latent of up to {MAX_LATENT}, and 1 to {MAX_ROPE} rotated channels"
        )
    stored = layer.kv_cache_dtype
    if stored in PLAIN_CACHES[1:] and getattr(torch, stored) != config.model_config.dtype:
        return "the cache has another dtype than the model"
    return None if stored in PLAIN_CACHES else lacks_fp8(place.device)


def _unprofitable(place: Place, queries: int, requests: int = 1) -> str | None:
    layer, captured = place.layer, bool(place.config.compilation_config.cudagraph_mode)
    rows, widths = Count(queries * layer.num_heads), (layer.kv_lora_rank, layer.qk_rope_head_dim)
    fp8 = layer.kv_cache_dtype in FP8_CACHES
    problem = Problem(
        rows, layer.W_UV.dtype, widths, requests, fp8=fp8, captured=captured, requests=UNCOUNTED
    )
    against = Baseline.FLASH_ATTENTION if _name_of(layer.impl) in _VENDORS else Baseline.VLLM_LAYER
    return card_of(place.device).loses("mla_decode", problem, against=against)
