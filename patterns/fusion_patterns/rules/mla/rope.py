"""rms_norm(latent), rope(k_rope), and rope on the end of each head of q  ->  fusion.mla_rope

What tells this from other RoPE is that the latent and k_rope lie side by side in one projection.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.mla.rope import MlaRope
from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.views import permuted, reshaped, sliced
from fusion_patterns.graph.layout import consumers, same_rows, unreshaped
from fusion_patterns.graph.nodes import (
    CAST,
    SPLITS,
    aten,
    columns,
    compose,
    depends_on,
    dtype,
    is_call,
    operand,
    same_shape,
    same_size,
    shape,
    width,
)
from fusion_patterns.idioms.joins import parts_of
from fusion_patterns.idioms.rope.angles import angle_arguments, same_angles
from fusion_patterns.idioms.rope.heads import head_axis

_SLICING = (aten.slice.Tensor, *SPLITS, operator.getitem, CAST)
_JOINING = (aten.cat.default, aten.slice_scatter.default, aten.copy.default, aten.reshape.default)


class MlaRopePattern(Step):
    name = "mla"
    anchors = (ir.rope, ir.rope_to_halves)
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(size) for size in ((5, 4, 24), (5, 40), 32, (5, 1, 8), (5, 1, 8))]

    def pattern(self, q: Tensor, down: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Any:
        def rotate(x: Tensor) -> Tensor:
            a, b = x.chunk(2, -1)
            return x * cos + torch.cat((-b, a), -1) * sin

        latent, k_rope = down.split((32, 8), -1)
        q = torch.cat((q[..., :16], rotate(q[..., 16:])), -1)
        return q, F.rms_norm(latent, weight.shape, weight, 1e-6), rotate(k_rope[:, None])

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        """`node` is taken for k's rotation."""
        k_rope = unreshaped(operand(node))
        if width(k_rope) != width(node) or (norm := _norm_beside(k_rope)) is None:
            return None
        q_rope, joined, (base, head) = _queries(rewriter, node)
        if node.kwargs["rotary_dim"] != width(node):
            raise Refusal("only a part of the shared key is rotated")
        if norm.kwargs["bias"] is not None:
            raise Refusal("the latent's norm has a bias")
        axis, rank = head_axis(operand(q_rope), operand(node), operand(node, 1)), len(shape(node))
        if not same_size(shape(node)[axis], 1):
            raise Refusal("the rotated key is not one for all heads")
        angles = angle_arguments(rewriter, [node, q_rope], axis)
        if "mrope_section" in angles:
            raise Refusal("latent attention with mRoPE")

        order = [*(i for i in range(rank - 1) if i != axis), axis, rank - 1]
        tokens = [shape(node)[i] for i in order[:-2]]
        fused = rewriter.emit_op(
            MlaRope,
            q=permuted(rewriter, sliced(rewriter, base, head), order),
            latent=reshaped(rewriter, operand(norm), (*tokens, width(norm))),
            k_rope=reshaped(rewriter, k_rope, (*tokens, width(node))),
            **angles,
            **{name: norm.kwargs[name] for name in ("weight", "eps", "weight_offset")},
            interleaved=node.kwargs["interleaved"],
            to_halves=node.target is ir.rope_to_halves,
        )
        q, latent, k = (rewriter.item(fused, index) for index in range(3))
        return {
            joined: permuted(rewriter, q, [order.index(i) for i in range(rank)]),
            norm: reshaped(rewriter, latent, shape(norm)),
            node: reshaped(rewriter, k, shape(node)),
        }


def _columns_of_rows(node: Node) -> tuple[Node, range]:
    """`columns`, also through changes to the shape of the leading axes."""
    base, indices = columns(node)
    if (source := same_rows(base)) is base:
        return base, indices
    base, outer = _columns_of_rows(source)
    return base, compose(outer, indices)


def _norm_beside(k_rope: Node) -> Node | None:
    """The norm of the columns that end where `k_rope`'s start."""
    base, own = _columns_of_rows(k_rope)
    for reader in consumers(base, through=_SLICING) if own and own.start else ():
        if is_call(reader, ir.rms_norm):
            source, other = _columns_of_rows(operand(reader))
            if source is base and other == range(other.start, own.start):
                return reader
    return None


def _queries(rewriter: Rewriter, k: Node) -> tuple[Node, Node, tuple[Node, range]]:
    """q's rotation, the node that holds its whole heads again, and where those came from."""
    for q in _neighbours(rewriter, k):
        base, turned = columns(operand(q))
        for joined in sorted(_within(q, steps=4), reverse=True):
            if (parts := parts_of(joined)) is None or same_rows(parts[1]) is not q:
                continue
            source, kept = parts[0]
            head = range(kept.start, turned.stop)
            is_whole = source is base and [*kept, *turned] == [*head]
            if is_whole and same_shape(shape(parts[1]), shape(q)) and dtype(base) == dtype(q):
                return q, joined, (base, head)
    raise Refusal("the rotated channels of q do not go back to the end of their heads")


def _neighbours(rewriter: Rewriter, k: Node) -> list[Node]:
    """The rotations like k's on either side of it, but not one that k is computed from."""
    alike = [
        other
        for other in k.graph.find_nodes(op="call_function", target=k.target)
        if other.kwargs == k.kwargs and same_angles(rewriter, other, k)
    ]
    index = alike.index(k)
    before = [other for other in alike[:index][-1:] if not depends_on(k, other)]
    return before + alike[index + 1 :][:1]


def _within(node: Node, steps: int) -> set[Node]:
    """The joins that are at most so many copies and joins away."""
    users = [user for user in node.users if is_call(user, *_JOINING)]
    return {*users, *(later for user in users if steps for later in _within(user, steps - 1))}
