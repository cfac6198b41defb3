"""state = exp(-slope) * state + k.T @ v; q @ state, for one token  ->  fusion.lightning_step"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.linear_attention.lightning import LightningStep
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.views import reshaped, sliced
from fusion_patterns.graph.arithmetic import is_plain_add, split_scale
from fusion_patterns.graph.layout import unreshaped
from fusion_patterns.graph.nodes import (
    MUL,
    aten,
    columns,
    dtype,
    is_call,
    is_float_cast,
    is_tensor,
    operand,
    same_shape,
    shape,
    unwidened,
    width,
)
from fusion_patterns.idioms.gate import silu_input

BMM = aten.bmm.default


class LightningStepPattern(Step):
    name = "linear_attention"
    anchors = (BMM,)
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(2, 4, 1, 48), torch.randn(2, 4, 16, 16), torch.rand(4, 1, 1)]

    def pattern(self, qkv: Tensor, state: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = F.silu(qkv).chunk(3, -1)
        state = torch.exp(-slopes) * state + k.mT @ v
        return q @ state, state

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        q, new = operand(node), unreshaped(operand(node, 1))
        if not is_plain_add(new) or len(sizes := shape(new)) != 4:
            return None
        batch, heads, k_dim, v_dim = sizes
        if not same_shape(shape(node), (batch * heads, 1, v_dim)):
            return None
        for decayed, added in (new.args, new.args[::-1]):
            if (pair := _outer_product(added, sizes)) and is_call(decayed, *MUL):
                state, slopes = _state_and_slopes(decayed, sizes)
                rows, silu = _before_silu(rewriter, [q, *pair])
                q, k, v = (
                    reshaped(rewriter, x, (batch, heads, size))
                    for x, size in zip(rows, (k_dim, k_dim, v_dim), strict=True)
                )
                slopes = reshaped(rewriter, slopes, (heads,))
                fused = rewriter.emit_op(
                    LightningStep, q=q, k=k, v=v, slopes=slopes, state=state, silu=silu
                )
                out = reshaped(rewriter, rewriter.item(fused, 0), shape(node))
                return {node: out, new: rewriter.item(fused, 1)}
        return None


def _outer_product(node: Any, sizes: tuple[Any, ...]) -> tuple[Node, Node] | None:
    """k and v, if `node` is their product for each head. Inductor may have made that a `mul`."""
    if not is_tensor(node) or not same_shape(shape(node), sizes):
        return None
    product = unreshaped(node)
    product = operand(product) if is_float_cast(product) else product
    if not is_call(product, BMM, *MUL) or not all(map(is_tensor, product.args)):
        return None
    *leading, k_dim, v_dim = shape(product)
    if not same_shape((k_dim, v_dim), sizes[2:]):
        return None
    pair = unwidened(operand(product)), unwidened(operand(product, 1))
    for k, v in (pair,) if product.target is BMM else (pair, pair[::-1]):
        if same_shape((*shape(k), *shape(v)), (*leading, k_dim, 1, *leading, 1, v_dim)):
            return k, v
    return None


def _state_and_slopes(product: Node, sizes: tuple[Any, ...]) -> tuple[Node, Node]:
    for state, decay in (product.args, product.args[::-1]):
        if is_tensor(state) and same_shape(shape(state), sizes) and is_tensor(decay):
            by_head = [1] * (4 - len(shape(decay))) + list(shape(decay))
            decay = unreshaped(unwidened(decay))
            if same_shape(by_head, (1, sizes[1], 1, 1)) and is_call(decay, aten.exp.default):
                slopes, factor = split_scale(operand(decay))
                if factor == -1:
                    return state, slopes
    raise Refusal("the state does not decay by exp(-slope), with one slope for each head")


def _before_silu(rewriter: Rewriter, rows: list[Node]) -> tuple[list[Node], bool]:
    """q, k and v before their SiLU, if they all have one."""
    found = []
    for x in rows:
        base, indices = columns(unreshaped(x))
        activated = unreshaped(base)
        source = silu_input(operand(activated) if is_float_cast(activated) else activated)
        if source is None or not width(base) or {dtype(source), dtype(activated)} != {dtype(x)}:
            return rows, False
        found.append((source, shape(base), indices))
    return [sliced(rewriter, reshaped(rewriter, x, sizes), part) for x, sizes, part in found], True
