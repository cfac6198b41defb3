"""Reading tensors that have a row for each choice of an expert, in order or sorted by expert."""

import operator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusion_kernels.moe.route import MoeRoute
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.graph.arithmetic import is_plain_add
from fusion_patterns.graph.bmm import as_batch_of_one, as_batched_product
from fusion_patterns.graph.layout import PERMUTE, permutation, same_rows, unreshaped
from fusion_patterns.graph.nodes import (
    CAST,
    MUL,
    argument,
    aten,
    dtype,
    is_call,
    is_float_cast,
    is_last_dim,
    is_tensor,
    operand,
    prims,
    same_shape,
    same_size,
    shape,
    static,
    unwidened,
    value,
    width,
)

GROUPED = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")


@dataclass
class Layer:
    """`x @ weight[expert].T + bias[expert]` for each row."""

    product: Node
    x: Node
    weight: Node
    is_transposed: bool
    """Whether `weight` is [experts, inputs, outputs]."""
    bias: Node | None = None


def as_lookup(node: Any) -> tuple[Node, Node] | None:
    """`(table, rows)`, if `node` is `table[rows]` for a vector of rows."""
    if is_call(node, aten.index.Tensor) and len(rows := operand(node, 1)) == 1:
        return (operand(node), rows[0]) if len(shape(rows[0])) == 1 else None
    return None


def is_grouped(node: Node) -> bool:
    return getattr(node.target, "name", str)() in GROUPED


def _of_sort(node: Any, index: int) -> Node | None:
    """The vector whose ascending sort has `node` as its result `index`."""
    if not is_call(node, operator.getitem) or operand(node, 1) != index:
        return None
    if not is_call(sort := operand(node), aten.sort.default, aten.sort.stable):
        return None
    is_plain = len(shape(node)) == 1 and not argument(sort, 2, "descending")
    return operand(sort) if is_plain else None


def _sorted_by(inverse: Node) -> Node | None:
    """The indices of a sort, if `inverse` is the permutation that undoes it."""
    order = _of_sort(inverse, 1)
    if is_call(inverse, aten.index_put.default) and not argument(inverse, 3, "accumulate"):
        (order, *others), steps = operand(inverse, 1), operand(inverse, 2)
        counts = is_call(steps, prims.iota.default) and not others
        counts = counts and (steps.kwargs["start"], steps.kwargs["step"]) == (0, 1)
        if not (counts and same_shape(shape(inverse), shape(order))):
            return None
    return order if _of_sort(order, 1) is not None else None


def _before_unsorting(node: Node) -> tuple[Node, Node | None]:
    """The rows that `node` puts back in order, and the indices of their sort, if it does that."""
    if (found := as_lookup(node)) and (order := _sorted_by(found[1])):
        return same_rows(found[0]), order
    # The indices of a sort name every row, so nothing is left of what is written to.
    if is_call(node, aten.index_put.default) and not argument(node, 3, "accumulate"):
        (order, *others), rows = operand(node, 1), operand(node, 2)
        is_sort = not others and _of_sort(order, 1) is not None
        is_whole = is_sort and same_shape(shape(order), shape(node)[:1])
        if is_whole and same_shape(shape(rows), shape(node)):
            return same_rows(rows), order
    return node, None


class Choices:
    """The entries of a [tokens, top_k] table of experts, taken in `order` if there is one."""

    def __init__(self, order: Node | None, top_k: int) -> None:
        self.order, self.top_k = order, top_k
        self.ids: Node | None = order and unreshaped(operand(operand(order)))
        self.experts = 0
        self.masks: list[tuple[Node | None, Any, Any]] = []
        """For each, the ids that it tests, the first that it hides, and what it fills in."""
        self.lookups: set[Node] = set()
        """The ids, perhaps clamped, by which something is looked up."""

    def in_order(self, node: Node) -> Node | None:
        """A tensor with one value for each choice, before it was sorted."""
        node = _flat(node)
        if self.order is None:
            return node
        if _of_sort(node, 0) is not None and operand(node) is operand(self.order):
            return self.ids
        found = as_lookup(node)
        if found is None or found[1] is not self.order:
            return None
        is_whole = same_size(value(found[0]).numel(), value(node).numel())
        return unreshaped(found[0]) if is_whole else None

    def tokens(self, rows: Node, tokens: Any, hidden: Any) -> Node | None:
        """x, if `rows` holds each choice's row of x."""
        rows = unreshaped(self._unmasked(unreshaped(rows)))
        if self.order is None and is_call(rows, aten.expand.default):
            sizes = (*shape(operand(rows)), *shape(rows))
            is_repeat = same_shape(sizes, (tokens, 1, hidden, tokens, self.top_k, hidden))
            return operand(rows) if is_repeat else None
        if self.order is None or (found := as_lookup(rows)) is None:
            return rows if self.order is None and self.top_k == 1 else None
        index = found[1]
        is_floor = is_call(index, aten.div.Tensor_mode) and index.kwargs["rounding_mode"] == "floor"
        is_own = is_floor and index.args == (self.order, self.top_k)
        return found[0] if is_own or (index is self.order and self.top_k == 1) else None

    def layer(self, node: Node) -> Layer | None:
        """The experts' linear layer whose result is `node`."""
        node = self._peeled(node)
        for out, added in (node.args, node.args[::-1]) if is_plain_add(node) else ():
            if is_tensor(added) and (bias := as_lookup(same_rows(added))) and is_tensor(out):
                found = self._product(self._peeled(out))
                if found and self._are_ids(bias[1]):
                    found.bias = bias[0]
                    return found
        return self._product(node)

    def _peeled(self, node: Node) -> Node:
        while (inner := unreshaped(self._unmasked(unwidened(node)))) is not node:
            node = inner
        return node

    def _product(self, node: Node) -> Layer | None:
        if is_grouped(node) and len(node.all_input_nodes) == 3:
            x, weight, ends = node.all_input_nodes
            if len(shape(weight)) != 3 or self.order is None:
                return None
            self._note_experts(weight)
            self._check_ends(ends)
            flips = is_call(weight, PERMUTE) and permutation(weight) == [0, 2, 1]
            return Layer(node, x, operand(weight) if flips else weight, not flips)
        product = operand(node) if is_float_cast(node) else node
        pair = [unwidened(x) for x in as_batched_product(product) or as_batch_of_one(product) or ()]
        for side, matrices in enumerate(pair):
            flips = is_call(matrices, PERMUTE) and permutation(matrices) == [0, 2, 1]
            found, x = as_lookup(operand(matrices) if flips else matrices), pair[1 - side]
            if found and len(shape(found[0])) == 3 and same_size(shape(x)[2 - side], 1):
                self._note_experts(found[0])
                is_chosen = self._are_ids(found[1])
                return Layer(product, x, found[0], bool(side) != flips) if is_chosen else None
        return None

    def _note_experts(self, weight: Node) -> None:
        experts = static(shape(weight)[0])
        if experts is None or self.experts not in (0, experts):
            raise Refusal("the layers do not have one fixed number of experts")
        self.experts = experts

    def _are_ids(self, node: Node) -> bool:
        """Looks through clamps to the range of the experts."""
        self.lookups.add(node)
        while True:
            is_floor = is_call(node, aten.clamp_min.default) and operand(node, 1) == 0
            is_cap = is_call(node, aten.clamp_max.default) and operand(node, 1) == self.experts - 1
            is_exact = is_call(node, CAST) and dtype(node).itemsize >= 4
            if not (is_floor or is_cap or is_exact):
                break
            node = operand(node)
        ids = self.in_order(node)
        self.ids = self.ids or ids
        return ids is not None and ids is self.ids

    def _check_ends(self, ends: Node) -> None:
        counts = operand(ends) if is_call(ends, aten.cumsum.default) else None
        bins = self.experts, 0, self.experts - 1
        is_histogram = is_call(counts, aten.histc.default) and counts.args[1:] == bins
        counted = counts and is_histogram and operand(counts)
        counted = (
            operand(counted) if is_call(counted, CAST) and dtype(counted).itemsize >= 4 else counted
        )
        if not counted or self.in_order(counted) is not self.ids:
            raise Refusal("the groups of the product are not the counts of the sorted experts")

    def _unmasked(self, node: Node) -> Node:
        """Without a mask on the choices past the last expert."""
        if not is_call(node, aten.where.self) or not is_call(operand(node, 1), aten.full.default):
            return node
        test, kept = unreshaped(operand(node)), operand(node, 2)
        if not is_call(test, aten.ge.Scalar) or not same_shape(shape(kept), shape(node)):
            return node
        self.masks.append(
            (self.in_order(operand(test)), operand(test, 1), operand(operand(node, 1), 1))
        )
        return kept

    def table(self, rewriter: Rewriter) -> Node:
        """The ids for the op, which drops an id that is no expert. The graph need not."""
        if self.ids is None or any(
            ids is not self.ids or n != self.experts for ids, n, _ in self.masks
        ):
            raise Refusal("some choices are masked, and not for being past the last expert")
        if 0 < (_among(self.ids) or 0) <= self.experts:
            return self.ids
        if self.order is None and len(self.lookups) == 1 and not self.masks:
            return rewriter.emit(aten.remainder.Scalar, *self.lookups, self.experts)  # As it wraps.
        # A grouped product leaves the rows of such ids undefined, unless they are masked.
        if self.order is not None and not self.lookups and not any(fill for *_, fill in self.masks):
            return self.ids
        raise Refusal("the choices do not come straight from a top-k over the experts")


@dataclass
class WeightedSum:
    """Of the results of `layer`, over each token's choices."""

    choices: Choices
    layer: Layer
    weights: Node | None
    """One for each choice, unsorted. None if they are in another order than the results."""


def as_weighted_sum(node: Node) -> WeightedSum | None:
    """The results may be put back in order before they are weighted, or after."""
    if not is_call(node, aten.sum.dim_IntList):
        return None
    sizes = shape(operand(node))
    if len(sizes) != 3 or list(argument(node, 1, "dim") or ()) not in ([1], [-2]):
        return None
    parts, late = _before_unsorting(same_rows(unwidened(operand(node))))
    if not is_call(parts, *MUL) or not all(map(is_tensor, parts.args)):
        return None
    out, weights = sorted((operand(parts), operand(parts, 1)), key=lambda x: width(x) == 1)
    is_by_choice = width(weights) == 1 and same_size(value(weights).numel(), sizes[0] * sizes[1])
    if not (is_by_choice and static(sizes[1]) and same_shape(shape(out), shape(parts))):
        return None
    out, early = (out, None) if late else _before_unsorting(same_rows(unwidened(out)))
    choices = Choices(late or early, int(sizes[1]))
    if (layer := choices.layer(out)) is None:
        return None
    return WeightedSum(choices, layer, choices.in_order(weights) if late else _flat(weights))


def _flat(node: Node) -> Node:
    return unreshaped(unwidened(unreshaped(node)))


def _among(ids: Node) -> int | None:
    """The number of values that `ids` were chosen from."""
    if not is_call(ids, operator.getitem) or operand(ids, 1) != 1:
        return None
    top = operand(ids)
    is_top_k = is_call(top, aten.topk.default) and is_last_dim(ids, argument(top, 2, "dim", -1))
    is_route = is_call(top, MoeRoute.overload) and top.kwargs.get("padding") is None
    return width(operand(top)) if is_top_k or is_route else None
