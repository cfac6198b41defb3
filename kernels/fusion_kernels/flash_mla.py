"""FlashMLA's functions, on our kernels: `from fusion_kernels.flash_mla import ...`.

Logarithms are natural. A row with no key gives zeros, -inf for its largest score, and, unlike the
bare ops, +inf for its log-sum-exp.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fusion_kernels.mla.decode import MlaDecode
from fusion_kernels.mla.sparse import MlaSparse
from fusion_kernels.runtime.op import FP8, require

__all__ = ["flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Two placeholders. The kernel plans its splits at each launch, so no plan can go stale."""
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    device = tensors[0].device if tensors else None
    splits = torch.empty(0, dtype=torch.int32, device=device)
    return splits.new_empty(0, 8), splits


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any = None,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: None = None,
    extra_indices_in_kvcache: None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the output, [batch, queries, heads, head_dim_v], and [batch, heads, queries]."""
    extras = (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
    require(all(extra is None for extra in extras), "a second cache (extra_k_cache) is not taken")
    message = "enable_batch_invariant is not taken: how the keys are split depends on the batch"
    require(not enable_batch_invariant, message)
    require(q.dim() == 4, "q must be [batch, queries, heads, head_dim], not {}", q.shape)
    fits = k_cache.dim() == 4 and k_cache.shape[2] == 1
    require(fits, "k_cache must be [blocks, slots, 1, head_dim], not {}", k_cache.shape)
    cache, (batch, queries, _, width) = k_cache.squeeze(2), q.shape
    if is_fp8_kvcache:  # Rows as wide as q's are plain FP8, and wider ones are packed.
        require(cache.itemsize == 1, "is_fp8_kvcache is set, but k_cache is {}", cache.dtype)
        cache = cache.view(FP8 if cache.shape[2] == width else torch.uint8)
    parts = _split(q.flatten(0, 1), head_dim_v)
    if indices is None:
        has_tables = block_table is not None and cache_seqlens is not None
        require(has_tables, "without indices, block_table and cache_seqlens are needed")
        require(topk_length is None, "topk_length needs indices")
        fits = cache_seqlens is not None and cache_seqlens.shape == (batch,)
        require(fits, "cache_seqlens must have one entry for each of {} requests", batch)
        result, lse = MlaDecode.overload(
            *parts, cache, block_table, cache_seqlens, None, softmax_scale, causal
        )
    else:
        require(not causal, "causal must be False with indices")
        fits = indices.dim() == 3 and indices.shape[:2] == (batch, queries)
        require(fits, "indices must be [{}, {}, topk], not {}", batch, queries, indices.shape)
        if topk_length is not None:
            message = "topk_length must have one entry for each of {} requests, not shape {}"
            require(topk_length.shape == (batch,), message, batch, topk_length.shape)
            topk_length = topk_length[:, None].expand(-1, queries).flatten()
        result, _, lse = MlaSparse.overload(
            *parts, cache, indices.flatten(0, 1), softmax_scale, topk_length
        )
    result, lse = (x.unflatten(0, (batch, queries)) for x in (result, lse))
    return _finished(result, lse, attn_sink, out), _as_returned(lse).transpose(1, 2).contiguous()


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, [tokens, heads, d_v], the largest score and the log-sum-exp."""
    for name, x, axes in (("kv", kv, "keys, 1, head_dim"), ("indices", indices, "tokens, 1, topk")):
        require(x.dim() == 3 and x.shape[1] == 1, "{} must be [{}], not {}", name, axes, x.shape)
    result, peaks, lse = MlaSparse.overload(
        *_split(q, d_v), kv, indices.squeeze(1), sm_scale, topk_length
    )
    return _finished(result, lse, attn_sink, out), peaks, _as_returned(lse)


def _split(q: Tensor, latent: int) -> tuple[Tensor, ...]:
    require(0 < latent <= q.shape[-1], "values of {} do not fit heads of {}", latent, q.shape[-1])
    return q.split((latent, q.shape[-1] - latent), -1)


def _as_returned(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse.isneginf(), math.inf)


def _finished(result: Tensor, lse: Tensor, sinks: Tensor | None, out: Tensor | None) -> Tensor:
    if out is not None:
        require(out.shape == result.shape, "out must be {}, not {}", result.shape, out.shape)
    if sinks is not None:  # They take a share of the output, and none of the log-sum-exp.
        message = "attn_sink must have one value for each of {} heads, not shape {}"
        require(sinks.shape == lse.shape[-1:], message, lse.shape[-1], sinks.shape)
        share = (lse - sinks).sigmoid().masked_fill(lse.isneginf(), 0)
        result = (result * share[..., None]).to(result.dtype)
    return result if out is None else out.copy_(result)
