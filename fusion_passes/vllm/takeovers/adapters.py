"""Our kernels under the signatures of vLLM's ops. `ValueError` hands a call back to vLLM."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusion_kernels.attention.ragged import VarlenAttention
from fusion_kernels.attention.write_kv_cache import WriteKVCache
from fusion_kernels.cards.card import card_of
from fusion_kernels.cards.problem import Baseline, Count, Problem
from fusion_kernels.gate.gated_activation import GatedActivation
from fusion_kernels.linear.quant_matmul import QuantMatmul
from fusion_kernels.moe.align import MoeAlign
from fusion_kernels.moe.route import MoeRoute
from fusion_kernels.moe.weighted_sum import MoeSum
from fusion_kernels.norm.add_rms_norm import AddRmsNorm, RmsNorm
from fusion_kernels.norm.hc_head import HcHead
from fusion_kernels.quant.ops import Quantize
from fusion_kernels.rope.in_place import RopeInPlace
from fusion_kernels.runtime.op import FP8, Op, require
from fusion_passes.vllm.paged_attention import FP8_CACHES, PLAIN_CACHES, lacks_fp8
from fusion_passes.vllm.rules.latent_cache import store_latents
from fusion_passes.vllm.rules.paged_cache import leave_write


@functools.cache
def _rest(op: type[Op], start: int, **given: Any) -> tuple[Any, ...]:
    """The arguments of `op` from `start` on, by position."""
    return tuple(given.get(p.name, p.default_value) for p in op.overload._schema.arguments[start:])


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: Any = None) -> Tensor:
    require(variance_size is None, "the variance is taken over part of each row")
    return RmsNorm.run(x, weight, epsilon)


def add_rms_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: Any = None
) -> tuple[Tensor, Tensor]:
    require(variance_size is None and x.dtype == x_residual.dtype, "it is not the plain norm")
    return AddRmsNorm.run(x, x_residual, weight, epsilon, 0.0, None, None)


def rotate(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    require(key is not None and positions.dim() == 1 and query.numel(), "it is not a q and a k")
    q, k = (x if x.dim() == 3 else x.unflatten(-1, (-1, head_size)) for x in (query, key))
    require(q.shape[-1] == head_size, "the last axis is not a head")
    RopeInPlace.run(q, k, cos_sin_cache, positions, not is_neox)
    return query, key


def rotary_embedding(*args: Any) -> None:
    require(not any(args[6:]), "the rotation is inverse, or starts inside the head")
    rotate(*args[:6])


def silu_and_mul(layer: Any, x: Tensor) -> Tensor:
    return GatedActivation.run(x, None, "silu", None, 1.0, 0.0, None)


def silu_and_mul_with_clamp(layer: Any, x: Tensor) -> Tensor:
    return GatedActivation.run(x, None, "silu", layer.swiglu_limit, layer.alpha, layer.beta, None)


def _is_fp8(override: str, stored: str, cache: Tensor) -> bool:
    require(stored in PLAIN_CACHES or stored in FP8_CACHES, "a cache of dtype {}", stored)
    if stored in FP8_CACHES and (reason := lacks_fp8(cache.device)):
        leave_write(override, "vLLM", reason)
        raise ValueError(reason)
    return stored in FP8_CACHES


def write_cache(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, stored: str, *scales: Any
) -> None:
    require(k_cache.dim() == v_cache.dim() == 4, "the cache is not [blocks, slots, heads, dim]")
    if _is_fp8("paged_cache_write", stored, k_cache):
        k_cache, v_cache = k_cache.view(FP8), v_cache.view(FP8)
    else:
        scales = None, None
    WriteKVCache.run(k, v, k_cache.transpose(1, 2), v_cache.transpose(1, 2), slots, *scales)


def write_latents(
    latent: Tensor,
    k_rope: Tensor,
    cache: Tensor,
    slots: Tensor,
    stored: str,
    scale: Tensor,
    skip_scale: bool = False,
) -> None:
    is_fp8, tokens = _is_fp8("latent_cache_write", stored, cache), slots.shape[0]
    require(not skip_scale, "the values are scaled already")
    if tokens < latent.shape[0]:
        latent, k_rope = latent[:tokens], k_rope[:tokens]
    store_latents(latent, k_rope, cache, slots, is_fp8, scale)


def vision_attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | None = None,
    sequence_lengths: Tensor | None = None,
) -> Tensor:
    is_plain = layer.attn_backend.name != "FLASHINFER" and not getattr(layer, "fp8_enabled", False)
    require(is_plain and sequence_lengths is None, "the lengths are in a backend's own format")
    batch, longest = query.shape[:2]
    q, k, v = (x.reshape(batch * x.shape[1], -1, layer.head_size) for x in (query, key, value))
    if cu_seqlens is None:
        steps = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
        starts = steps * longest, steps * key.shape[1]
    else:
        starts, longest = (cu_seqlens, cu_seqlens), len(q)
    options = _rest(VarlenAttention, 5, scale=layer.scale)
    return VarlenAttention.run(q, k, v, *starts, *options[:6], longest, False)[0].view(query.shape)


def group_quant(
    x: Tensor,
    steps: Tensor,
    scales: Tensor,
    group: int,
    eps: float,
    lowest: float,
    highest: float,
    power_of_two: bool,
    *unused: bool,
) -> None:
    require((lowest, highest) == (-448, 448) and steps.dtype == FP8, "it is not all of FP8 e4m3")
    by_columns = scales.dim() == 2 and not scales.is_contiguous()
    options = _rest(
        Quantize, 1, group=group, min_scale=max(eps / 448, 1e-10 * power_of_two),
        power_of_two=power_of_two, column_major=by_columns,
    )  # fmt: skip
    Quantize.run_into([steps, scales.t() if by_columns else scales], x, *options)


def _in_blocks(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> bool:
    return a_scales.numel() not in (1, len(a)) or b_scales.numel() not in (1, b.shape[1])


def scaled_mm_pays(out: Tensor, a: Tensor, *rest: Any) -> bool:
    scales = "blocks" if _in_blocks(a, *rest[:3]) else "rows"
    problem = Problem(Count(len(a)), a.dtype, (a.shape[1],), scales=scales)
    return not card_of(a.device).loses("scaled_mm", problem, against=Baseline.CUTLASS)


def moe_align_pays(ids: Tensor, *rest: Any) -> bool:
    problem = Problem(Count(ids.numel()))
    return not card_of(ids.device).loses("moe_align", problem, against=Baseline.VLLM_LAYER)


def scaled_mm(
    out: Tensor, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None
) -> None:
    if _in_blocks(a, b, a_scales, b_scales):
        x_scales, weight_scales = a_scales, b_scales.t()
    else:
        x_scales, weight_scales = a_scales.view(-1, 1), b_scales.view(-1, 1)
    QuantMatmul.run_into(
        [out], a, [b.t()], [weight_scales], [] if bias is None else [bias.view(-1)], x_scales,
        *_rest(QuantMatmul, 5, out_dtype=out.dtype),
    )  # fmt: skip


def _top_k(
    scoring: str, outs: list[Tensor], logits: Tensor, renormalize: bool, bias: Any, *rest: Any
) -> None:
    (weights, ids, sources), (scale, padding) = outs, rest
    (tokens, top_k), dtypes = ids.shape, (weights.dtype, ids.dtype)
    MoeRoute.run_into(
        [weights, ids], logits, top_k, scoring, renormalize, bias, 1, 1, 1, scale, 0.0, padding,
        *dtypes,
    )  # fmt: skip
    sources.copy_(torch.arange(ids.numel(), device=ids.device).view(top_k, tokens).t())


def topk_softmax(*args: Any) -> None:
    _top_k("softmax", list(args[:3]), args[3], args[4], args[5], 1.0, *args[6:] or [None])


def topk_sigmoid(*args: Any) -> None:
    _top_k("sigmoid", list(args[:3]), args[3], args[4], args[5], args[6], *args[7:] or [None])


def grouped_topk(
    scores: Tensor,
    groups: int,
    top_groups: int,
    top_k: int,
    renormalize: bool,
    scale: float,
    bias: Tensor,
    scoring: int,
    padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    require(scoring in (0, 1), "scoring function {} is unknown", scoring)
    return MoeRoute.run(
        scores, top_k, "sigmoid" if scoring else "none", renormalize, bias, groups, top_groups, 2,
        scale, 1e-20, padding, None, None,
    )  # fmt: skip


def moe_align(ids: Tensor, experts: int, block_size: int, *rest: Any) -> None:
    require(all(each is None for each in rest[3:]), "it maps the experts, or inverts the order")
    MoeAlign.run_into(list(rest[:3]), ids, experts, block_size, rest[0].shape[0])


def moe_sum(x: Tensor, out: Tensor, ids: Tensor | None = None, expert_map: Any = None) -> None:
    require(expert_map is None, "some experts are on other ranks")
    MoeSum.run_into([out], x, None, ids, None, out.dtype)


def hc_head_layer(layer: Any, x: Tensor, *rest: Any) -> Tensor:
    out = HcHead.run(x.reshape(-1, *x.shape[-2:]), *rest)
    return out.view(*x.shape[:-2], x.shape[-1])
