"""Reading attention that is spelled out, from the product with the values back to q and k.

    softmax([softcap * tanh(]scale * q @ k.T[)] [+ masks] [, sinks]) @ v

Each step may be followed by casts, and by reshapes that leave queries and keys where they are.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.views import permuted, reshaped
from fusion_patterns.graph.arithmetic import close, is_plain_add, split_scale
from fusion_patterns.graph.bmm import MM, as_batch_of_one, as_batched_product, is_plain_product
from fusion_patterns.graph.layout import (
    COPIES,
    PERMUTE,
    RESHAPES,
    is_returned,
    long_axes,
    unreshaped,
)
from fusion_patterns.graph.nodes import (
    DIV,
    argument,
    aten,
    describe,
    dtype,
    is_call,
    is_float_cast,
    is_last_dim,
    is_tensor,
    narrowed,
    operand,
    same_shape,
    same_size,
    shape,
    sole_user,
    starts_at,
    unwidened,
    users,
)
from fusion_patterns.graph.softmax import is_shift, softmax_exponent
from fusion_patterns.idioms.attention.masks import Mask, combined, factor_of, inner_bias
from fusion_patterns.idioms.attention.operands import EXPAND, Found, unpadded
from fusion_patterns.idioms.attention.sdpa import filler

PRODUCTS = (aten.bmm.default, aten.sum.dim_IntList)


def read_eager(rewriter: Rewriter, node: Node) -> Found | None:
    result = node
    while (operands := _as_product(result, True)) is None:
        if not is_call(user := sole_user(result), aten.slice.Tensor):
            return None
        result = user
    reader = Reader(operands[0])
    if not reader.softmax() or not _comes_from_product(reader.node, reader.is_flat):
        return None  # Weights of some other kind, such as a router's.
    return reader.scores(rewriter, node, operands[1], result)


def _as_product(node: Node, is_flat: bool) -> tuple[Node, Node] | None:
    """A plain `mm` is a linear layer, unless the attention has neither a batch nor heads."""
    found = as_batched_product(node) or as_batch_of_one(node)
    if found is None and is_flat and is_plain_product(node):
        return operand(node), operand(node, 1)
    return found


def _unshifted(node: Node) -> tuple[Node, float]:
    """Scores and a factor, whose product has the same softmax as `node`.

    Inductor moves a factor out of `x - max(x)`. Torch 2.14 then chooses between both forms.
    """
    node, factor = split_scale(node)
    if is_shift(node):
        scores, more = _unshifted(operand(node))
        return scores, factor * more
    if is_call(node, aten.where.self) and same_shape(shape(operand(node))[-1:], (1,)):
        (scores, one), (same, other) = (_unshifted(operand(node, i)) for i in (1, 2))
        if scores is same and close(one, other):
            return scores, factor * one
    return node, factor


def _comes_from_product(node: Node, is_flat: bool, depth: int = 14) -> bool:
    """Whether a batched product reaches `node` in a few steps, with no linear layer between."""
    front = {node}
    for _ in range(depth):
        if any(is_call(x, aten.baddbmm.default) or _as_product(x, is_flat) for x in front):
            return True
        steps = (x for x in front if not is_call(x, aten.addmm.default, *MM))
        front = {
            used
            for x in steps
            for used in x.all_input_nodes
            if is_tensor(used)
            and (len(shape(used)) > 2 - is_flat or as_batch_of_one(used))
            and getattr(x.target, "namespace", "") != "fusion"
        }
    return False


class Reader:
    """`node` moves from the weights towards the scores."""

    def __init__(self, weights: Node) -> None:
        self.node, self.is_flat = weights, len(shape(weights)) == 2
        self.roundings: set[torch.dtype] = set()
        self.leading: tuple[Any, ...] = ()
        """The batch and the heads, once a step has shown them apart."""
        self.kept: Node | None = None
        """The slice that drops the sink's weight."""
        self.masked: Node | None = None
        """The earliest scores so far that have a mask on them."""

    def move(self, node: Node) -> Node:
        """Go to `node`, and on through whatever changes no value."""
        while True:
            self.roundings.add(dtype(node))
            if len(shape(node)) == 4 and not self.leading:
                self.leading = shape(node)[:2]
            if is_call(node, *RESHAPES):
                passes = same_shape(shape(node)[-2:], shape(operand(node))[-2:])
            elif is_call(node, EXPAND):
                passes = same_shape(shape(node), shape(operand(node)))
            else:
                passes = is_call(node, *COPIES) or is_float_cast(node)
            if not passes:
                self.node = node
                return node
            node = operand(node)

    def softmax(self) -> bool:
        node = self.move(self.node)
        if is_call(node, aten.slice.Tensor) and is_last_dim(node, argument(node, 1, "dim", 0)):
            self.kept, node = node, self.move(operand(node))
        if is_call(node, aten.where.self) and _is_safe_softmax(node):
            node = self.move(operand(node, 2))
        if (exponent := softmax_exponent(node)) is not None:
            self.move(exponent)
        return exponent is not None

    def factor(self, read: Callable[[Node], tuple[Node, float]] = split_scale) -> float:
        """Move through constant factors, and return their product."""
        product = 1.0
        while (found := read(self.node))[0] is not self.node:
            product *= found[1]
            self.move(found[0])
        return product

    def up_to_masks(self) -> tuple[float, Node | None, list[Mask]]:
        """Move on to the unmasked scores. Returns a factor, the sinks, and the masks last first."""
        scale = self.factor(_unshifted)
        sinks = self.sinks()
        masks = list(iter(self.mask, None))
        if scale != 1 and (masks or sinks):
            raise Refusal("the scores are scaled after they are masked")
        return scale, sinks, masks

    def scores(self, rewriter: Rewriter, second: Node, values: Node, result: Node) -> Found:
        scale, sinks, masks = self.up_to_masks()
        sinks = sinks and reshaped(rewriter, sinks, (math.prod(shape(sinks)),))
        scale, softcap = scale * self.factor(), None
        if is_call(self.node, aten.tanh.default):
            self.move(operand(self.node))
            scale, softcap = scale * self.factor(), scale
        first = self.node
        leading = self.leading or (1, math.prod(shape(values)[:-2]))
        operands: tuple[Node, Node] | None
        if is_call(first, aten.baddbmm.default) and softcap is None:
            operands = operand(first, 1), operand(first, 2)
            masks += inner_bias(rewriter, first, leading, scale)
            scale *= factor_of(first, "alpha")
        elif (operands := _as_product(first, self.is_flat)) is None:
            raise Refusal(f"{describe(first)} acts on the scores, which the kernel cannot do")
        if not _readers(first, second).isdisjoint((*(each.values for each in masks), sinks)):
            raise Refusal("the mask or the sinks are computed from the scores")
        mask = combined(rewriter, masks[::-1])

        if is_call(user := sole_user(result), *RESHAPES):
            result = user
        result = narrowed(result)
        if not self.roundings <= {torch.float32, dtype(result)}:
            raise Refusal("the scores or weights are rounded to a dtype of their own")

        def in_4d(x: Node) -> Node:
            if is_call(x, PERMUTE) and list(operand(x, 1)) in ([0, 2, 1], [1, 0]):
                return permuted(rewriter, in_4d(operand(x)), [0, 1, 3, 2])
            return reshaped(rewriter, x, (*leading, *shape(x)[-2:]))

        q, k, v = map(in_4d, (*operands, values))
        k = permuted(rewriter, k, [0, 1, 3, 2])
        return Found(q, k, v, result, scale, mask, softcap=softcap, sinks=sinks)

    def check_axes(self, node: Node) -> None:
        """Operands that broadcast against `node` must do so against the op's batch and heads."""
        if not same_shape(shape(node)[:-2], self.leading or shape(node)[:-2][:1]):
            raise Refusal("the scores are not [batch, heads, queries, keys] where they are masked")

    def sinks(self) -> Node | None:
        if (kept := self.kept) is None:
            return None
        joined = self.node
        if is_call(joined, aten.cat.default) and is_last_dim(joined, argument(joined, 1, "dim", 0)):
            start = 1 if starts_at(kept, 1) else 0
            scores, *extra = operand(joined)[:: 1 - 2 * start]
            fits = starts_at(kept, start) and same_size(shape(scores)[-1], shape(kept)[-1])
            if fits and len(extra) == 1 and same_size(shape(extra[0])[-1], 1):
                self.check_axes(joined)
                self.move(scores)
                return self.per_head(extra[0], (1, *shape(joined))[-3])
        raise Refusal("some of the attention weights are dropped, and not those of one sink")

    def per_head(self, sinks: Node, heads: Any) -> Node:
        while is_call(sinks := unwidened(sinks), EXPAND):
            sinks = operand(sinks)
        rank = len(shape(sinks))
        if long_axes(sinks) not in ([], [rank - 3]) or not same_size(
            math.prod(shape(sinks)), heads
        ):
            raise Refusal("the sinks are not one value for each head")
        return unreshaped(sinks)

    def mask(self) -> Mask | None:
        node = self.node
        if is_plain_add(node) and all(map(is_tensor, node.args)):
            scores, added = sorted(
                (operand(node), operand(node, 1)),
                key=lambda x: not _comes_from_product(x, self.is_flat),
            )
            mask = Mask(unpadded(unwidened(added)), dtype(node))
            if not dtype(mask.values).is_floating_point:
                raise Refusal(f"a tensor of {dtype(mask.values)} is added to the scores")
        elif is_call(node, aten.where.self):
            fills_true = filler(operand(node, 1)) is not None
            if all(_comes_from_product(operand(node, i), self.is_flat) for i in (1, 2)):
                raise Refusal("the scores are scaled by a tensor, or chosen from two forms of them")
            scores, fill = (operand(node, i) for i in ((2, 1) if fills_true else (1, 2)))
            mask = Mask(unpadded(operand(node)), dtype(node), fill, fills_true)
            mask.check_fill()
        else:
            return None
        if not same_shape(shape(scores), shape(node)):
            raise Refusal("the mask is larger than the scores")
        self.check_axes(node)
        if self.masked is not None and not same_shape(shape(node), shape(self.masked)):
            raise Refusal("the scores are reshaped between two masks")
        self.masked = node
        self.move(scores)
        return mask


def _is_safe_softmax(node: Node) -> bool:
    """PyTorch's `where((x == -inf).all(-1, True), 0, softmax(x))`, as it is decomposed."""
    steps = (aten.logical_not.default, aten.any.dim, aten.logical_not.default, aten.eq.Scalar)
    zeros, quotient, test = operand(node, 1), operand(node, 2), node
    if is_float_cast(quotient):
        quotient = operand(quotient)
    for target in steps:
        if not is_call(test := operand(test), target):
            return False
        if target is aten.any.dim and test.args[1:] != (-1, True):
            return False
    if not is_call(zeros, aten.full.default) or operand(zeros, 1) != 0:
        return False
    if not is_call(quotient, *DIV) or not is_call(power := operand(quotient), aten.exp.default):
        return False
    (scores, one), (same, other) = _unshifted(operand(power)), split_scale(operand(test))
    return scores is same and close(one, other) and operand(test, 1) == -math.inf


def _readers(first: Node, second: Node) -> set[Node]:
    """The nodes that depend on the scores. They must all lead to the product with the values."""
    pending, seen = [first], {second}
    while pending:
        node = pending.pop()
        if is_returned(node):
            raise Refusal("the graph returns the attention weights or scores")
        if node > second:
            raise Refusal(f"{describe(node)} also reads the attention weights or scores")
        pending += [user for user in users(node) if user not in seen]
        seen.update(pending)
    return seen
