"""qk_norm_rope, then vLLM's cache write  ->  fusion_vllm.rope_kv_cache

vLLM's graphs never hold the cache or the slots. Like its own write, our op takes the layer's name,
finds them at run time, and returns an empty tensor for attention to depend on.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from vllm.logger import init_logger

from fusion_kernels.rope.qk_norm_rope import LAST_QK_OPTIONS_SCHEMA, OPTIONS_SCHEMA, QKNormRope
from fusion_kernels.rope.rope_kv_cache import RopeKVCache
from fusion_passes.vllm.known import is_replaced, known_name
from fusion_passes.vllm.paged_attention import FP8_CACHES, PLAIN_CACHES, lacks_fp8, open_cache
from fusion_passes.vllm.rules.layer_ops import LAYER_NAME, context_of, define
from fusion_patterns.engine.matching import found_by, op_term
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import consumers
from fusion_patterns.graph.nodes import outputs_of, same_shape, shape
from fusion_patterns.idioms.cache_writes import is_vllm_op, vllm_arguments
from fusion_patterns.idioms.combinators import in_order
from fusion_patterns.idioms.fused_ropes import qk_norm_rope, result, results_for, with_k_as
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import named

logger = init_logger("vllm.fusion_passes")

# Their write is a plain store into [blocks, heads, block size, k then v], whatever its strides.
_PLAIN_WRITES = (
    "FlashAttentionImpl",
    "TritonAttentionImpl",
    "FlashInferImpl",
    "FusionAttentionImpl",
)
_DEFAULTS = tuple(p.default_value for p in QKNormRope.overload._schema.arguments[4:])


@functools.cache
def leave_write(name: str, writer: str, reason: str) -> None:
    """Say so, once."""
    logger.warning("fusion-passes: %s leaves the write to %s, because %s", name, writer, reason)


def unsupported_write(is_known: bool, cache_dtype: str, device: torch.device) -> str | None:
    if not is_known or cache_dtype not in PLAIN_CACHES + FP8_CACHES:
        return f"it does not know how that stores a cache of dtype {cache_dtype!r} for this layer"
    return lacks_fp8(device) if cache_dtype in FP8_CACHES else None


def writes_plainly(backend: Any) -> bool:
    return known_name(backend.do_kv_cache_update).partition(".")[0] in _PLAIN_WRITES


@functools.cache
def _can_store(backend: Any, cache_dtype: str, fits: bool, device: torch.device) -> bool:
    if reason := unsupported_write(writes_plainly(backend) and fits, cache_dtype, device):
        leave_write("rope_kv_cache", backend.__name__, reason)
    return reason is None


def _rope_kv_cache(
    q: Tensor, k: Tensor, v: Tensor, layer_name: Any, cos: Tensor, sin: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    _, layer, cache, slots = context_of(layer_name)
    done = q.new_empty(0)
    if slots is None:  # A profiling run, which has no cache yet.
        return *QKNormRope.run(q, k, cos, sin, *options), done

    impl, widths = layer.impl, (k.shape[-1], v.shape[-1])
    fits = cache.dim() == 4 and cache.shape[1::2] == (k.shape[-2], sum(widths))
    fits = fits and layer.attn_type == "decoder" and not is_replaced(impl, "do_kv_cache_update")
    if not _can_store(impl.__class__, layer.kv_cache_dtype, fits, cache.device):
        q, k = QKNormRope.run(q, k, cos, sin, *options)
        impl.do_kv_cache_update(layer, k.flatten(0, -3), v.flatten(0, -3), cache, slots)
        return q, k, done

    *caches, k_scale, v_scale = open_cache(layer, cache, widths)
    *first, inverse, check_indices, k_dtype = options + _DEFAULTS[len(options) :]
    options = (*first, True, k_scale, v_scale, True, inverse, check_indices, k_dtype)
    return *RopeKVCache.run(q, k, v, cos, sin, *caches, slots, *options), done


def _fake(q: Tensor, k: Tensor, v: Tensor, layer_name: Any, *args: Any, **kwargs: Any) -> Any:
    return *QKNormRope.overload(q, k, *args, **kwargs), q.new_empty(0)


define(
    f"rope_kv_cache(Tensor q, Tensor k, Tensor v, {LAYER_NAME}, Tensor cos, Tensor sin, "
    f"{OPTIONS_SCHEMA}, {LAST_QK_OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _rope_kv_cache,
    _fake,
)


_UPDATE = "unified_kv_cache_update"


@op_term((), vllm_arguments(_UPDATE))
def _kv_cache_update(key: Tensor, value: Tensor, layer_name: Any) -> Tensor:
    return torch.ops.vllm.unified_kv_cache_update(key, value, layer_name)


def _updates(rewriter: Rewriter, rope: Node) -> Iterator[Node]:
    """The readers of RoPE's results. It is a near miss if the pattern takes none."""
    for each in outputs_of(rope).values():
        yield from consumers(each)
    if any(is_vllm_op(node, _UPDATE) for node in rewriter.graph.nodes):
        raise Refusal("k does not go straight from RoPE to a cache of this layer's own")
    raise Refusal(
        "the graph has no cache write: splitting_ops holds vllm::unified_kv_cache_update, "
        "or the layer keeps no k and v of its own"
    )


class PagedCacheFusionPattern(Rule):
    """It has no example inputs, since vLLM's write runs only in an engine."""

    name = "rope_kv_cache"

    def pattern(
        self, q: Any, k: Any, v: Any, cos: Any, sin: Any, layer_name: Any, k_index: Any = 1
    ) -> Any:
        rope = qk_norm_rope(q, k, cos, sin)
        key = named(in_order(named(result(rope, k_index), "rotated_k")), "key")
        return rope, found_by(_updates, _kv_cache_update(key, v, layer_name))

    def check(self, match: Match) -> None:
        if not same_shape(shape(match.key)[1:], shape(match.rotated_k)[-2:]):
            raise Refusal("the cache has other heads than RoPE has")

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, (rope, write), k = match.rewriter, match.results, match.rotated_k
        arguments = with_k_as(rope, match.k_index)
        fused = rewriter.emit(
            torch.ops.fusion_vllm.rope_kv_cache.default,
            arguments.pop("q"),
            arguments.pop("k"),
            reshaped(rewriter, match.v, (*shape(k)[:-1], shape(match.v)[-1])),
            match.layer_name,
            **arguments,
        )
        return results_for(rewriter, fused, [outputs_of(rope).get(1 - match.k_index), k, write])
