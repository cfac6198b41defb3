"""Rotary position embedding  ->  ir.rope

With a and b the first and second channel of each pair, and `join` either `cat` (halves) or `stack`
and `flatten` (interleaved), models write one of

    x * cos + join(-b, a) * sin
    join(a * cos - b * sin, b * cos + a * sin)

and then, if the rotation is partial, put the other channels back. With the other sign on sin, in
whichever place, the rotation is inverse. Interleaved pairs that are joined as halves become
`ir.rope_to_halves`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from fusion_kernels.runtime.op import FLOATS
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.twins import first_twin
from fusion_patterns.graph.arithmetic import is_plain_add, split_scale
from fusion_patterns.graph.nodes import (
    MUL,
    SUB,
    argument,
    aten,
    columns,
    dtype,
    is_call,
    is_float_cast,
    is_last_dim,
    is_tensor,
    narrowed,
    operand,
    sole_user,
    width,
)
from fusion_patterns.idioms.rope.rotation import (
    CAT,
    MOVES_CHANNELS,
    Rotation,
    flattened,
    paired,
    stacked,
)

READ = "fusion_read_as_rope"
"""In the `meta` of each sum that has been read, so that no second reason is given for it."""


class RopeIdiom(Step):
    name = "qk_norm_rope"
    anchors = (CAT,)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        pieces = operand(node)
        if len(pieces) not in (2, 3) or not is_last_dim(node, argument(node, 1, "dim", 0)):
            return None
        if dtype(node) not in FLOATS or not width(node) or width(pieces[0]) != width(pieces[1]):
            return None
        interleaved = (stack := stacked(node)) is not None
        joined, pieces = (flattened(node), stack) if stack else (node, pieces)
        rotation = _by_pairs(rewriter, joined or node, pieces[0], pieces[1], interleaved)
        if rotation is not None:
            rotation.in_pairs = joined is None
        elif joined is not None and len(pieces) == 2:
            rotation = _by_partner(rewriter, joined, pieces[0], pieces[1], interleaved)
        return None if rotation is None else rotation.emit(rewriter, pieces[2:])


def _readings(node: Node, result: Node) -> Iterator[tuple[int, Node]]:
    """`node` as a sign times a tensor, through negations and casts no coarser than `result`."""
    sign = 1
    while True:
        yield sign, node
        if is_call(node, aten.neg.default):
            sign = -sign
        elif not (is_float_cast(node) and dtype(node) in (torch.float32, dtype(result))):
            return
        node = operand(node)


def _angle(rewriter: Rewriter, node: Node) -> tuple[int, Node]:
    """A factor as a sign times cos or sin, in the one node that stands for that value."""
    sign = 1
    while True:
        is_broadcast = is_call(node, aten.expand.default) and width(operand(node)) == width(node)
        if is_call(node, aten.neg.default):
            sign = -sign
        elif not (is_broadcast or (is_float_cast(node) and dtype(node) == torch.float32)):
            return sign, first_twin(rewriter, node)
        node = operand(node)


_Term = tuple[float, Node, Node]
"""A product's sign, x and angle."""


def _terms(rewriter: Rewriter, node: Any, result: Node) -> list[tuple[_Term, _Term]]:
    """A sum of two products, in both orders and in every reading of each."""
    outer, total = [*_readings(node, result)][-1]
    if not (is_plain_add(total) or (is_call(total, *SUB) and not total.kwargs)):
        return []
    products = []
    for term, sign in zip(total.args, (1, -1 if total.target in SUB else 1), strict=False):
        if not is_tensor(term):
            return []
        flip, term = [*_readings(term, result)][-1]
        product, scale = split_scale(term)
        if not is_call(product, *MUL) or not all(map(is_tensor, product.args)):
            return []
        products.append((outer * sign * flip * scale, operand(product), operand(product, 1)))
    readings: list[list[_Term]] = [[], []]
    for found, (scale, one, other) in zip(readings, products, strict=True):
        for x, factor in ((one, other), (other, one)):
            flip, angle = _angle(rewriter, factor)
            found += [(scale * flip * sign, each, angle) for sign, each in _readings(x, result)]
    pairs = [(one, other) for one in readings[0] for other in readings[1]]
    return pairs + [(other, one) for one, other in pairs]


def _by_pairs(
    rewriter: Rewriter, joined: Node, first: Node, second: Node, interleaved: bool
) -> Rotation | None:
    result = narrowed(joined)
    firsts, seconds = _terms(rewriter, first, result), _terms(rewriter, second, result)
    for (a_sign, a, cos), (b_sign, b, sin) in firsts:
        if not (
            (a_sign, abs(b_sign)) == (1, 1)
            and ((1, b, cos), (-b_sign, a, sin)) in seconds
            and width(cos) == width(sin) == width(a)
        ):
            continue
        for layout in (interleaved, not interleaved):
            if source := paired(a, b, layout):
                for piece in (first, second):
                    [*_readings(piece, result)][-1][1].meta[READ] = True
                if interleaved and not layout:
                    raise Refusal(MOVES_CHANNELS)
                inverse, to_halves = b_sign == 1, layout != interleaved
                return Rotation(joined, *source, cos, sin, layout, inverse, to_halves)
    return None


def _by_partner(
    rewriter: Rewriter, joined: Node, first: Node, second: Node, interleaved: bool
) -> Rotation | None:
    total, products = joined, 0
    while is_call(user := sole_user(total), *MUL, aten.neg.default) or is_float_cast(user):
        total, products = user, products + is_call(user, *MUL)
    if not products or user is None:
        return None
    total, result = user, narrowed(user)
    swaps = [
        (a_sign, source)
        for b_sign, b in _readings(first, result)
        for a_sign, a in _readings(second, result)
        if a_sign != b_sign and (source := paired(a, b, interleaved))
    ]
    terms = _terms(rewriter, total, result) if swaps else []
    for a_sign, source in swaps:
        for (swapped_sign, swapped, sin), (sign, x, cos) in terms:
            is_turn = swapped is joined and (abs(swapped_sign), sign) == (1, 1)
            if is_turn and columns(x) == source and width(cos) == width(sin) == width(x):
                total.meta[READ] = True
                return Rotation(total, *source, cos, sin, interleaved, a_sign != swapped_sign)
    return None
