"""repeat_kv, then SDPA or a spelled-out softmax(q @ k.T) @ v  ->  fusion.attention"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.attention.dense import Attention
from fusion_kernels.cards.problem import Baseline
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.target import Target, may_guard
from fusion_patterns.engine.views import permuted, reshaped
from fusion_patterns.graph.bmm import MM
from fusion_patterns.graph.layout import COPIES, PERMUTE, permutation
from fusion_patterns.graph.nodes import (
    dtype,
    is_call,
    same_shape,
    same_size,
    shape,
    sole_user,
    value,
)
from fusion_patterns.idioms.attention.eager import PRODUCTS, read_eager
from fusion_patterns.idioms.attention.mask_ranges import WAS
from fusion_patterns.idioms.attention.operands import Found, as_4d_mask, original
from fusion_patterns.idioms.attention.sdpa import SDPA, read_sdpa

SWAP = [0, 2, 1, 3]


class AttentionFusionPattern(Step):
    name = "attention"
    anchors: Sequence[Any] = (*SDPA, *PRODUCTS)

    def get_inputs(self) -> list[Tensor]:
        q, k, v = (torch.randn(1, heads, tokens, 16) for heads, tokens in ((4, 1), (2, 9), (2, 9)))
        return [q.bfloat16(), k.bfloat16(), v.bfloat16(), torch.arange(9).view(1, 1, 1, 9) < 6]

    def pattern(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).contiguous()

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        if (found := read_attention(rewriter, node)) is None:
            return None
        q, k, v, scale = operands_of(rewriter, found)
        mask = found.mask and as_4d_mask(rewriter, found.mask, shape(k)[2])
        fused = rewriter.emit_op(
            Attention, q=permuted(rewriter, q, SWAP), k=k, v=v, mask=mask, scale=scale,
            causal=found.causal, softcap=found.softcap, sinks=found.sinks,
        )  # fmt: skip
        fused.meta[WAS] = found.is_library_call, not same_shape(shape(k), shape(found.k))
        return replaced_by(rewriter, found.result, fused)

    def unprofitable(self, node: Node, target: Target) -> str | None:
        call = Attention.bind(*map(value, node.args), **torch.fx.map_arg(node.kwargs, value))  # type: ignore[arg-type]
        was_library_call, was_repeated = node.meta[WAS]
        return target.loses(
            "attention",
            Baseline.SDPA if was_library_call else Baseline.INDUCTOR,
            call.q.shape[1] * (call.q.shape[2] // call.k.shape[1]),
            dtype=call.q.dtype,
            widths=tuple(int(x.shape[3]) if may_guard(x.shape[3]) else 0 for x in (call.q, call.v)),
            strided=not all(same_size(x.stride(3), 1) for x in (call.q, call.k, call.v)),
            mask=None if call.mask is None else call.mask.dtype,
            repeats_kv=was_repeated,
        )


class OneHeadAttentionPattern(AttentionFusionPattern):
    """With one head at batch 1 the products are `mm`s, which `fused_linear` would take."""

    anchors = MM
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(1, tokens, 16).bfloat16() for tokens in (3, 9, 9)]

    def pattern(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:  # type: ignore[override]
        def product(a: Tensor, b: Tensor) -> Tensor:
            return torch.mm(a.squeeze(0), b.squeeze(0)).unsqueeze(0)

        return product((product(q, k.mT) / 4).softmax(-1), v)


def read_attention(rewriter: Rewriter, node: Node) -> Found | None:
    return read_sdpa(node) if is_call(node, *SDPA) else read_eager(rewriter, node)


def operands_of(rewriter: Rewriter, found: Found) -> tuple[Node, Node, Node, float | None]:
    """q, k and v in the result's dtype and with their own numbers of heads, and the scale."""
    wanted, scaled = dtype(found.result), found.scale is not None
    (q, q_factor), (k, k_factor), (v, _) = (
        original(rewriter, x, wanted, scaled and index < 2)
        for index, x in enumerate((found.q, found.k, found.v))
    )
    if not same_shape(shape(q), shape(found.q)):
        q, q_factor = found.q, 1.0
    if not same_size(shape(k)[1], shape(v)[1]):
        k, k_factor, v = found.k, 1.0, found.v
    if {dtype(q), dtype(k), dtype(v)} != {wanted}:
        raise Refusal("q, k, v and the result do not have one dtype")
    return q, k, v, None if found.scale is None else found.scale * q_factor * k_factor


def replaced_by(rewriter: Rewriter, old: Node, fused: Node) -> dict[Node, Node]:
    """The op's result has tokens before heads, so it also stands for the copy that puts them so."""
    heads_first = [shape(fused)[axis] for axis in SWAP]
    swap = sole_user(old)
    if same_shape(shape(old), heads_first) and is_call(swap, PERMUTE) and permutation(swap) == SWAP:
        copy = sole_user(swap)
        return {copy if is_call(copy, *COPIES) else swap: fused}
    return {old: reshaped(rewriter, permuted(rewriter, fused, SWAP), shape(old))}
