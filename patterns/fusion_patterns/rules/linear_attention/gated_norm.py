"""rms_norm(x) * sigmoid(gate), or * silu(gate)  ->  fusion.gated_rms_norm

The norm may be by groups, or take its variance from an all-reduce. That collective stays where it
is: `fusion.mean_square` feeds it, and the op takes its result.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.linear_attention.gated_norm import GatedRmsNorm, MeanSquare
from fusion_kernels.linear_attention.lightning import LightningStep
from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.arithmetic import products, split_offset, split_scale
from fusion_patterns.graph.layout import RESHAPES, storage_owner, unreshaped
from fusion_patterns.graph.nodes import (
    MUL,
    aten,
    dtype,
    is_call,
    is_float_cast,
    is_tensor,
    operand,
    same_shape,
    shape,
    sole_user,
    unwidened,
    width,
)
from fusion_patterns.idioms.rms_norm import as_vector, mean_square_of

_PLAIN_SILU = {"activation": "silu", "limit": None, "alpha": 1, "up_offset": 0}
_COLLECTIVE = ("all_reduce", "wait_tensor")


class GatedNormPattern(Step):
    name = "linear_attention"
    anchors = (aten.sigmoid.default, ir.gate)
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)]

    def pattern(self, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return torch.sigmoid(gate) * F.rms_norm(x, weight.shape, weight, 1e-6)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        gate = unwidened(operand(node))
        activation = "silu" if node.target is ir.gate else "sigmoid"
        for root, others, roundings in _gated(node, gate):
            factors = [factor for other in others for factor in _factors(other, roundings)]
            if (norm := _read_norm(rewriter, factors, root)) is None:
                continue
            if not same_shape(shape(gate), shape(root)):
                raise Refusal("the gate and the normalised rows differ in shape")
            if not roundings <= {torch.float32, dtype(norm["x"]), dtype(root)}:
                raise Refusal("it rounds to a lower precision on the way")
            options = {"gate": gate, "activation": activation, "out_dtype": dtype(root)}
            return {root: rewriter.emit_op(GatedRmsNorm, **norm, **options)}
        return None

    def unprofitable(self, node: Node, target: Target) -> str | None:
        source = storage_owner(operand(node))
        chained = bool(source.args) and is_call(operand(source), LightningStep.overload)
        return target.loses("gated_rms_norm", Baseline.INDUCTOR, chained=chained)


class MeanSquarePattern(Step):
    """The side of a gated norm that comes before its all-reduce."""

    name = "linear_attention"
    anchors = (GatedRmsNorm.overload,)

    def get_inputs(self) -> list[Tensor]:
        return GatedNormPattern().get_inputs()

    def pattern(self, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        collectives = torch.ops._c10d_functional
        total = collectives.all_reduce(x.pow(2).mean(-1, keepdim=True), "sum", "0")
        return x * torch.rsqrt(collectives.wait_tensor(total) / 2 + 1e-6) * weight * gate.sigmoid()

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        variance: Any = node.kwargs.get("variance")
        if variance is None or dtype(mean := _before_collective(variance)) != torch.float32:
            return None
        x = mean_square_of(mean)
        return None if x is None else {mean: rewriter.emit_op(MeanSquare, x=x)}


def _gated(node: Node, gate: Node) -> Iterator[tuple[Node, Any, set[torch.dtype]]]:
    """Each product with the activated gate, the longest first; its other factors; its dtypes."""
    if node.target is ir.gate:
        if _PLAIN_SILU.items() <= node.kwargs.items():
            yield node, [operand(node, 1)], set()
        return
    for product in reversed(list(products(node, gate))):
        if (product.constant, product.powers) == (1, 0):
            yield product.node, product.others, set(product.dtypes)


def _factors(node: Node, roundings: set[torch.dtype]) -> Iterator[Node]:
    """Open the products that nothing else reads, and note the dtypes that they pass through."""
    inner = operand(node) if is_float_cast(node) and sole_user(node) else node
    is_product = is_call(inner, *MUL) and all(map(is_tensor, inner.args))
    if is_product and sole_user(inner):
        roundings.update((dtype(node), dtype(inner)))
        for index in range(2):
            yield from _factors(operand(inner, index), roundings)
    else:
        yield unwidened(node)


def _read_norm(rewriter: Rewriter, factors: list[Node], root: Node) -> dict[str, Any] | None:
    """The op's arguments, if the factors are a norm of `root`'s shape and at most one weight."""
    gains = [each for each in factors if as_vector(split_offset(each)[0], root)]
    rest = [each for each in factors if each not in gains]
    norm = _raised(rewriter, rest[0], root) if len(rest) == 1 else _shared(rest, root)
    if norm is None or len(gains) + (norm.get("weight") is not None) > 1:
        return None
    for gain in gains:
        weight, norm["weight_offset"] = split_offset(gain)
        norm["weight"] = as_vector(weight, root)
    return norm


def _raised(rewriter: Rewriter, factor: Node, root: Node) -> dict[str, Any] | None:
    norm = operand(factor) if is_call(factor, *RESHAPES) else factor
    if not is_call(norm, ir.rms_norm) or not same_shape(shape(factor), shape(root)):
        return None
    if sole_user(norm) is None or sole_user(factor) is None:
        raise Refusal("the normalised rows have a second consumer")
    x, group = operand(norm), None if width(norm) == width(root) else width(norm)
    if dtype(norm) not in (torch.float32, dtype(x), dtype(root)):
        raise Refusal("it rounds to a lower precision on the way")
    if norm.kwargs["bias"] is not None or (group and norm.kwargs["weight"] is not None):
        raise Refusal("the norm has a bias, or a weight that all groups share")
    options = {name: norm.kwargs[name] for name in ("weight", "eps", "weight_offset")}
    return {"x": reshaped(rewriter, x, shape(root)), "group": group, **options}


def _shared(factors: list[Node], root: Node) -> dict[str, Any] | None:
    """`x * rsqrt(all_reduce(mean(x**2)) * constant + eps)`."""
    for x, inverse in (factors, factors[::-1]) if len(factors) == 2 else ():
        if is_call(inverse, aten.rsqrt.default) and same_shape(shape(x), shape(root)):
            scaled, eps = split_offset(operand(inverse))
            variance, scale = split_scale(scaled)
            local = _before_collective(variance)
            if local is not variance and (source := mean_square_of(local)):
                is_own = unreshaped(source) is unreshaped(x)
                options = {"x": x, "variance": variance, "variance_scale": scale, "eps": eps}
                return options if is_own else None
    return None


def _before_collective(node: Node) -> Node:
    while getattr(node.target, "_opname", None) in _COLLECTIVE:
        node = operand(node)
    return node
