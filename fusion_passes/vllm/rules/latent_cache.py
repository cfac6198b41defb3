"""mla_rope, then vLLM's write to its cache of latents  ->  fusion_vllm.mla_rope_cache

As in `paged_cache`, the op finds the cache and the slots by the layer's name.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.mla.rope import OPTIONS_SCHEMA, MlaRope, MlaRopeCache, MlaWriteCache
from fusion_kernels.rope.qk_norm_rope import LAST_OPTIONS_SCHEMA
from fusion_kernels.runtime.op import FP8
from fusion_passes.vllm.known import is_replaced, known_name
from fusion_passes.vllm.paged_attention import FP8_CACHES
from fusion_passes.vllm.rules.layer_ops import LAYER_NAME, context_of, define
from fusion_passes.vllm.rules.paged_cache import leave_write, unsupported_write
from fusion_patterns.engine.matching import found_by, op_term
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.graph.layout import consumers
from fusion_patterns.graph.nodes import outputs_of
from fusion_patterns.idioms.cache_writes import is_vllm_op, vllm_arguments
from fusion_patterns.idioms.combinators import in_order
from fusion_patterns.idioms.fused_ropes import mla_rope, result, results_for
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import expect, sized

# Their write is a plain store into [blocks, block size, latent then rope].
_PLAIN_WRITES = ("MLAAttentionImpl.do_kv_cache_update", "FusionMlaImpl.do_kv_cache_update")
_DEFAULTS = tuple(p.default_value for p in MlaRope.overload._schema.arguments[5:])


def is_local(layer: Any) -> bool:
    """Whether the layer keeps each of its tokens in its own cache, on this GPU."""
    return not layer.use_pcp and getattr(layer, "hisparse_cache", None) is None


def store_latents(
    latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, is_fp8: bool, scale: Tensor
) -> None:
    """The write alone, into a cache as vLLM holds it."""
    cache = cache.view(FP8) if is_fp8 else cache
    MlaWriteCache.run(latent, k_rope, cache, slots, scale if is_fp8 else None)


@functools.cache
def _can_store(backend: Any, cache_dtype: str, fits: bool, device: torch.device) -> bool:
    known = known_name(backend.do_kv_cache_update) in _PLAIN_WRITES
    if reason := unsupported_write(known and fits, cache_dtype, device):
        leave_write("mla", backend.__name__, reason)
    return reason is None


def _mla_rope_cache(
    q: Tensor, latent: Tensor, k_rope: Tensor, layer_name: Any, cos: Tensor, sin: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    _, layer, cache, slots = context_of(layer_name)
    rows, stored = (q, latent, k_rope, cos, sin), layer.kv_cache_dtype
    widths = latent.shape[-1], k_rope.shape[-1]
    if slots is not None and cache.numel():  # A profiling run has no cache yet.
        fits = cache.dim() == 3 and cache.shape[2] == sum(widths) and is_local(layer)
        fits = fits and not is_replaced(layer, "update_kv_cache")
        fits = fits and not is_replaced(layer.impl, "do_kv_cache_update")
        if _can_store(layer.impl.__class__, stored, fits, cache.device):
            cache, scale = (
                (cache.view(FP8), layer._k_scale) if stored in FP8_CACHES else (cache, None)
            )
            caches = cache.unsqueeze(1).split_with_sizes(widths, 3)
            *first, inverse, check_indices = rest + _DEFAULTS[len(rest) :]
            rest = (*first, True, scale, inverse, check_indices)
            return *MlaRopeCache.run(*rows, *caches, slots, *rest), q.new_empty(0)
    q, latent, k_rope = MlaRope.run(*rows, *rest)
    write = torch.ops.vllm.unified_mla_kv_cache_update
    return q, latent, k_rope, write(latent, k_rope[:, None], layer_name, stored, layer._k_scale)


def _fake(q: Tensor, latent: Tensor, k_rope: Tensor, name: Any, *args: Any, **kwargs: Any) -> Any:
    return *MlaRope.overload(q, latent, k_rope, *args, **kwargs), q.new_empty(0)


define(
    f"mla_rope_cache(Tensor q, Tensor latent, Tensor k_rope, {LAYER_NAME}, Tensor cos, Tensor sin, "
    f"{OPTIONS_SCHEMA}, {LAST_OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    _mla_rope_cache,
    _fake,
)


_UPDATE = "unified_mla_kv_cache_update"
_INDIRECT = "the latent and the rotated key do not go straight to the cache"


@op_term((), vllm_arguments(_UPDATE))
def _mla_cache_update(kv_c_normed: Tensor, k_pe: Tensor, layer_name: Any) -> Tensor:
    layer = context_of(layer_name)[1]
    options = layer_name, layer.kv_cache_dtype, layer._k_scale
    return torch.ops.vllm.unified_mla_kv_cache_update(kv_c_normed, k_pe, *options)


def _updates(rewriter: Rewriter, rope: Node) -> list[Node]:
    readers = consumers(latent) if (latent := outputs_of(rope).get(1)) else ()
    if not (writes := [each for each in readers if is_vllm_op(each, _UPDATE)]):
        raise Refusal(
            "the cache write is in another graph: splitting_ops holds "
            "vllm::unified_mla_kv_cache_update, or an op before it, such as the indexer"
        )
    return writes[:1]


class PagedMlaCachePattern(Rule):
    """It has no example inputs, since vLLM's write runs only in an engine."""

    name = "mla"

    def pattern(self, q: Any, latent: Any, k_rope: Any, cos: Any, sin: Any, layer_name: Any) -> Any:
        rope = mla_rope(q, latent, k_rope, cos, sin)
        latent = expect(in_order(sized(result(rope, 1), "tokens rank")), _INDIRECT)
        key = expect(in_order(result(rope, 2)), _INDIRECT)
        return rope, found_by(_updates, _mla_cache_update(latent, key, layer_name))

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, (rope, write) = match.rewriter, match.results
        arguments = vars(MlaRope.bind(*rope.args, **rope.kwargs))
        fused = rewriter.emit(
            torch.ops.fusion_vllm.mla_rope_cache.default,
            *(arguments.pop(name) for name in ("q", "latent", "k_rope")),
            match.layer_name,
            **arguments,
        )
        return results_for(rewriter, fused, [*map(outputs_of(rope).get, range(3)), write])
