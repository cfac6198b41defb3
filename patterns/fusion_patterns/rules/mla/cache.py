"""mla_rope, then cache[:, :, slots] = latent and the same for k_rope  ->  fusion.mla_rope_cache"""

from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node

from fusion_kernels.mla.rope import MlaRope, MlaRopeCache
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.graph.layout import unreshaped
from fusion_patterns.graph.nodes import outputs_of, same_shape, shape
from fusion_patterns.idioms.cache_writes import (
    CacheWrite,
    read_write,
    refuse_other_caches,
    writes_of,
)
from fusion_patterns.rules.mla.rope import MlaRopePattern


class MlaCachePattern(Step):
    name = "mla"
    anchors = (MlaRope.overload,)

    def get_inputs(self) -> list[Tensor]:
        caches = [torch.randn(1, 1, 9, width) for width in (32, 8)]
        return [*caches, torch.arange(5), *MlaRopePattern().get_inputs()]

    def pattern(self, latents: Tensor, keys: Tensor, slots: Tensor, *inputs: Tensor) -> Any:
        q, latent, k_rope = MlaRopePattern().pattern(*inputs)
        latents.index_copy_(2, slots, latent[None, None])
        keys.index_copy_(2, slots, k_rope.transpose(0, 1)[None])
        return q

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        results = outputs_of(node)
        latent_write, rope_write = (_write_of(results.get(index)) for index in (1, 2))
        if latent_write is None or rope_write is None:
            refuse_other_caches(results.values())
            if latent_write or rope_write:
                raise Refusal("only one of the latent and the rotated key is written to a cache")
            return None
        latents = _read(latent_write, results[1], "latent")
        keys = _read(rope_write, results[2], "rotated key")
        if latents.slots != keys.slots:
            raise Refusal("the latent and the rotated key go to different slots")
        arguments = vars(MlaRope.bind(*node.args, **node.kwargs)) | {"check_indices": True}
        call = MlaRopeCache.bind(
            **arguments, latent_cache=latents.cache, rope_cache=keys.cache,
            slots=latents.slots_argument(rewriter),
        )  # fmt: skip
        fused = rewriter.emit(auto_functionalized, MlaRopeCache.overload, **vars(call))
        old = {**results, 3: latent_write, 4: rope_write}
        return {each: rewriter.item(fused, index) for index, each in old.items()}


def _write_of(rows: Node | None) -> Node | None:
    return None if rows is None else next(iter(writes_of(rows)), None)


def _read(node: Node, rows: Node, label: str) -> CacheWrite:
    write, (*batch, tokens, width) = read_write(node, label), shape(rows)
    sizes = (*shape(write.cache)[:2], *shape(write.values)[-2:])
    if unreshaped(write.values) is not rows or not same_shape(
        sizes, (*(batch or [1]), 1, tokens, width)
    ):
        raise Refusal("the latent or the rotated key is rearranged on its way to the cache")
    return write
