"""Rotary position embedding  ->  canonical.rope

With a and b the first and second channel of each pair, and `join` either `cat` (halves) or `stack`
and `flatten` (interleaved), models write one of

    x * cos + join(-b, a) * sin
    join(a * cos - b * sin, b * cos + a * sin)

and then, if the rotation is partial, put the other channels back. Interleaved pairs that are joined
as halves become `canonical.rope_to_halves`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.op import FLOATS
from fusion_patterns import canonical
from fusion_patterns.base import GraphPattern
from fusion_patterns.idioms.arithmetic import is_plain_add, other_operand, split_scale
from fusion_patterns.layout import RESHAPES
from fusion_patterns.nodes import (
    MUL,
    SUB,
    argument,
    aten,
    columns,
    dtype,
    is_call,
    is_last_dim,
    is_tensor,
    is_widening,
    narrowed,
    operand,
    same_shape,
    shape,
    sole_user,
    unwidened,
    width,
)
from fusion_patterns.rewriter import Refusal, Rewriter
from fusion_patterns.views import sliced

CAT = aten.cat.default
MOVES_CHANNELS = "the rotation also moves channels between halves and pairs"


@dataclass
class _Rotation:
    root: Node
    base: Node
    turned: range
    """The columns of `base` that are rotated."""
    cos: Node
    sin: Node
    to_halves: bool = False


class RopeIdiom(GraphPattern):
    name = "qk_norm_rope"
    anchors = (CAT,)

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 2, 8), torch.randn(3, 1, 8), torch.randn(3, 1, 8)]

    def pattern(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return x * cos + torch.cat((-b, a), -1) * sin

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        pieces = operand(node)
        if len(pieces) not in (2, 3) or not is_last_dim(node, argument(node, 1, "dim", 0)):
            return None
        if dtype(node) not in FLOATS or not width(node) or width(pieces[0]) != width(pieces[1]):
            return None
        joined, interleaved = node, _is_stack(node)
        if interleaved:
            joined, pieces = next(iter(node.users)), [operand(piece) for piece in pieces]
        rotation = _by_pairs(joined, pieces[0], pieces[1], interleaved)
        if rotation is None and len(pieces) == 2:
            rotation = _by_partner(joined, pieces[0], pieces[1], interleaved)
        if rotation is None:
            return None
        if rotation.to_halves and len(pieces) > 2:
            raise Refusal(MOVES_CHANNELS)
        if rotation.to_halves:
            root, kept = narrowed(node), rotation.turned
        else:
            root, kept = _with_tail(rotation, pieces[2:])
        target: Any = canonical.rope_to_halves if rotation.to_halves else canonical.rope
        if not same_shape(shape(root)[:-1], shape(rotation.base)[:-1]):
            raise Refusal("cos and sin broadcast the rotated tensor to a larger shape")
        new = rewriter.emit(
            target, sliced(rewriter, rotation.base, kept), rotation.cos, rotation.sin,
            rotary_dim=len(rotation.turned), interleaved=interleaved or rotation.to_halves,
            inverse=False, dtype=dtype(root), like=root,
        )  # fmt: skip
        return {root: new}


def _is_stack(cat: Node) -> bool:
    """Whether `cat` is `stack((a, b), -1)` and its only use is `flatten(-2)`."""
    flat, leading = sole_user(cat), shape(cat)[:-1]
    return (
        width(cat) == 2
        and is_call(flat, *RESHAPES)
        and same_shape(shape(flat)[:-1], leading[:-1])
        and all(
            is_call(piece, *RESHAPES) and same_shape(shape(operand(piece)), leading)
            for piece in operand(cat)
        )
    )


def _paired(a: Node, b: Node, interleaved: bool) -> tuple[Node, range] | None:
    """The tensor and columns whose pairs have first channels `a` and second channels `b`."""
    (base, first), (other, second) = columns(a), columns(b)
    turned, half = range(first.start, first.start + 2 * len(first)), len(first)
    wanted = (turned[::2], turned[1::2]) if interleaved else (turned[:half], turned[half:])
    return (base, turned) if base is other and half and (first, second) == wanted else None


def _terms(node: Any) -> list[tuple[float, Node, Node]]:
    """A sum of two products as (sign, factor, factor), with each product both ways round."""
    node = unwidened(node)
    if not (is_plain_add(node) or (is_call(node, *SUB) and not node.kwargs)):
        return []
    found = []
    for term, sign in zip(node.args, (1, -1 if node.target in SUB else 1), strict=False):
        product, scale = split_scale(term) if is_tensor(term) else (None, 1.0)
        if not is_call(product, *MUL) or not all(map(is_tensor, product.args)):
            return []
        for x, angle in (product.args, product.args[::-1]):
            x = unwidened(x)
            negated = is_call(x, aten.neg.default)
            x, flip = (unwidened(operand(x)), -1) if negated else (x, 1)
            found.append((sign * scale * flip, x, unwidened(angle)))
    return found


def _by_pairs(joined: Node, first: Node, second: Node, interleaved: bool) -> _Rotation | None:
    firsts, seconds = _terms(first), _terms(second)
    for a_sign, a, cos in firsts:
        for b_sign, b, sin in firsts:
            if (
                (a_sign, b_sign) == (1, -1)
                and (1, b, cos) in seconds
                and (1, a, sin) in seconds
                and width(cos) == width(sin) == width(a)
            ):
                if source := _paired(a, b, interleaved):
                    return _Rotation(joined, *source, cos, sin)
                if source := _paired(a, b, not interleaved):
                    if interleaved:
                        raise Refusal(MOVES_CHANNELS)
                    return _Rotation(joined, *source, cos, sin, to_halves=True)
    return None


def _by_partner(joined: Node, first: Node, second: Node, interleaved: bool) -> _Rotation | None:
    first = unwidened(first)
    if not is_call(first, aten.neg.default):
        return None
    if not (source := _paired(second, operand(first), interleaved)):
        return None
    partner = joined
    while is_widening(user := sole_user(partner)):
        partner = user
    product = sole_user(partner)
    total = sole_user(product) if is_call(product, *MUL) else None
    if product is not None and total is not None:
        sin, terms = unwidened(other_operand(product, partner)), _terms(total)
        for sign, x, cos in terms if (1, joined, sin) in terms else ():
            if sign == 1 and columns(x) == source and width(cos) == width(sin) == width(x):
                return _Rotation(total, *source, cos, sin)
    raise Refusal("the channels are swapped as for RoPE, but not used as x * cos + swapped * sin")


def _with_tail(rotation: _Rotation, extra: list[Node]) -> tuple[Node, range]:
    """The node that holds the whole head again, and the columns of the base that went into it."""
    root, base, turned = rotation.root, rotation.base, rotation.turned
    if not extra:
        root = narrowed(root)
        user = sole_user(written := root)
        if is_call(user, aten.copy.default) and operand(user, 1) is root:
            is_exact = dtype(user) == dtype(root) and same_shape(shape(user), shape(root))
            written, user = user, sole_user(user) if is_exact else None
        if is_call(user, aten.slice_scatter.default) and operand(user, 1) is written:
            source, whole = columns(operand(user))
            dim, start, step = (argument(user, *at) for at in ((2, "", 0), (3, "", 0), (5, "", 1)))
            leads = source is base and whole[: len(turned)] == turned
            if leads and is_last_dim(user, dim) and (start or 0, step) == (0, 1):
                return narrowed(user), whole
        is_cat = is_call(user, CAT) and is_last_dim(user, argument(user, 1, "dim", 0))
        if user is None or not is_cat or len(operand(user)) != 2 or operand(user)[0] is not root:
            return root, turned
        whole_head, tail = user, operand(user)[1]
    else:
        whole_head, tail = root, extra[0]
    source, rest = columns(tail)
    if source is base and rest == range(turned.stop, turned.stop + len(rest)):
        return narrowed(whole_head), range(turned.start, turned.stop + len(rest))
    if extra:
        raise Refusal("the rotated channels are joined with those of another tensor")
    return root, turned
