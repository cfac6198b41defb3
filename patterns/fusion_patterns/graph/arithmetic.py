"""Reading sums and products, whatever the order and grouping of their operands."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fusion_patterns.graph.nodes import (
    ADD,
    DIV,
    MUL,
    aten,
    dtype,
    is_call,
    is_float_cast,
    is_tensor,
    is_widening,
    number,
    operand,
    sole_user,
    unwidened,
)

POW = aten.pow.Tensor_Scalar


def close(a: float, b: float) -> bool:
    """Equal to within float32's precision, which is how far models spell out their constants."""
    return math.isclose(a, b, rel_tol=1e-7)


def is_plain_add(node: Any) -> bool:
    return is_call(node, *ADD) and len(node.args) == 2 and node.kwargs in ({}, {"alpha": 1})


def other_operand(node: Node, known: Node) -> Any:
    return operand(node, 1) if operand(node) is known else operand(node)


def split_offset(node: Node) -> tuple[Node, float]:
    """`node` as `tensor + constant`, where the constant may be 0."""
    node = unwidened(node)
    if is_plain_add(node):
        for tensor, constant in (node.args, node.args[::-1]):
            if (offset := number(constant)) is not None and is_tensor(tensor):
                return unwidened(tensor), offset
    return node, 0.0


def split_scale(node: Node) -> tuple[Node, float]:
    """`node` as `tensor * constant`, where the constant may be 1."""
    node = unwidened(node)
    if is_call(node, aten.neg.default):
        inner, scale = operand(node), -1.0
    elif is_call(node, *DIV) and (divisor := number(operand(node, 1))):
        inner, scale = operand(node), 1 / divisor
    elif is_call(node, *MUL) and (right := number(operand(node, 1))) is not None:
        inner, scale = operand(node), right
    elif is_call(node, *MUL) and (left := number(operand(node))) is not None:
        inner, scale = operand(node, 1), left
    else:
        return node, 1.0
    tensor, more = split_scale(inner)
    return tensor, scale * more


@dataclass(frozen=True)
class Product:
    """`node` is `constant * x**powers * core`, times each of `others`."""

    node: Node
    constant: float = 1.0
    powers: int = 0
    others: tuple[Node, ...] = ()
    dtypes: frozenset[torch.dtype] = frozenset()
    """Every precision to which the product was rounded on the way."""

    def times(self, factor: Any, x: Node, depth: int = 2) -> "Product":
        if (constant := number(factor)) is not None:
            return replace(self, constant=self.constant * constant)
        factor = unwidened(factor)
        if factor is x:
            return replace(self, powers=self.powers + 1)
        if depth and is_call(factor, *MUL):
            opened = self.times(operand(factor), x, depth - 1).times(
                operand(factor, 1), x, depth - 1
            )
            if opened.powers > self.powers:
                return opened
        return replace(self, others=(*self.others, factor))

    def rounds_only_as(self, x: Node) -> bool:
        """False if it holds a deliberate rounding, which a float32 kernel would drop."""
        return self.dtypes <= {torch.float32, dtype(x), dtype(self.node)}


def products(core: Node, x: Node, divisor: bool = False) -> Iterator[Product]:
    """Follow `core` (or, with `divisor`, `1 / core`) through multiplications and casts.

    Yields each longer product, until one has several users.
    """
    product = Product(core)
    while (user := sole_user(product.node)) is not None:
        node = product.node
        if is_float_cast(user):
            pass
        elif divisor and is_call(user, *DIV) and operand(user, 1) is node is not operand(user):
            product, divisor = product.times(operand(user), x), False
        elif divisor and is_call(user, aten.reciprocal.default):
            divisor = False
        elif not divisor and is_call(user, *MUL) and operand(user) is not operand(user, 1):
            product = product.times(other_operand(user, node), x)
        else:
            return
        product = replace(product, node=user, dtypes=product.dtypes | {dtype(user)})
        if not divisor and not is_widening(user):
            yield product


def polynomial(node: Any, x: Node, depth: int = 8) -> dict[int, float] | None:
    """`node` as coefficients by power of `x`, if it is a polynomial in `x`."""
    if (constant := number(node)) is not None:
        return {0: constant}
    if (node := unwidened(node)) is x:
        return {1: 1.0}
    if depth and is_call(node, POW) and operand(node, 1) in (2, 3):
        factors = [operand(node)] * int(operand(node, 1))
    elif depth and (is_call(node, *MUL) or is_plain_add(node)):
        factors = list(node.args)
    else:
        return None
    parts = [part for factor in factors if (part := polynomial(factor, x, depth - 1))]
    if len(parts) < len(factors):
        return None
    result = parts[0]
    for part in parts[1:]:
        if is_plain_add(node):
            terms = [*result.items(), *part.items()]
        else:
            terms = [(i + j, a * b) for i, a in result.items() for j, b in part.items()]
        result = {power: sum(c for p, c in terms if p == power) for power, _ in terms}
    return result
