"""The `mla` pass in vLLM's opaque attention: our kernels for decodes and for sparse layers."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs

from fusion_kernels.cards.card import card_of
from fusion_kernels.cards.problem import Baseline, Count, Problem
from fusion_kernels.mla.config import MAX_LATENT, MAX_ROPE
from fusion_kernels.mla.decode import MlaDecode
from fusion_kernels.mla.head_linear import HeadLinear, HeadLinearInto
from fusion_kernels.runtime.op import FP8
from fusion_passes.report import Report, Skip
from fusion_passes.vllm.hooks.workers import stand_in
from fusion_passes.vllm.known import known_name, replaced_method
from fusion_passes.vllm.paged_attention import FP8_CACHES, PLAIN_CACHES, lacks_fp8
from fusion_passes.vllm.rules.latent_cache import is_local
from fusion_passes.vllm.takeovers import sparse

_VENDORS = ("FlashAttnMLAImpl.forward_mqa", "FlashMLAImpl.forward_mqa")
_TRITONS = ("TritonMLAImpl.forward_mqa", "FusionMlaImpl.forward_mqa")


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


class _Router:
    """Takes the place of one layer's `forward_impl`, and so also of its two up-projections."""

    def __init__(self, layer: Any, config: Any, device: torch.device, force: bool) -> None:
        self.layer, self.theirs, self.force = layer, layer.forward_impl, force
        # Short prefills stay with vLLM: their kernels would be compiled during a request.
        queries = range(1, 2 + config.num_speculative_tokens)
        self.limit = max((n for n in queries if not _objection(layer, device, n)), default=0)

    def __call__(
        self, q: Tensor, latent: Tensor, k_rope: Tensor, cache: Tensor, batch: Any, **options: Any
    ) -> Tensor:
        if not self._takes(batch, options):
            return self.theirs(q, latent, k_rope, cache, batch, **options)
        layer, tokens, output = self.layer, batch.num_actual_tokens, options["output"]
        q, q_rope = q[:tokens].split_with_sizes((layer.qk_nope_head_dim, layer.qk_rope_head_dim), 2)
        q = HeadLinear.run(q, layer.W_UK_T, True)
        result, _ = attend(layer, q, q_rope, cache, batch, batch.max_query_len)
        HeadLinearInto.run(
            output[:tokens].view(tokens, layer.num_heads, -1), result, layer.W_UV, True
        )
        return output

    def _takes(self, batch: Any, options: dict[str, Any]) -> bool:
        if batch is None or batch.num_prefills or batch.decode is None:
            return False
        if [name for name, value in options.items() if value is not None] != ["output"]:
            return False
        return self.force or batch.max_query_len <= self.limit


def route_latents(config: Any, device: torch.device, force: bool) -> Report:
    """Count the layers of latent attention that now call our kernels."""
    report = Report()
    for name, layer in config.compilation_config.static_forward_context.items():
        if not hasattr(getattr(layer, "impl", None), "forward_mqa"):
            continue
        is_sparse = getattr(layer.impl, "is_sparse", False)
        reason = sparse.unsupported(layer) if is_sparse else _dense_obstacle(layer)
        reason = reason or _shared_obstacle(layer, config, device)
        if not (reason or force):
            reason = _objection(layer, device)
        if reason:
            report.skipped.append(Skip("mla", reason, name))
            continue
        if is_sparse:
            sparse.route(layer)
        elif not isinstance(layer.forward_impl, _Router):
            stand_in(layer, "forward_impl", _Router(layer, config, device, force))
        report.counts["mla"] += 1
    return report


def _name_of(impl: Any) -> str:
    return known_name(type(impl).forward_mqa)


def _dense_obstacle(layer: Any) -> str | None:
    impl, method = layer.impl, getattr(type(layer), "forward_impl", None)
    if known_name(method) != "MLAAttention.forward_impl":
        return f"it does not know what {type(layer).__name__} does around its attention"
    if _name_of(impl) not in _VENDORS + _TRITONS:
        return (
            f"it stands in only for FlashAttention, FlashMLA and Triton, not {type(impl).__name__}"
        )
    reason = replaced_method(layer, "forward_impl", "_v_up_proj")
    if reason := reason or replaced_method(impl, "forward_mqa"):
        return reason
    if getattr(layer, "sliding_window", None) or getattr(impl, "sinks", None) is not None:
        return "our latent attention has no window and no sinks"
    if layer.kv_cache_dtype not in PLAIN_CACHES + FP8_CACHES:
        return f"our kernel cannot read a cache of dtype {layer.kv_cache_dtype!r}"
    if not hasattr(layer, "W_UV") or hasattr(layer.kv_b_proj, "apply_mla_absorbed_kv_b_lora"):
        return "the latent's up-projection is quantised, or has a LoRA adapter"
    return None if layer.qk_nope_head_dim <= MAX_LATENT else f"its heads are above {MAX_LATENT}"


def _shared_obstacle(layer: Any, config: Any, device: torch.device) -> str | None:
    if config.parallel_config.decode_context_parallel_size > 1 or not is_local(layer):
        return "our kernel has no context parallelism, and no cache on the host"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and how our kernel splits keys depends on the batch"
    if not (layer.kv_lora_rank <= MAX_LATENT and 0 < layer.qk_rope_head_dim <= MAX_ROPE):
        return (
            f"our kernel takes a latent of up to {MAX_LATENT}, and 1 to {MAX_ROPE} rotated channels"
        )
    stored = layer.kv_cache_dtype
    if stored in PLAIN_CACHES[1:] and getattr(torch, stored) != config.model_config.dtype:
        return "the cache has another dtype than the model"
    return None if stored in PLAIN_CACHES else lacks_fp8(device)


def _objection(layer: Any, device: torch.device, queries: int = 1) -> str | None:
    if getattr(layer.impl, "is_sparse", False):
        return card_of(device).loses("mla_sparse", against=Baseline.VLLM_LAYER)
    rows, widths = Count(queries * layer.num_heads), (layer.kv_lora_rank, layer.qk_rope_head_dim)
    problem = Problem(rows, layer.W_UV.dtype, widths, fp8=layer.kv_cache_dtype in FP8_CACHES)
    against = Baseline.FLASH_ATTENTION if _name_of(layer.impl) in _VENDORS else Baseline.VLLM_LAYER
    return card_of(device).loses("mla_decode", problem, against=against)
