"""qk_norm_rope, then cache[:, :, slots] = k and the same for v  ->  fusion.rope_kv_cache"""

from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node

from fusion_kernels.rope.rope_kv_cache import RopeKVCache
from fusion_patterns.engine.matching import found_by
from fusion_patterns.engine.views import permuted, reshaped
from fusion_patterns.graph.layout import consumers
from fusion_patterns.graph.nodes import CAST, aten, outputs_of, shape
from fusion_patterns.idioms.attention.terms import SWAP
from fusion_patterns.idioms.cache_writes import (
    heads_first,
    k_writes,
    slots_argument,
    v_writes,
    written,
)
from fusion_patterns.idioms.fused_ropes import qk_norm_rope, result, results_for, with_k_as
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import expect, named


class RopeKVCacheFusionPattern(Rule):
    name = "rope_kv_cache"

    def get_inputs(self) -> list[Tensor]:
        rows, caches = [(5, 4, 16), (5, 2, 16), (1, 2, 5, 16)], [(1, 2, 9, 16)] * 2
        return [*map(torch.randn, [*rows, (5, 1, 16), (5, 1, 16), *caches]), torch.arange(5)]

    def pattern(
        self, q: Any, k: Any, v: Any, cos: Any, sin: Any, k_cache: Any, v_cache: Any, slots: Any,
        k_index: Any = 1,
    ) -> Any:  # fmt: skip
        rope = qk_norm_rope(q, k, cos, sin)
        k = heads_first(named(result(rope, k_index), "rotated_k"))
        k = expect(k, "k is rearranged or converted between RoPE and the cache")
        k_write, v_write = written(k_cache, slots, k, "k"), written(v_cache, slots, v, "v")
        return rope, found_by(k_writes, k_write), found_by(v_writes, v_write)

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, (rope, k_write, v_write), k = match.rewriter, match.results, match.rotated_k
        v = reshaped(rewriter, match.v, (1,) * (4 - len(shape(match.v))) + shape(match.v))
        v = permuted(rewriter, v, SWAP)
        if len(shape(k)) == 3:
            v = rewriter.emit(aten.select.int, v, 0, 0)
        return_k = any(each is not k_write for each in consumers(k, (CAST, aten.copy.default)))
        call = RopeKVCache.bind(
            **with_k_as(rope, match.k_index) | {"check_indices": True},
            v=v, k_cache=match.k_cache, v_cache=match.v_cache,
            slots=slots_argument(rewriter, match.slots, match.k_cache), return_k=return_k,
        )  # fmt: skip
        fused = rewriter.emit(auto_functionalized, RopeKVCache.overload, **vars(call))
        q = outputs_of(rope).get(1 - match.k_index)
        return results_for(rewriter, fused, [q, k if return_k else None, k_write, v_write])
