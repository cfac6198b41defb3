"""rope(rms_norm(q)), rope(rms_norm(k))  ->  fusion.qk_norm_rope"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.rope.qk_norm_rope import QKNormRope
from fusion_patterns.engine.target import Target
from fusion_patterns.idioms.rope.angles import angle_arguments
from fusion_patterns.idioms.rope.heads import HeadPair, q_k_and_v
from fusion_patterns.idioms.rope.pairs import partners
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import moved, named, optional, rms_norm, rope, siblings


class QKNormRopeFusionPattern(Rule):
    name = "qk_norm_rope"
    head_dim, heads = 16, (4, 2, 2)

    def __init__(
        self,
        vllm_config: Any = None,
        head_dim: int = 16,
        num_heads: int = 4,
        num_kv_heads: int = 2,
        eps: float = 1e-6,
    ) -> None:
        """The arguments are those of vLLM's patterns. They shape only the example."""
        self.head_dim, self.heads = head_dim, (num_heads, num_kv_heads, num_kv_heads)

    def get_inputs(self) -> list[Tensor]:
        dim, heads = self.head_dim, sum(self.heads)
        return [torch.randn(size) for size in ((5, heads, dim), dim, dim, (5, 1, dim), (5, 1, dim))]

    def pattern(self, qkv: Any, q_weight: Any, k_weight: Any, cos: Any, sin: Any) -> Any:
        def head(x: Any, weight: Any, label: str) -> Any:
            normed = moved(named(rms_norm(x, weight, ...), f"{label}_norm"))
            return rope(optional(normed), cos, sin, ...)

        q, k, v = q_k_and_v(qkv, self.heads)
        return *siblings(head(q, q_weight, "q"), head(k, k_weight, "k"), search=partners), v

    def check(self, match: Match) -> None:
        match.pair = HeadPair.read(match.results[:2], (match.q_norm, match.k_norm))

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, pair = match.rewriter, match.pair
        angles = angle_arguments(rewriter, pair.ropes, pair.axis)
        fused = rewriter.emit_op(QKNormRope, **angles, **pair.arguments(rewriter))
        return pair.results(rewriter, fused)

    # A subclass may give these two reasons under either name.
    def unsupported(self, op: Node, target: Target) -> str | None:
        return self.obstacle(op, target)

    def unprofitable(self, op: Node, target: Target) -> str | None:
        return self.objection(op, target)

    obstacle, objection = Rule.unsupported, Rule.unprofitable
