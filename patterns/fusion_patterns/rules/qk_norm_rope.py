"""rope(rms_norm(q)), rope(rms_norm(k))  ->  fusion.qk_norm_rope

q and k may be slices of one packed projection: the op reads them in place, through strides.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.rope.qk_norm_rope import QKNormRope
from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import GraphPattern
from fusion_patterns.engine.views import permuted, reshaped
from fusion_patterns.graph.nodes import dtype, operand, shape, static
from fusion_patterns.idioms.rope.angles import angle_arguments
from fusion_patterns.idioms.rope.heads import Heads, before_widening, head_axis
from fusion_patterns.idioms.rope.pairs import pair_of
from fusion_patterns.idioms.rope.rotation import MOVES_CHANNELS


class QKNormRopeFusionPattern(GraphPattern):
    name = "qk_norm_rope"
    anchors = (ir.rope, ir.rope_to_halves)

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(size) for size in ((5, 8, 16), 16, 16, (5, 1, 16), (5, 1, 16))]

    def pattern(
        self, qkv: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        def norm_and_rotate(x: Tensor, weight: Tensor) -> Tensor:
            x = F.rms_norm(x, weight.shape, weight, 1e-6)
            a, b = x.chunk(2, -1)
            return x * cos + torch.cat((-b, a), -1) * sin

        q, k, v = qkv.split((4, 2, 2), 1)
        return norm_and_rotate(q, q_weight), norm_and_rotate(k, k_weight), v

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        if node.target is ir.rope_to_halves:
            raise Refusal(MOVES_CHANNELS)
        if (ropes := pair_of(rewriter, node)) is None:
            return None
        axis = head_axis(operand(ropes[0]), operand(ropes[1]), operand(node, 1))
        ropes.sort(key=lambda rope: -(static(shape(rope)[axis]) or 0))  # q has the most heads.
        q, k = Heads.read("q", ropes[0]), Heads.read("k", ropes[1])
        options = {
            **angle_arguments(rewriter, ropes, axis),
            "rotary_dim": node.kwargs["rotary_dim"],
            "interleaved": node.kwargs["interleaved"],
            "out_dtype": dtype(q.rope),
            "k_dtype": None if dtype(k.rope) == dtype(q.rope) else dtype(k.rope),
        }
        inputs = [x.before_norm(rewriter) for x in (q, k)]
        options |= _norm(rewriter, q, k, inputs, axis)
        narrow = [before_widening(rewriter, x) for x in inputs]
        inputs = narrow if dtype(narrow[0]) == dtype(narrow[1]) else inputs

        rank = len(shape(node))
        order = [*(i for i in range(rank - 1) if i != axis), axis, rank - 1]
        inputs = [permuted(rewriter, x, order) for x in inputs]
        fused = rewriter.emit_op(QKNormRope, q=inputs[0], k=inputs[1], **options)
        back = [order.index(i) for i in range(rank)]
        return {
            x.rope: permuted(rewriter, rewriter.item(fused, i), back) for i, x in enumerate((q, k))
        }


def _norm(rewriter: Rewriter, q: Heads, k: Heads, inputs: list[Node], axis: int) -> dict[str, Any]:
    if q.norm is None and k.norm is None:
        return {}
    if q.norm is None or k.norm is None:
        raise Refusal("only one of q and k is normalised")
    options = {}
    for name in ("eps", "weight_offset"):
        options[name] = q.option(name)
        if q.option(name) != k.option(name):
            raise Refusal(f"q's norm has {name} {q.option(name)} but k's has {k.option(name)}")
    if q.is_normed_by_head and k.is_normed_by_head:
        options["norm"] = "head"
    elif q.is_normed_across(inputs[0], axis) and k.is_normed_across(inputs[1], axis):
        options["norm"] = "all_heads"
    else:
        raise Refusal("the norm spans neither one head nor all heads")
    for x in (q, k):
        for name in ("weight", "bias"):
            vector = x.option(name)
            if vector is not None and not x.is_normed_by_head:
                vector = reshaped(rewriter, vector, (shape(x.x)[axis], shape(x.x)[-1]))
            options[f"{x.label}_{name}"] = vector
    return options
