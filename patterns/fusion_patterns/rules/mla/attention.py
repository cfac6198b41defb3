"""Attention over keys and values that are expanded from a latent  ->  fusion.mla_attention

Expanding costs a product for every cached token, at every step. Instead the keys' half of that
weight is applied to the queries, and the values' half to the result.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.mla.head_linear import HeadLinear
from fusion_kernels.mla.masked import MlaAttention
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import permuted, reshaped, sliced
from fusion_patterns.graph.layout import axes_of, long_axes, storage_owner, unreshaped
from fusion_patterns.graph.nodes import (
    columns,
    dtype,
    is_call,
    leads_only_to,
    operand,
    same_shape,
    shape,
    static,
    width,
)
from fusion_patterns.idioms.attention.mask_ranges import WAS
from fusion_patterns.idioms.attention.operands import EXPAND, as_4d_mask
from fusion_patterns.idioms.joins import parts_of
from fusion_patterns.idioms.linear_layers import PRODUCTS, read_linear
from fusion_patterns.rules.attention import (
    SWAP,
    AttentionFusionPattern,
    operands_of,
    read_attention,
    replaced_by,
)

"""Latent attention does over three times the work for each query and key. At DeepSeek's sizes that
outgrows the expansion at 170 queries, and sooner against a library's products."""


@dataclass
class _Expansion:
    """Each head's key is `latent @ weight[head, key_rows].T`, then `k_rope`. Values likewise."""

    product: Node
    latent: Node
    k_rope: Node
    weight: Node
    key_rows: range
    value_rows: range


class MlaAttentionPattern(AttentionFusionPattern):
    name = "mla"
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        sizes = ((1, 4, 1, 24), (1, 9, 32), (1, 1, 9, 8), (4 * 32, 32))
        return [torch.randn(size).bfloat16() / 4 for size in sizes]

    def pattern(self, q: Tensor, latent: Tensor, k_rope: Tensor, weight: Tensor) -> Tensor:
        k, v = F.linear(latent, weight).unflatten(2, (4, 32)).transpose(1, 2).chunk(2, -1)
        k = torch.cat((k, k_rope.expand(-1, 4, -1, -1)), -1)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).contiguous()

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        try:
            if (found := read_attention(rewriter, node)) is None:
                return None
            q, k, v, scale = operands_of(rewriter, found)
        except Refusal:  # The `attention` pass reports it.
            return None
        if (expansion := _read_expansion(k, v)) is None:
            return None
        if found.softcap is not None or found.sinks is not None:
            raise Refusal("latent attention has no softcap and no sinks")
        if not leads_only_to(expansion.product, found.result):
            raise Refusal("the expanded keys or values have another use, so nothing would be saved")
        (batch, heads, queries, _), keys, size = shape(q), shape(k)[2], width(q)
        if size is None or static(heads) is None or not same_shape(shape(k)[:2], (batch, heads)):
            raise Refusal("the heads are symbolic, or the queries have more than the keys")
        weight, rank, kept = expansion.weight, width(expansion.latent), len(expansion.key_rows)
        by_head = reshaped(rewriter, weight, (heads, shape(weight)[0] // heads, rank))

        def project(x: Node, matrices: Node) -> Node:
            rows = reshaped(rewriter, x, (batch * queries, heads, width(x)))
            constant = rewriter.is_constant(weight)
            out = rewriter.emit_op(HeadLinear, x=rows, weight=matrices, constant_weight=constant)
            return reshaped(rewriter, out, (batch, queries, heads, width(out)))

        q = permuted(rewriter, q, SWAP)
        up_keys = sliced(rewriter, by_head, expansion.key_rows, 1)
        up_values = permuted(
            rewriter, sliced(rewriter, by_head, expansion.value_rows, 1), [0, 2, 1]
        )
        fused = rewriter.emit_op(
            MlaAttention,
            q=project(sliced(rewriter, q, range(kept)), up_keys),
            q_rope=sliced(rewriter, q, range(kept, size)),
            latent=reshaped(rewriter, expansion.latent, (batch, 1, keys, rank)),
            k_rope=expansion.k_rope,
            mask=found.mask and as_4d_mask(rewriter, found.mask, keys),
            scale=size**-0.5 if scale is None else scale,
            causal=found.causal,
        )
        fused.meta[WAS] = found.is_library_call, False
        return replaced_by(rewriter, found.result, project(fused, up_values))

    def unprofitable(self, node: Node, target: Target) -> str | None:
        attention = storage_owner(operand(node))
        q, q_rope = operand(attention), operand(attention, 1)
        facts = {"dtype": dtype(q), "widths": (width(q) or 0, width(q_rope) or 0)}
        return target.loses("mla_attention", Baseline.INDUCTOR, shape(q)[1], **facts)


def _read_expansion(k: Node, v: Node) -> _Expansion | None:
    if (parts := parts_of(k)) is None:
        return None
    ((both, key_rows), k_rope), (source, value_rows) = parts, columns(v)
    (batch, heads, keys, _), size = shape(k), width(both)
    k_rope = operand(k_rope) if is_call(k_rope, EXPAND) else k_rope
    if source is not both or not same_shape(shape(k_rope), (batch, 1, keys, shape(k_rope)[-1])):
        return None
    tokens_first, axes = axes_of(both)
    in_memory = [axes[axis] for axis in SWAP if axis in long_axes(both)]
    product = unreshaped(tokens_first)
    if in_memory != sorted(in_memory) or not is_call(product, *PRODUCTS) or not size:
        return None
    if width(product) != heads * size or dtype(product) != dtype(k):
        return None
    if (linear := read_linear(product)) is None:
        return None
    if linear.bias or linear.residual:
        raise Refusal("the latent's up-projection has a bias")
    return _Expansion(product, linear.x, k_rope, linear.weight, key_rows, value_rows)
