"""Attention as a term of patterns, and the way back from a fused op to its result."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.attention.dense import Attention
from fusion_patterns.engine.matching import NAMES, op_term
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.views import permuted, reshaped
from fusion_patterns.graph.bmm import MM
from fusion_patterns.graph.layout import COPIES, PERMUTE, permutation
from fusion_patterns.graph.nodes import dtype, is_call, same_shape, same_size, shape, sole_user
from fusion_patterns.idioms.attention.eager import PRODUCTS, read_eager
from fusion_patterns.idioms.attention.operands import Found, original
from fusion_patterns.idioms.attention.sdpa import SDPA, read_sdpa

SWAP = [0, 2, 1, 3]
"""From heads before tokens to tokens before heads, and back."""


def _read(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    """The match gets `found`, the attention as it was spelled."""
    if found := (read_sdpa(node) if is_call(node, *SDPA) else read_eager(rewriter, node)):
        q, k, v, scale = _operands_of(rewriter, found)
        yield vars(found) | {"q": q, "k": k, "v": v, "scale": scale, NAMES: {"found": found}}


def _read_quietly(rewriter: Rewriter, node: Node) -> list[dict[str, Any]]:
    try:
        return list(_read(rewriter, node))
    except Refusal:
        return []


@op_term([*SDPA, *PRODUCTS], _read)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Any spelling, on [batch, heads, tokens, channels]. k and v are from before `repeat_kv`."""
    if softcap is None and sinks is None:
        if (repeats := q.shape[1] // k.shape[1]) > 1:
            k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)
    options = {"mask": mask, "scale": scale, "causal": causal, "softcap": softcap, "sinks": sinks}
    return Attention.bind(q.transpose(1, 2), k, v, **options).reference().transpose(1, 2)


quiet_attention = op_term([*SDPA, *PRODUCTS], _read_quietly)(attention)
"""For passes other than `attention`, which alone reports the attention that cannot be read."""


@op_term(MM, _read)
def attention_by_mm(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Spelled-out attention with one head at batch 1, whose products are plain `mm`s."""
    if any(each is not None for each in (mask, softcap, sinks)):
        return attention(q, k, v, mask, scale, False, softcap, sinks)
    scores = q[0, 0] @ k[0, 0].T * (scale or q.shape[-1] ** -0.5)
    return (scores.softmax(-1) @ v[0, 0])[None, None]


def _operands_of(rewriter: Rewriter, found: Found) -> tuple[Node, Node, Node, float | None]:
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
    """`fused` has tokens before heads, so it also replaces a transpose and copy of `old`."""
    heads_first = [shape(fused)[axis] for axis in SWAP]
    swap = sole_user(old)
    if same_shape(shape(old), heads_first) and is_call(swap, PERMUTE) and permutation(swap) == SWAP:
        copy = sole_user(swap)
        return {copy if is_call(copy, *COPIES) else swap: fused}
    return {old: reshaped(rewriter, permuted(rewriter, fused, SWAP), shape(old))}
