"""mla_rope, then cache[:, :, slots] = latent and the same for k_rope  ->  fusion.mla_rope_cache"""

from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node

from fusion_kernels.mla.rope import MlaRope, MlaRopeCache
from fusion_patterns.base import GraphPattern
from fusion_patterns.layout import consumers, unreshaped
from fusion_patterns.mla.rope import MlaRopePattern
from fusion_patterns.nodes import is_call, operand, outputs_of, same_shape, shape
from fusion_patterns.rewriter import Refusal, Rewriter
from fusion_patterns.rope_kv_cache import WRITES, check_write, first_slot, refuse_if_appended


class MlaCachePattern(GraphPattern):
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
            refuse_if_appended(results.values())
            return None
        slots = check_write(latent_write, "latent")
        if check_write(rope_write, "rotated key") is not slots:
            raise Refusal("the latent and the rotated key go to different slots")
        call = MlaRopeCache.bind(
            **vars(MlaRope.bind(*node.args, **node.kwargs)), latent_cache=operand(latent_write),
            rope_cache=operand(rope_write), slots=first_slot(slots) or slots,
        )  # fmt: skip
        fused = rewriter.emit(auto_functionalized, MlaRopeCache.overload, **vars(call))
        old = {**results, 3: latent_write, 4: rope_write}
        return {each: rewriter.item(fused, index) for index, each in old.items()}


def _write_of(rows: Node | None) -> Node | None:
    if rows is None:
        return None
    for write in consumers(rows):
        if is_call(write, *WRITES) and unreshaped(written := operand(write, 2)) is rows:
            *batch, tokens, width = shape(rows)
            if not same_shape(shape(written), (*(batch or [1]), 1, tokens, width)):
                raise Refusal("the latent or the rotated key is rearranged on its way to the cache")
            return write
    return None
