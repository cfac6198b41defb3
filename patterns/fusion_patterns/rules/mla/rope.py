"""rms_norm(latent), rope(k_rope), and rope on the end of each head of q  ->  fusion.mla_rope

What tells this from other RoPE is that the latent and k_rope lie side by side in one projection.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.mla.rope import MlaRope
from fusion_patterns import ir
from fusion_patterns.engine.matching import found_by
from fusion_patterns.engine.rewriter import Refusal
from fusion_patterns.engine.views import permuted, reshaped, sliced
from fusion_patterns.graph.nodes import dtype, operand, same_size, shape, width
from fusion_patterns.idioms.joins import joined, some_columns
from fusion_patterns.idioms.latents import (
    Q_APART,
    as_one_head,
    norms_beside,
    part_of_rows,
    rejoined_queries,
    rotated,
)
from fusion_patterns.idioms.rope.angles import angle_arguments
from fusion_patterns.idioms.rope.heads import head_axis
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import named, rms_norm


class MlaRopePattern(Rule):
    name = "mla"
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(size) for size in ((5, 4, 24), (5, 40), 32, (5, 1, 8), (5, 1, 8))]

    def pattern(self, q: Any, down: Any, weight: Any, cos: Any, sin: Any) -> Any:
        latent = rms_norm(named(part_of_rows(down, slice(32)), "latent"), weight, ...)
        k = rotated(as_one_head(named(part_of_rows(down, slice(32, 40)), "k_rope")), cos, sin)
        q_end = named(rotated(some_columns(q, "turned", slice(16, 24)), cos, sin), "q_end")
        q = joined(some_columns(q, "kept", slice(16)), q_end)
        return found_by(norms_beside, latent), found_by(rejoined_queries, q), k

    def check(self, match: Match) -> None:
        (norm, _, k), kept, turned = match.results, match.kept, match.turned
        match.head = range(kept.start, turned.stop)
        if [*kept, *turned] != [*match.head] or dtype(match.q) != dtype(match.q_end):
            raise Refusal(Q_APART)
        if k.kwargs["rotary_dim"] != width(k):
            raise Refusal("only a part of the shared key is rotated")
        if norm.kwargs["bias"] is not None:
            raise Refusal("the latent's norm has a bias")
        match.axis = head_axis(operand(match.q_end), operand(k), match.cos)
        if not same_size(shape(k)[match.axis], 1):
            raise Refusal("the rotated key is not one for all heads")

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, (norm, q, k), axis = match.rewriter, match.results, match.axis
        angles = angle_arguments(rewriter, [k, match.q_end], axis)
        if "mrope_section" in angles:
            raise Refusal("latent attention with mRoPE")
        rank = len(shape(k))
        order = [*(i for i in range(rank - 1) if i != axis), axis, rank - 1]
        tokens = [shape(k)[i] for i in order[:-2]]
        fused = rewriter.emit_op(
            MlaRope,
            q=permuted(rewriter, sliced(rewriter, match.q, match.head), order),
            latent=reshaped(rewriter, match.latent, (*tokens, width(norm))),
            k_rope=reshaped(rewriter, match.k_rope, (*tokens, width(k))),
            **angles,
            **{name: norm.kwargs[name] for name in ("weight", "eps", "weight_offset")},
            interleaved=k.kwargs["interleaved"],
            to_halves=k.target is ir.rope_to_halves,
        )
        new_q, new_latent, new_k = (rewriter.item(fused, index) for index in range(3))
        return {
            q: permuted(rewriter, new_q, [order.index(i) for i in range(rank)]),
            norm: reshaped(rewriter, new_latent, shape(norm)),
            k: reshaped(rewriter, new_k, shape(k)),
        }
