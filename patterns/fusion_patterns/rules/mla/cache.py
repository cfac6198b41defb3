"""mla_rope, then cache[:, :, slots] = latent and the same for k_rope  ->  fusion.mla_rope_cache"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node

from fusion_kernels.mla.rope import MlaRopeCache
from fusion_patterns.engine.matching import found_by
from fusion_patterns.graph.nodes import named_arguments, outputs_of
from fusion_patterns.idioms.cache_writes import latent_writes, single_head, slots_argument, written
from fusion_patterns.idioms.fused_ropes import latent_and_key, mla_rope, result, results_for
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import expect

_MOVED = "the latent or the rotated key is rearranged on its way to the cache"
_APART = "the latent and the rotated key go to different slots"
_LATENT_WRITES, _KEY_WRITES = (partial(latent_writes, index=index) for index in (1, 2))


class MlaCachePattern(Rule):
    name = "mla"

    def get_inputs(self) -> list[Tensor]:
        sizes = (5, 4, 24), (5, 40), (5, 1, 8), (5, 1, 8), (1, 1, 9, 32), (1, 1, 9, 8)
        return [*map(torch.randn, sizes), torch.arange(5)]

    def pattern(
        self, q: Any, down: Any, cos: Any, sin: Any, latents: Any, keys: Any, slots: Any
    ) -> Any:
        rope = mla_rope(q, *latent_and_key(down, (32, 8)), cos, sin)
        latent = expect(single_head(result(rope, 1)), _MOVED)
        key = expect(single_head(result(rope, 2)), _MOVED)
        return (
            rope,
            found_by(_LATENT_WRITES, written(latents, slots, latent, "latent")),
            found_by(_KEY_WRITES, written(keys, expect(slots, _APART), key, "rotated key")),
        )

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, (rope, *writes) = match.rewriter, match.results
        call = MlaRopeCache.bind(
            **named_arguments(rope) | {"check_indices": True},
            latent_cache=match.latents, rope_cache=match.keys,
            slots=slots_argument(rewriter, match.slots, match.latents),
        )  # fmt: skip
        fused = rewriter.emit(auto_functionalized, MlaRopeCache.overload, **vars(call))
        return results_for(rewriter, fused, [*map(outputs_of(rope).get, range(3)), *writes])
