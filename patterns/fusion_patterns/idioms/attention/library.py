"""Handing spelled-out attention to `scaled_dot_product_attention`, in Inductor's stead.

Inductor's patterns for this ignore every constant: the softmax's axis, permutations, what a mask
fills in, and on torch 2.11 some scales. Here they only say where to look and whether SDPA pays.
What is computed there comes from our reader.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor import pattern_matcher as pm
from torch._inductor.fx_passes import joint_graph
from torch.fx import Graph, Node

from fusion_patterns.engine.rewriter import Refusal
from fusion_patterns.graph.arithmetic import split_scale
from fusion_patterns.graph.layout import COPIES, RESHAPES
from fusion_patterns.graph.nodes import (
    DIV,
    aten,
    dtype,
    is_call,
    is_float_cast,
    operand,
    same_shape,
    same_size,
    shape,
    value,
)
from fusion_patterns.idioms.attention.eager import Reader
from fusion_patterns.idioms.attention.masks import ABSORBING, Mask
from fusion_patterns.idioms.attention.operands import EXPAND
from fusion_patterns.idioms.attention.sdpa import filler


class _Spelled(NamedTuple):
    q: Node
    k_transposed: Node
    v: Node
    scale: float
    masks: list[Mask]
    """In the program's order."""
    leading: tuple[Any, ...]


def use_sdpa(graph: Graph) -> None:
    """Rewrite the true attention among the places that Inductor would give to a fused kernel."""
    matcher = pm.PatternMatcherPass()
    for anchor, entries in joint_graph.patterns.patterns.items():
        for entry in entries:
            if isinstance(entry, pm.ReplacementPatternEntry):
                check = functools.partial(_is_worth_it, entry)
                matcher[anchor].append(pm.GraphPatternEntry(entry.pattern, check, _replace))
    matcher.apply(graph)


def _is_worth_it(entry: pm.PatternEntry, match: pm.Match) -> bool:
    if not match.kwargs.keys() >= {"query", "key", "value"}:
        return False
    try:
        _read(match)
        if not entry.extra_check(match):
            return False
    except (Refusal, RuntimeError, IndexError):  # Inductor traces its guess, which may not fit.
        return False
    guess = match.replacement_graph.graph.nodes  # type: ignore[union-attr]
    return not any(is_call(node, aten.bmm.default) for node in guess)


def _read(match: pm.Match) -> _Spelled:
    result = _result(match)
    second = operand(result) if is_call(result, *RESHAPES) else result
    reader = Reader(operand(second))
    if not reader.softmax():
        raise Refusal("the softmax is not over the keys")
    scale, _, masks = reader.up_to_masks()
    scale *= reader.factor(_split_scale)
    if not is_call(first := reader.node, aten.bmm.default) or first not in match.nodes:
        raise Refusal("something else acts on the scores")
    (q, q_factor), (k, k_factor) = (_source(operand(first, i), match) for i in (0, 1))
    v, v_factor = _source(operand(second, 1), match)
    if is_float_cast(v) and dtype(operand(v)) == dtype(q) == torch.float32:
        v = operand(v)
    if len({dtype(q), dtype(k), dtype(v)}) > 1 or v_factor != 1:
        raise Refusal("q, k and v do not have one dtype, or v is scaled")
    if not reader.roundings <= {torch.float32, dtype(result)}:
        raise Refusal("the scores or weights are rounded to a dtype of their own")
    added = {dtype(each.values) for each in masks if each.fill is None}
    widest = torch.float32 if value(q).is_cpu else dtype(q)  # What SDPA's fused kernels take.
    if any(torch.promote_types(each, widest) != widest for each in added - {dtype(q)}):
        raise Refusal("SDPA would need the additive mask rounded to the dtype of q")
    leading = reader.leading or (1, shape(first)[0])
    return _Spelled(q, k, v, scale * q_factor * k_factor, masks[::-1], leading)


def _split_scale(node: Node) -> tuple[Node, float]:
    """Also for a divisor that is a 16-bit tensor, which Inductor does not round either."""
    if is_call(node, *DIV) and (divisor := filler(operand(node, 1))):
        return operand(node), 1 / divisor
    return split_scale(node)


def _source(node: Node, match: pm.Match) -> tuple[Node, float]:
    """A product's operand before it was scaled, and copied to have one batch axis."""
    factor = 1.0
    while node in match.nodes:
        source, more = split_scale(node)
        if source is node or dtype(source) != dtype(node):
            source, more = operand(node), 1.0
            keeps = is_call(node, *RESHAPES) and same_shape(shape(node)[-2:], shape(source)[-2:])
            is_copy = is_call(node, *COPIES, EXPAND) and same_shape(shape(node), shape(source))
            if not (keeps or is_copy):
                break
        node, factor = source, factor * more
    return node, factor


def _replace(match: pm.Match, *args: Any, **kwargs: Any) -> None:
    found, result = _read(match), _result(match)
    # A trace can only use the symbolic sizes that it is given.
    sizes = list(operand(result, 1)) if _is_view(result) else []

    def attend(batch: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        q, k, v = (_in_4d(x, batch) for x in (q, k.mT, v))
        q, mask = _masked(q, found.masks, rest[len(sizes) :])
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=found.scale).to(dtype(result))
        return out.reshape(rest[: len(sizes)]) if sizes else out.flatten(0, 1)

    operands = [_batch_of(found, match), found.q, found.k_transposed, found.v, *sizes]
    alone: Any = pm.CallFunctionVarArgs(result.target, users=pm.MULTIPLE).match(result)
    alone.replace_by_example(attend, [*operands, *(mask.values for mask in found.masks)])
    match.erase_nodes()


def _result(match: pm.Match) -> Node:
    """Some patterns also return the keys and values, after it."""
    return match.output_nodes()[0]  # type: ignore[return-value]


def _is_view(node: Node) -> bool:
    return is_call(node, *RESHAPES)


def _batch_of(found: _Spelled, match: pm.Match) -> Any:
    """The batch size, as a number or as the node that gives it."""
    views = (x for x in match.nodes if _is_view(x) and len(shape(x)) == 4)
    return next((operand(x, 1)[0] for x in views if same_shape(shape(x)[:2], found.leading)), 1)


def _in_4d(x: Tensor, batch: Any) -> Tensor:
    x = x.reshape(batch, -1, *x.shape[-2:])
    return x if same_size(x.stride(3), 1) else x.contiguous()


def _masked(
    q: Tensor, steps: Sequence[Mask], tensors: Sequence[Tensor]
) -> tuple[Tensor, Tensor | None]:
    """q and SDPA's one mask. A row that is filled throughout keeps its equal weights."""
    total, absorbs = None, False
    for step, values in zip(steps, tensors, strict=True):
        values = values[(None,) * (4 - values.dim())]
        if (fill := filler(step.fill)) is None:
            if values.dtype != q.dtype:
                values = values.to(torch.promote_types(q.dtype, torch.float32))
            total = values if total is None else total + values
            continue
        hidden = values if step.fills_true else ~values
        if len(steps) == 1 and fill == -math.inf:
            return q, ~values if step.fills_true else values
        if fill > ABSORBING:
            q = q.masked_fill(hidden.all(-1, True), 0)
        absorbs |= fill <= ABSORBING
        total = (q.new_zeros(()) if total is None else total).where(~hidden, fill)
    if absorbs and total is not None:  # GPU kernels multiply by log2(e), which must not overflow.
        total = total.where(total > ABSORBING, total / 2)
    return q, total
