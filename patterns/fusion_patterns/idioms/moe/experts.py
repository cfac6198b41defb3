"""Terms for the experts of a mixture. Their tensors have a row for each choice of each token.

`weighted_sum` is their root. It gives the match the sizes `tokens`, `top_k` and `hidden`, and
`choices`, by which the other terms read rows that are sorted by expert.
"""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_patterns import ir
from fusion_patterns.engine.matching import NAMES, Bindings, Term, custom_term, match_all, op_term
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.graph.layout import unreshaped
from fusion_patterns.graph.nodes import (
    columns,
    describe,
    is_call,
    operand,
    same_size,
    shape,
    value,
    width,
)
from fusion_patterns.idioms.moe.choices import Layer, as_weighted_sum
from fusion_patterns.idioms.moe.other_forms import anchors, why_left

NOT_HALVES = "gate and up are not the two halves of one layer, nor interleaved in it"


def _read_sum(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    if (found := as_weighted_sum(node)) is not None:
        names = dict(zip(("tokens", "top_k", "hidden"), shape(operand(node)), strict=True))
        names["choices"] = found.choices
        yield {"parts": found.layer, "weights": found.weights, NAMES: names}
    elif reason := why_left(rewriter, node):
        raise Refusal(reason)


def _weighted_sum(parts: Tensor, weights: Tensor) -> Tensor:
    return (parts.view(*weights.shape, -1) * weights[..., None]).sum(1)


def weighted_sum(parts: Any, weights: Any) -> Any:
    """Its anchors are looked up late, and include other forms of experts, to report them."""
    term = (
        op_term(anchors(), _read_sum)(_weighted_sum) if isinstance(parts, Term) else _weighted_sum
    )
    return term(parts, weights)


def _fit_layer(
    x: Term, found: Node | Layer, bound: Bindings, ids: Term, weight: Term, name: str
) -> Iterator[Bindings]:
    choices = bound["choices"]
    if (layer := found if isinstance(found, Layer) else choices.layer(found)) is not None:
        pairs = [(ids, choices.ids), (weight, layer.weight), (x, layer.x)]
        yield from match_all(pairs, bound | {name: layer})


@custom_term(_fit_layer)
def expert_layer(x: Tensor, ids: Tensor, weight: Tensor, name: str) -> Tensor:
    """Each row through its expert, with or without a bias. The match has the `Layer` as `name`."""
    return (weight[ids] @ x[..., None]).squeeze(2)


def _read_gate(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    if not is_call(gate := unreshaped(node), ir.gate):
        raise Refusal(f"between the experts' layers stands {describe(gate)}, not a gate")
    (both, gates), (same, ups) = columns(operand(gate)), columns(operand(gate, 1))
    whole, half = range(width(both) or 0), width(gate)
    layouts = [(whole[:half], whole[half:]), (whole[0::2], whole[1::2])]
    if both is not same or (gates, ups) not in layouts:
        raise Refusal(NOT_HALVES)
    options = {name: given for name, given in gate.kwargs.items() if name != "dtype"}
    options["interleaved"] = (gates, ups) != layouts[0]
    yield {"both": both, NAMES: {"gate_options": options}}


@op_term((), _read_gate)
def gate_of_halves(both: Tensor) -> Tensor:
    """Any gate on halves or on alternate columns. The match has its `gate_options`."""
    gate, up = both.chunk(2, 1)
    return F.silu(gate) * up


def _fit_choices(x: Term, found: Node, bound: Bindings, example_top_k: int) -> Iterator[Bindings]:
    tokens, hidden = bound["tokens"], bound["hidden"]
    rows = bound["choices"].tokens(found, tokens, hidden)
    if rows is not None and same_size(value(rows).numel(), tokens * hidden):
        yield from x.matches(rows, bound)


@custom_term(_fit_choices)
def for_each_choice(x: Tensor, example_top_k: int) -> Tensor:
    return x.repeat_interleave(example_top_k, 0)
