"""Terms for a router's choice of experts, and the reader of the weights that follow it."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_patterns.engine.matching import op_term
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.graph.arithmetic import is_plain_add, other_operand, split_offset
from fusion_patterns.graph.layout import long_axes, unreshaped
from fusion_patterns.graph.nodes import (
    CAST,
    DIV,
    MUL,
    argument,
    aten,
    dtype,
    is_call,
    is_float_cast,
    is_last_dim,
    is_tensor,
    leads_only_to,
    number,
    operand,
    outputs_of,
    same_shape,
    shape,
    sole_user,
    static,
    unwidened,
    users,
    width,
)
from fusion_patterns.graph.softmax import is_shift, reduces_rows, softmax_exponent

TOP_K, SUM = aten.topk.default, aten.sum.dim_IntList


def _is_top(node: Node) -> bool:
    """Whether a `topk` takes a fixed number of the largest values of each row."""
    is_by_row = is_last_dim(operand(node), argument(node, 2, "dim", -1))
    return bool(is_by_row and argument(node, 3, "largest", True) and static(operand(node, 1)))


def _result_of_top(node: Any, index: int) -> Node | None:
    is_result = is_call(node, operator.getitem) and operand(node, 1) == index
    return (
        operand(node)
        if is_result and is_call(operand(node), TOP_K) and _is_top(operand(node))
        else None
    )


def _read_top(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    keys = operand(node)
    if 1 in outputs_of(node) and len(shape(keys)) == 2 and width(keys) and _is_top(node):
        yield {"keys": keys, "k": static(operand(node, 1))}


@op_term([TOP_K], _read_top)
def top_k(keys: Tensor, k: int) -> tuple[Tensor, ...]:
    """The k largest of [tokens, experts], with indices that are used."""
    return tuple(keys.topk(k))


def _scoring(scores: Node) -> tuple[str, Node] | None:
    """The function, and the logits."""
    while is_float_cast(scores):
        scores = operand(scores)
    if is_call(scores, aten.sigmoid.default):
        return "sigmoid", unwidened(operand(scores))
    if (exponent := softmax_exponent(scores)) is None:
        return None
    return "softmax", unwidened(operand(exponent) if is_shift(exponent) else exponent)


def _read_scores(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    if (found := _scoring(node)) is not None:
        yield {"scoring": found[0], "logits": found[1]}


@op_term((), _read_scores)
def scored(logits: Tensor, scoring: str) -> Tensor:
    return logits.sigmoid() if scoring == "sigmoid" else logits.softmax(-1)


def _read_bias(rewriter: Rewriter, keys: Node) -> list[dict[str, Any]]:
    for index in range(2 * is_plain_add(keys)):
        scores, added = operand(keys, index), operand(keys, 1 - index)
        is_scores = is_tensor(scores) and same_shape(shape(scores), shape(keys))
        if is_scores and _scoring(scores) and is_tensor(added):
            if width(added) != width(keys) or len(long_axes(added)) > 1:
                raise Refusal("what is added to the scores is not one bias for each expert")
            return [{"scores": scores, "bias": unwidened(added)}]
    return []


@op_term((), _read_bias)
def biased(scores: Tensor, bias: Tensor | None) -> Tensor:
    return scores if bias is None else scores + bias


def _read_groups(rewriter: Rewriter, masked: Node) -> Iterator[dict[str, Any]]:
    is_open, keys, fill = (operand(masked, i) for i in range(3))
    while is_call(is_open, aten.bitwise_not.default, aten.logical_not.default):
        is_open, keys, fill = operand(is_open), fill, keys
    if (filled := number(fill)) is None or (best := _best_groups(is_open)) is None:
        return
    merit = operand(best)
    if is_call(merit, SUM) and (top := _result_of_top(operand(merit), 0)) is not None:
        grouped, group_top, axes = operand(top), static(operand(top, 1)), operand(merit, 1)
    elif is_call(merit, aten.amax.default):
        grouped, group_top, axes = operand(merit), 1, operand(merit, 1)
    elif is_call(merit, operator.getitem) and is_call(peak := operand(merit), aten.max.dim):
        grouped, group_top, axes = operand(peak), 1 - operand(merit, 1), [operand(peak, 1)]
    else:
        raise Refusal("a group is ranked neither by its best score nor by the sum of its best two")
    fits = len(shape(grouped)) == 3 and list(axes) in ([-1], [2])
    if not (
        fits and unreshaped(grouped) is unreshaped(keys) and same_shape(shape(keys), shape(masked))
    ):
        raise Refusal("the groups are not ranked by the scores that choose the experts")
    sizes = {"groups": width(merit), "top_groups": static(operand(best, 1)), "group_top": group_top}
    yield {"keys": keys, **sizes, "fill": filled}


@op_term([aten.where.self], _read_groups)
def among_best_groups(
    keys: Tensor, groups: int, top_groups: int, group_top: int, fill: float
) -> Tensor:
    """`fill` outside the `top_groups` groups whose best `group_top` keys have the largest sums."""
    grouped = keys.unflatten(1, (groups, -1))
    merit = grouped.topk(group_top).values.sum(-1)
    marks = torch.zeros_like(merit).scatter(1, merit.topk(top_groups).indices, 1)
    return keys.masked_fill(~marks[..., None].expand_as(grouped).flatten(1).bool(), fill)


def _best_groups(mask: Node) -> Node | None:
    """The `topk` whose choice of groups `mask` repeats for each of their experts."""
    tokens, experts = shape(mask) if len(shape(mask)) == 2 else (None, None)
    spread = unreshaped(operand(mask) if is_call(mask, CAST) else mask)
    if tokens is None or not is_call(spread, aten.expand.default):
        return None
    marks = unreshaped(operand(spread))
    if not is_call(marks, aten.scatter.value) or len(shape(marks)) != 2 or len(marks.args) != 4:
        return None
    zeros, axis, chosen, mark = (operand(marks, i) for i in range(4))
    groups, best = width(marks), _result_of_top(chosen, 1)
    fits = is_call(zeros, aten.full.default) and operand(zeros, 1) == 0 and mark == 1
    fits = fits and is_last_dim(marks, axis) and best is not None and groups is not None
    if not (fits and best and groups and same_shape(shape(operand(best)), (tokens, groups))):
        return None
    return (
        best
        if same_shape(shape(spread), (tokens, groups, experts // groups))
        and width(operand(spread)) == 1
        else None
    )


def weights_of_scores(top: Node, scores: Node, is_biased: bool) -> tuple[Node, dict[str, Any]]:
    """The weights that `top`'s choice of `scores` ends in, and the op's arguments for them."""
    results = outputs_of(top)
    weights = _gathered(scores, results[1]) or (None if is_biased else results.get(0))
    if weights is None:
        raise Refusal("the weights are not the chosen experts' scores")
    return _after_choice(weights)


def weights_of_logits(top: Node) -> tuple[Node | None, dict[str, Any]]:
    """Any softmax of the chosen logits. It equals the renormalised softmax of all."""
    if (values := outputs_of(top).get(0)) is None or (softmax := _softmax_after(values)) is None:
        return None, {}
    weights, options = _scaled(softmax)
    return weights, options | {"renormalize": True}


def _gathered(scores: Node, ids: Node) -> Node | None:
    for user in users(ids):
        is_gather = is_call(user, aten.gather.default) and is_last_dim(ids, operand(user, 1))
        if is_gather and unwidened(operand(user)) is unwidened(scores):
            return user
    return None


def _softmax_after(values: Node) -> Node | None:
    """The softmax of `values`, if there is one within a few steps."""
    front = [values]
    for _ in range(4):
        front = [user for node in front for user in users(node)]
        for node in front:
            if _scoring(node) == ("softmax", values):
                return node
    return None


def _after_choice(weights: Node) -> tuple[Node, dict[str, Any]]:
    """The weights after any renormalising, scaling and casts, and the op's arguments for those."""
    while is_float_cast(cast := sole_user(weights)) and dtype(cast) == torch.float32:
        weights = cast
    for user in users(weights):
        if is_call(user, *DIV) and operand(user) is weights and is_tensor(operand(user, 1)):
            total, eps = split_offset(operand(user, 1))
            if reduces_rows(total, weights, SUM, -1) and leads_only_to(weights, user):
                weights, options = _scaled(user)
                return weights, {**options, "renormalize": True, "eps": eps}
    return _scaled(weights)


def _scaled(weights: Node) -> tuple[Node, dict[str, Any]]:
    scale = 1.0
    while (user := sole_user(weights)) is not None:
        if is_call(user, *MUL) and (factor := number(other_operand(user, weights))) is not None:
            scale *= factor
        elif not is_float_cast(user):
            break
        weights = user
        if dtype(user) != torch.float32 and is_float_cast(user):  # The op rounds once, at its end.
            break
    return weights, {"scale": scale}
