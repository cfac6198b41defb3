"""Attention over keys and values that are expanded from a latent  ->  fusion.mla_attention

Expanding costs a product for every cached token, at every step. Instead the keys' half of that
weight is applied to the queries, and the values' half to the result.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.mla.head_linear import HeadLinear
from fusion_kernels.mla.masked import MlaAttention
from fusion_patterns.engine.rewriter import Refusal
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import permuted, reshaped, sliced
from fusion_patterns.graph.layout import storage_owner
from fusion_patterns.graph.nodes import (
    dtype,
    leads_only_to,
    operand,
    same_shape,
    shape,
    static,
    width,
)
from fusion_patterns.idioms.attention.mask_ranges import WAS
from fusion_patterns.idioms.attention.operands import as_4d_mask
from fusion_patterns.idioms.attention.terms import SWAP, quiet_attention, replaced_by
from fusion_patterns.idioms.joins import some_columns
from fusion_patterns.idioms.latents import by_heads, up_projection, with_shared_key
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import named


class MlaAttentionPattern(Rule):
    name = "mla"
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        sizes = ((1, 4, 1, 24), (1, 9, 32), (1, 1, 9, 8), (4 * 32, 32))
        return [torch.randn(size).bfloat16() / 4 for size in sizes]

    def pattern(
        self, q: Any, latent: Any, k_rope: Any, weight: Any, bias: Any = None, scale: Any = None
    ) -> Any:
        both = by_heads(named(up_projection(latent, weight, bias), "product"), 4)
        k = named(with_shared_key(some_columns(both, "key_rows", slice(16)), k_rope), "k")
        v = some_columns(both, "value_rows", slice(16, 32))
        return quiet_attention(q, k, v, ..., scale=scale)

    def check(self, match: Match) -> None:
        found, heads = match.found, shape(match.q)[:2]
        if match.bias is not None:
            raise Refusal("the latent's up-projection has a bias")
        if found.softcap is not None or found.sinks is not None:
            raise Refusal("latent attention has no softcap and no sinks")
        if not leads_only_to(match.product, found.result):
            raise Refusal("the expanded keys or values have another use, so nothing would be saved")
        is_static = width(match.q) is not None and static(heads[1]) is not None
        if not (is_static and same_shape(shape(match.k)[:2], heads)):
            raise Refusal("the heads are symbolic, or the queries have more than the keys")

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, found, weight = match.rewriter, match.found, match.weight
        (batch, heads, queries, size), keys = shape(match.q), shape(match.k)[2]
        size, rank, kept = int(size), width(match.latent), len(match.key_rows)
        by_head = reshaped(rewriter, weight, (heads, shape(weight)[0] // heads, rank))

        def project(x: Node, matrices: Node) -> Node:
            rows = reshaped(rewriter, x, (batch * queries, heads, width(x)))
            constant = rewriter.is_constant(weight)
            out = rewriter.emit_op(HeadLinear, x=rows, weight=matrices, constant_weight=constant)
            return reshaped(rewriter, out, (batch, queries, heads, width(out)))

        q = permuted(rewriter, match.q, SWAP)
        up_keys = sliced(rewriter, by_head, match.key_rows, 1)
        up_values = permuted(rewriter, sliced(rewriter, by_head, match.value_rows, 1), [0, 2, 1])
        fused = rewriter.emit_op(
            MlaAttention,
            q=project(sliced(rewriter, q, range(kept)), up_keys),
            q_rope=sliced(rewriter, q, range(kept, size)),
            latent=reshaped(rewriter, match.latent, (batch, 1, keys, rank)),
            k_rope=match.k_rope,
            mask=found.mask and as_4d_mask(rewriter, found.mask, keys),
            scale=size**-0.5 if match.scale is None else match.scale,
            causal=found.causal,
        )
        fused.meta[WAS] = found.is_library_call, False
        return replaced_by(rewriter, found.result, project(fused, up_values))

    def unprofitable(self, node: Node, target: Target) -> str | None:
        attention = storage_owner(operand(node))
        q, q_rope = operand(attention), operand(attention, 1)
        facts = {"dtype": dtype(q), "widths": (width(q) or 0, width(q_rope) or 0)}
        return target.loses("mla_attention", Baseline.INDUCTOR, shape(q)[1], shape(q)[0], **facts)
