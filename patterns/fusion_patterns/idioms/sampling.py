"""Terms for the steps from logits to a token, as transformers and small decode loops write them."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_patterns.engine.matching import NAMES, op_term
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.graph.layout import unreshaped
from fusion_patterns.graph.nodes import (
    DIV,
    MUL,
    argument,
    as_selection,
    as_slice,
    aten,
    dtype,
    is_call,
    is_float_cast,
    is_last_dim,
    is_tensor,
    number,
    operand,
    outputs_of,
    same_shape,
    shape,
    static,
    unwidened,
    width,
)
from fusion_patterns.graph.softmax import is_shift, reduces_rows, softmax_exponent

Found = Iterator[dict[str, Any]]
ARGMAX, MULTINOMIAL, TOP_K = aten.argmax.default, aten.multinomial.default, aten.topk.default
SORTS = (aten.sort.default, aten.sort.stable)


def _uncast(node: Any) -> Any:
    """For probabilities, whose rounding is no part of what is meant."""
    while is_float_cast(node):
        node = operand(node)
    return node


def _per_row(item: Any, scores: Node) -> Any:
    """`item`, if it is a number, or a tensor with one value for all rows of `scores` or each."""
    if not is_tensor(item) or number(item) is not None:
        return number(item)
    is_single = all(static(size) == 1 for size in shape(item))
    fits = is_single or same_shape(shape(item), (*shape(scores)[:-1], 1))
    return item if fits and len(shape(item)) <= len(shape(scores)) else None


def _quotient(node: Node) -> tuple[Node, Any] | None:
    """Scores and a temperature, if `node` is their quotient plus one value for each row.

    Before a softmax, Inductor makes that `(x * sign - max(x * sign)) / (sign * temperature)`.
    """
    if not is_call(node, *DIV) or node.kwargs or not is_tensor(scores := operand(node)):
        return None
    temperature = operand(node, 1)
    if is_shift(scores) and is_call(signed := operand(scores), *MUL):
        if operand(signed, 1) == 1:
            scores = operand(signed)
        elif is_call(temperature, *MUL) and operand(temperature) is operand(signed, 1):
            scores, temperature = operand(signed), operand(temperature, 1)
    is_plain = dtype(scores).is_floating_point and _per_row(operand(node, 1), scores) is not None
    return (unwidened(scores), _per_row(temperature, scores)) if is_plain else None


def _is_alike(one: Node | None, other: Node) -> bool:
    """Whether two tensors of scores have the same softmax."""
    return one is other or bool(one and _quotient(one) and _quotient(one) == _quotient(other))


def _softmax_of(node: Any) -> Node | None:
    exponent = softmax_exponent(_uncast(node))
    # PyTorch 2.14 chooses between both spellings of a temperature, row by row.
    if is_call(exponent, aten.where.self) and is_shift(plain := operand(exponent, 2)):
        is_by_row = width(operand(exponent)) == 1
        if is_by_row and _is_alike(operand(exponent, 1), unwidened(operand(plain))):
            exponent = plain
    return exponent and unwidened(operand(exponent) if is_shift(exponent) else exponent)


def _source(node: Any, index: int, *targets: Any) -> Any:
    """The call of which `node` is result `index`, if that is one of `targets`."""
    is_result = is_call(node, operator.getitem) and operand(node, 1) == index
    return operand(node) if is_result and is_call(operand(node), *targets) else None


def _largest_of(top: Node | None, scores: Node) -> int | None:
    """k, if `top` gives the k largest of each row of `scores`, in order."""
    if top is None or unwidened(operand(top)) is not unwidened(scores):
        return None
    is_in_order = argument(top, 3, "largest", True) and argument(top, 4, "sorted", True)
    is_by_row = is_last_dim(scores, argument(top, 2, "dim", -1))
    return static(operand(top, 1)) if is_in_order and is_by_row else None


def _masked(node: Node) -> tuple[Any, Any]:
    """The mask and the scores, if `node` is `scores.masked_fill(mask, -inf)`."""
    if is_call(node, aten.where.self) and is_call(fill := operand(node, 1), aten.full.default):
        mask, scores = operand(node), operand(node, 2)
    elif is_call(node, aten.index_put.default) and len(operand(node, 1)) == 1:
        (mask,), scores, fill = operand(node, 1), operand(node), operand(node, 2)
        if argument(node, 3, "accumulate") or not is_call(fill, aten.full.default):
            return None, None
    else:
        return None, None
    is_whole = all(same_shape(shape(x), shape(node)) for x in (mask, scores))
    return (mask, unwidened(scores)) if is_whole and operand(fill, 1) == -math.inf else (None, None)


def _read_temperature(rewriter: Rewriter, node: Node) -> Found:
    if (found := _quotient(node)) and found[1] is not None:
        yield {"scores": found[0], "temperature": found[1]}


@op_term(DIV, _read_temperature)
def tempered(scores: Tensor, temperature: Any) -> Tensor:
    return scores / temperature


def _read_top_k(rewriter: Rewriter, node: Node) -> Found:
    mask, scores = _masked(node)
    if not is_call(mask, aten.lt.Tensor) or unwidened(operand(mask)) is not scores:
        return
    if not same_shape(shape(least := operand(mask, 1)), (*shape(scores)[:-1], 1)):
        return
    least = unreshaped(least)
    values, dim, place = as_selection(least) or as_slice(least) or (least, -1, 0)
    k = _largest_of(_source(values, 0, TOP_K), scores)
    if k and is_last_dim(scores, dim) and place in (-1, k - 1, range(k - 1, k)):
        yield {"scores": scores, "k": k}


@op_term((), _read_top_k)
def top_k_cut(scores: Tensor, k: int) -> Tensor:
    return scores.masked_fill(scores < scores.topk(k).values[..., -1:], -math.inf)


def _but_the_last(mask: Any) -> Any:
    """`mask` as it was before `mask[..., -1:] = False`."""
    if not is_call(mask, aten.slice_scatter.default) or not is_last_dim(
        mask, argument(mask, 2, "dim", 0)
    ):
        return None
    patch = operand(mask, 1)
    is_last = width(patch) == 1 and argument(mask, 3, "start") in (-1, (width(mask) or 0) - 1)
    patch = operand(patch, 1) if is_call(patch, aten.copy.default) else patch
    is_cleared = is_call(patch, aten.full.default) and operand(patch, 1) in (0, False)
    return operand(mask) if is_last and is_cleared else None


def _read_top_p(rewriter: Rewriter, node: Node) -> Found:
    mask, scores = _masked(node)
    if not is_call(mask, aten.scatter.src) or not is_last_dim(mask, operand(mask, 1)):
        return
    sort, in_order = _source(operand(mask, 2), 1, *SORTS), _but_the_last(operand(mask, 3))
    if sort is None or not is_call(in_order, aten.le.Scalar, aten.le.Tensor):
        return
    dim, descends = argument(sort, 1, "dim", -1), argument(sort, 2, "descending")
    if unwidened(operand(sort)) is not scores or descends or not is_last_dim(scores, dim):
        return
    total, dropped = _uncast(operand(in_order)), _per_row(operand(in_order, 1), scores)
    if is_call(total, aten.cumsum.default) and is_last_dim(total, operand(total, 1)):
        is_of_sorted = _source(_softmax_of(operand(total)), 0, *SORTS) is sort
        if is_of_sorted and dtype(total).is_floating_point and dropped is not None:
            yield {"scores": scores, "dropped": dropped}


@op_term((), _read_top_p)
def top_p_cut(scores: Tensor, dropped: Any) -> Tensor:
    """`dropped` is 1 - p."""
    ordered, order = scores.sort()
    is_cut = ordered.softmax(-1).cumsum(-1) <= dropped
    is_cut[..., -1:] = False
    return scores.masked_fill(is_cut.scatter(-1, order, is_cut), -math.inf)


def _read_min_p(rewriter: Rewriter, node: Node) -> Found:
    mask, scores = _masked(node)
    spared = mask if is_call(mask, aten.scatter.value) else None
    if not is_call(below := operand(spared) if spared else mask, aten.lt.Tensor):
        return
    chances, limit = operand(below), operand(below, 1)
    if not _is_alike(_softmax_of(chances), scores) or not is_call(limit, *MUL):
        return
    if spared:
        _, dim, places, fill = spared.args
        if (
            fill
            or not is_last_dim(scores, dim)
            or _largest_of(_source(places, 1, TOP_K), chances) != 1
        ):
            return
    for peak, share in (limit.args, limit.args[::-1]):
        share = _per_row(share, scores)
        is_below_one = isinstance(share, float) and share <= 1
        keeps_best = share is not None and (spared or is_below_one)
        if keeps_best and reduces_rows(peak, chances, aten.amax.default, 0):
            yield {"scores": scores, "share": share}


@op_term((), _read_min_p)
def min_p_cut(scores: Tensor, share: Any) -> Tensor:
    chances = scores.softmax(-1)
    return scores.masked_fill(chances < share * chances.amax(-1, keepdim=True), -math.inf)


def _read_argmax(rewriter: Rewriter, node: Node) -> Found:
    scores, dim = unwidened(operand(node)), argument(node, 1, "dim")
    if not shape(scores) or not dtype(scores).is_floating_point:
        return
    is_one_row = all(static(size) == 1 for size in shape(scores)[:-1])
    tokens = node if node.target is ARGMAX else outputs_of(node).get(1)
    is_by_row = is_one_row if dim is None else is_last_dim(scores, dim)
    if is_by_row and tokens and (tokens is node or 0 not in outputs_of(node)):
        yield {"scores": scores, NAMES: {"tokens": tokens}}


@op_term([ARGMAX, aten.max.dim], _read_argmax)
def argmax(scores: Tensor) -> Tensor:
    """Of each row. The match has the indices' node as `tokens`."""
    return scores.argmax(-1)


def _read_draw(rewriter: Rewriter, node: Node) -> Found:
    tokens, noise = node, None
    if node.target is MULTINOMIAL:
        if operand(node, 1) != 1 or node.kwargs.get("generator"):
            return
        chances = operand(node)
    else:
        found = next(_read_argmax(rewriter, node), None)
        if not found or not is_call(ratio := found["scores"], aten.div.Tensor):
            return
        tokens, (chances, noise) = found[NAMES]["tokens"], ratio.args
        if not all(is_tensor(x) and same_shape(shape(x), shape(ratio)) for x in ratio.args):
            return
    if scores := _softmax_of(chances):
        yield {"scores": scores, "noise": noise, NAMES: {"tokens": tokens, "chances": chances}}


@op_term([MULTINOMIAL, ARGMAX, aten.max.dim], _read_draw)
def drawn(scores: Tensor, noise: Tensor | None) -> Tensor:
    """One token by each row's softmax, which the match has as `chances`."""
    chances = scores.softmax(-1)
    return torch.multinomial(chances, 1) if noise is None else (chances / noise).argmax(-1)
