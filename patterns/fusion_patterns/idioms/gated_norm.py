"""Terms for a norm that is multiplied by an activated gate, in any order of the factors."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.linear_attention.gated_norm import GatedRmsNorm
from fusion_patterns import ir
from fusion_patterns.engine.matching import NAMES, Bindings, Term, combinator, match_all, op_term
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.graph.arithmetic import products, split_offset, split_scale
from fusion_patterns.graph.layout import RESHAPES, unreshaped
from fusion_patterns.graph.nodes import (
    MUL,
    aten,
    dtype,
    is_call,
    is_float_cast,
    is_tensor,
    named_arguments,
    operand,
    same_shape,
    shape,
    sole_user,
    unwidened,
)
from fusion_patterns.idioms.rms_norm import as_vector, mean_square_of

_PLAIN_SILU = {"activation": "silu", "limit": None, "alpha": 1, "up_offset": 0}
_COLLECTIVE = ("all_reduce", "wait_tensor")


def _read_gated(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    """`rows` is one node, or a tuple of factors. The match gets `product` and its `roundings`."""
    gate = unwidened(operand(node))
    for product, others, roundings in _products_with(node, gate):
        factors = [factor for other in others for factor in _factors(other, roundings)]
        gains = [each for each in factors if as_vector(split_offset(each)[0], product)]
        rest = tuple(each for each in factors if each not in gains)
        if len(gains) + sum(map(_is_weighted_norm, rest)) > 1:
            continue
        gain, offset = split_offset(gains[0]) if gains else (None, 0.0)
        yield {
            "rows": rest[0] if len(rest) == 1 else rest,
            "gate": gate,
            "activation": "silu" if node.target is ir.gate else "sigmoid",
            "gain": as_vector(gain, product),
            "gain_offset": offset,
            NAMES: {"product": product, "roundings": roundings},
        }


@op_term([aten.sigmoid.default, ir.gate], _read_gated)
def gated(
    rows: Tensor,
    gate: Tensor,
    activation: str = "sigmoid",
    gain: Tensor | None = None,
    gain_offset: float = 0.0,
) -> Tensor:
    """`gain` is a weight that is applied outside the norm, which then has none of its own."""
    product = rows * (F.silu(gate) if activation == "silu" else gate.sigmoid())
    return product if gain is None else product * (gain + gain_offset)


def _products_with(node: Node, gate: Node) -> Iterator[tuple[Node, Any, set[torch.dtype]]]:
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


def _ungrouped(node: Node) -> Node:
    return operand(node) if is_call(node, *RESHAPES) else node


def _is_weighted_norm(node: Node) -> bool:
    return is_call(norm := _ungrouped(node), ir.rms_norm) and norm.kwargs["weight"] is not None


@combinator
def by_groups(term: Term, found: Any, bound: Bindings) -> Iterator[Bindings]:
    """`by_groups(norm)`, as the rows of `gated`: the norm, perhaps with its groups put together."""
    if isinstance(found, Node) and same_shape(shape(found), shape(bound["product"])):
        yield from term.matches(_ungrouped(found), bound)


@combinator
def norm_across_ranks(
    term: Term, found: Any, bound: Bindings, *options: Term
) -> Iterator[Bindings]:
    """`norm_across_ranks(x, scale, eps)`, as the rows of `gated`. The match gets `variance`.

    It finds `x * rsqrt(variance * scale + eps)`, where `variance` is `all_reduce(mean(x**2))`.
    """
    for x, inverse in (found, found[::-1]) if isinstance(found, tuple) and len(found) == 2 else ():
        if is_call(inverse, aten.rsqrt.default) and same_shape(shape(x), shape(bound["product"])):
            scaled, eps = split_offset(operand(inverse))
            variance, scale = split_scale(scaled)
            local = _before_collective(variance)
            source = local is not variance and mean_square_of(local)
            if source and unreshaped(source) is unreshaped(x):
                pairs = [*zip((term, *options), (x, scale, eps), strict=True)]
                yield from match_all(pairs, bound | {"variance": variance})


def _before_collective(node: Node) -> Node:
    while getattr(node.target, "_opname", None) in _COLLECTIVE:
        node = operand(node)
    return node


@op_term((), lambda rewriter, node: [{"x": _before_collective(node)}])
def all_reduced(x: Tensor) -> Tensor:
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(x, "sum", "0"))


def _read_mean_square(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    if dtype(node) == torch.float32 and (x := mean_square_of(node)):
        yield {"x": x}


@op_term((), _read_mean_square)
def mean_square(x: Tensor) -> Tensor:
    return x.float().pow(2).mean(-1, keepdim=True)


@op_term([GatedRmsNorm.overload], lambda rewriter, node: [named_arguments(node)])
def gated_rms_norm(x: Tensor, gate: Tensor, variance: Tensor) -> Tensor:
    """Our op, with any other options. On tensors, it is code that becomes this op."""
    return x * torch.rsqrt(variance + 1e-6) * gate.sigmoid()
