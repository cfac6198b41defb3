"""Saying why a rotation was left. This rule runs after the idioms, and rewrites nothing.

It asks less of a rotation than they do: any precision, more factors, and channels that are moved or
joined in any way.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.twins import first_twin
from fusion_patterns.graph.arithmetic import is_plain_add, split_scale
from fusion_patterns.graph.layout import COPIES, PERMUTE, RESHAPES, axes_of, unreshaped
from fusion_patterns.graph.nodes import (
    ADD,
    CAST,
    MUL,
    SPLITS,
    SUB,
    aten,
    dtype,
    is_call,
    is_tensor,
    operand,
    prims,
    same_shape,
    shape,
    static,
    users,
    width,
)
from fusion_patterns.idioms.rope.complex import (
    ComplexRopeIdiom,
    is_complex_product,
    is_made_complex,
)
from fusion_patterns.idioms.rope.real import READ

_SWAPS = (
    aten.cat.default,
    aten.flip.default,
    aten.index.Tensor,
    aten.roll.default,
    prims.rev.default,
)
_PICKS = (aten.slice.Tensor, aten.select.int, aten.unbind.int, *SPLITS, operator.getitem)
_MOVES = (*_SWAPS, *_PICKS, *RESHAPES, *COPIES, PERMUTE, CAST, aten.neg.default)
_SCALINGS = (*MUL, CAST, aten.neg.default)


class _Product(NamedTuple):
    scale: float
    factors: list[Node]
    dtypes: set[torch.dtype]
    """Of the casts on the way."""


class UnreadRope(ComplexRopeIdiom):
    anchors = (*ADD, *SUB, aten.mul.Tensor, aten.addcmul.default)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        if READ in node.meta or not is_tensor(node) or len(shape(node)) < 2:
            return None
        if is_complex_product(node):
            if any(is_made_complex(axes_of(unreshaped(each))[0]) for each in node.all_input_nodes):
                raise Refusal("the channels do not go straight into a complex product and back")
            return None
        if not (terms := _sum_of_products(node)):
            return None
        if x := _swapped(node, terms):
            if node.target is aten.addcmul.default:
                raise Refusal("the rotation is summed by addcmul")
            spelling = "swapped by one cat or stack of b and a, one of them negated, for it alone"
        elif x := _crossed(rewriter, node, terms):
            spelling = "the pairs of one tensor, joined again by one cat or stack"
        else:
            return None
        if dtype(node) == torch.float64:
            raise Refusal("the rotation is computed in float64")
        if not width(x):
            raise Refusal("the rotation's width is symbolic")
        if any(abs(term.scale) != 1 or len(term.factors) > 2 for term in terms):
            raise Refusal("the rotation has a factor besides cos and sin")
        if any(width(factor) != width(x) for term in terms for factor in term.factors):
            raise Refusal("cos and sin do not have a value for each pair of channels")
        if any(not term.dtypes <= {torch.float32, dtype(node)} for term in terms):
            raise Refusal("a part of the rotation is rounded to another dtype than its result")
        raise Refusal(f"the rotation's channels are not {spelling}")


def _product(node: Node, depth: int = 4) -> _Product:
    node, scale = split_scale(node)
    is_cast = is_call(node, CAST) and is_call(operand(node), *MUL, aten.neg.default)
    if not depth or not (is_cast or (is_call(node, *MUL) and all(map(is_tensor, node.args)))):
        return _Product(scale, [node], set())
    parts = [_product(each, depth - 1) for each in node.args if is_tensor(each)]
    for part in parts:
        scale *= part.scale
    dtypes = {each for part in parts for each in part.dtypes} | (
        {dtype(node)} if is_cast else set()
    )
    return _Product(scale, [factor for part in parts for factor in part.factors], dtypes)


def _sum_of_products(node: Any) -> list[_Product]:
    if is_call(node, aten.addcmul.default):
        return [_product(operand(node)), _Product(1.0, [operand(node, 1), operand(node, 2)], set())]
    is_sum = is_plain_add(node) or (is_call(node, *SUB) and not node.kwargs)
    if not is_sum or not all(map(is_tensor, node.args)) or not dtype(node).is_floating_point:
        return []
    first, second = map(_product, node.args)
    second = second._replace(scale=-second.scale) if node.target in SUB else second
    return [first, second] if min(len(first.factors), len(second.factors)) > 1 else []


def _sources(node: Node, depth: int = 6) -> Iterator[tuple[Node, bool]]:
    """The tensors whose values `node` holds, and whether they have been reordered on the way."""
    yield node, False
    if depth and is_call(node, *_MOVES):
        pieces = operand(node) if node.target is aten.cat.default else [operand(node)]
        for source, is_swapped in (found for p in pieces for found in _sources(p, depth - 1)):
            yield source, is_swapped or node.target in _SWAPS


def _swapped(node: Node, terms: list[_Product]) -> Node | None:
    """x, if the sum is `x * cos + swapped(x) * sin`."""
    for own, other in (terms, terms[::-1]):
        for x in own.factors:
            if not same_shape(shape(x), shape(node)):
                continue
            origins = {source for source, is_swapped in _sources(x) if not is_swapped}
            for partner in other.factors:
                found = {source for source, is_swapped in _sources(partner) if is_swapped}
                if same_shape(shape(partner), shape(x)) and found & origins and _turns(partner):
                    return x
    return None


def _turns(partner: Node, depth: int = 4) -> bool:
    """Whether it is reordered within its last axis, unlike a shift from token to token."""
    if is_call(partner, aten.cat.default):
        return any(not same_shape(shape(p)[-1:], shape(partner)[-1:]) for p in operand(partner))
    if is_call(partner, aten.index.Tensor):
        return len(operand(partner, 1)) == len(shape(operand(partner)))
    if is_call(partner, aten.flip.default, prims.rev.default):
        return any(static(shape(partner)[dim]) == 2 for dim in operand(partner, 1))
    return depth > 0 and is_call(partner, *_MOVES) and _turns(operand(partner), depth - 1)


def _crossed(rewriter: Rewriter, node: Node, terms: list[_Product]) -> Node | None:
    """a, if the sum is `a * cos - b * sin` and there is a `b * cos + a * sin` too."""

    def values(term: _Product) -> set[Node]:
        return {first_twin(rewriter, factor) for factor in term.factors}

    for a in terms[0].factors:
        for b in terms[1].factors:
            if a is b or not same_shape(shape(a), shape(node)):
                continue
            swap = {first_twin(rewriter, a), first_twin(rewriter, b)}
            wanted = [values(term) ^ swap for term in terms]
            for other in _sums_of(a):
                others = _sum_of_products(other) if other is not node else []
                if not others or [*map(values, others)] not in (wanted, wanted[::-1]):
                    continue
                if terms[0].scale * terms[1].scale * others[0].scale * others[1].scale < 0:
                    other.meta[READ] = True
                    return a
    return None


def _sums_of(node: Node, depth: int = 5) -> Iterator[Node]:
    for user in users(node):
        if is_call(user, *ADD, *SUB):
            yield user
        elif depth and is_call(user, *_SCALINGS):
            yield from _sums_of(user, depth - 1)
