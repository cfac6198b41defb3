"""qk_norm_rope, then cache[:, :, slots] = k and the same for v  ->  fusion.rope_kv_cache"""

from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node

from fusion_kernels.rope.qk_norm_rope import QKNormRope
from fusion_kernels.rope.rope_kv_cache import RopeKVCache
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.views import permuted
from fusion_patterns.graph.layout import axes_of, consumers, long_axes
from fusion_patterns.graph.nodes import CAST, aten, outputs_of, shape
from fusion_patterns.idioms.cache_writes import (
    CacheWrite,
    beside,
    read_write,
    refuse_other_caches,
    writes_of,
)
from fusion_patterns.rules.qk_norm_rope import QKNormRopeFusionPattern

_HEADS_FIRST = [0, 2, 1, 3]


class RopeKVCacheFusionPattern(Step):
    name = "rope_kv_cache"
    anchors = (QKNormRope.overload,)

    def get_inputs(self) -> list[Tensor]:
        caches = [torch.randn(1, 2, 9, 16) for _ in "kv"]
        return [*caches, torch.arange(5), *QKNormRopeFusionPattern().get_inputs()]

    def pattern(self, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *inputs: Tensor) -> Tensor:
        q, k, v = QKNormRopeFusionPattern().pattern(*inputs)
        k_cache.index_copy_(2, slots, k.transpose(0, 1)[None])
        v_cache.index_copy_(2, slots, v.transpose(0, 1)[None])
        return q

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        results = outputs_of(node)
        writes = [
            (i, write) for i in sorted(results, reverse=True) for write in writes_of(results[i])
        ]
        if not writes:
            refuse_other_caches(results.values())
            return None
        k_index, k_write = writes[0][0], read_write(writes[0][1], "k")
        k = results[k_index]
        _check_layout(k, k_write)
        v_write = _v_write(k_write)
        v = permuted(rewriter, v_write.values_of_full_rank(rewriter), _HEADS_FIRST)
        if len(shape(k)) == 3:
            v = rewriter.emit(aten.select.int, v, 0, 0)

        readers = consumers(k, through=(CAST, aten.copy.default))
        return_k = any(reader is not k_write.node for reader in readers)
        arguments = with_k_as(node, k_index) | {"check_indices": True}
        call = RopeKVCache.bind(
            **arguments, v=v, k_cache=k_write.cache, v_cache=v_write.cache,
            slots=k_write.slots_argument(rewriter), return_k=return_k,
        )  # fmt: skip
        fused = rewriter.emit(auto_functionalized, RopeKVCache.overload, **vars(call))
        old = [results.get(1 - k_index), k if return_k else None, k_write.node, v_write.node]
        return {each: rewriter.item(fused, i) for i, each in enumerate(old) if each is not None}


def with_k_as(node: Node, k_index: int) -> dict[str, Any]:
    """The arguments of a `qk_norm_rope` node, with q and k swapped if k is its first result.

    With as many k heads as q heads, only what reads the results tells the two apart.
    """
    arguments = vars(QKNormRope.bind(*node.args, **node.kwargs))
    for suffix in ("", "_weight", "_bias") if k_index == 0 else ():
        q, k = f"q{suffix}", f"k{suffix}"
        arguments[q], arguments[k] = arguments[k], arguments[q]
    if k_index == 0 and arguments["k_dtype"] is not None:
        arguments["out_dtype"], arguments["k_dtype"] = arguments["k_dtype"], arguments["out_dtype"]
    return arguments


def _check_layout(k: Node, write: CacheWrite) -> None:
    source, axes = axes_of(write.values)
    k_lacks, values_lack = 4 - len(shape(k)), 4 - len(shape(write.values))
    expected = {
        axis: _HEADS_FIRST[axis + values_lack] - k_lacks for axis in long_axes(write.values)
    }
    if source is not k or axes != expected:
        raise Refusal("k is rearranged or converted between RoPE and the cache")


def _v_write(k_write: CacheWrite) -> CacheWrite:
    """The write beside k's, to the same slots. Later layers have been fused already."""
    if not (others := beside(k_write)):
        raise Refusal("no v is written to the same slots as k")
    return read_write(next((write for write in others if write > k_write.node), others[-1]), "v")
