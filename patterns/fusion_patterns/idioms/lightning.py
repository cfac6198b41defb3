"""Terms for one token's step of linear attention, whose state is [batch, heads, k_dim, v_dim]."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_patterns.engine.matching import op_term
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.views import reshaped, sliced
from fusion_patterns.graph.arithmetic import split_scale
from fusion_patterns.graph.layout import unreshaped
from fusion_patterns.graph.nodes import (
    MUL,
    aten,
    columns,
    dtype,
    is_call,
    is_float_cast,
    is_tensor,
    operand,
    same_shape,
    shape,
    unwidened,
    width,
)
from fusion_patterns.idioms.gate import silu_input

BMM = aten.bmm.default


def _read_row_times(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    sizes = shape(state := unreshaped(operand(node, 1)))
    if len(sizes) == 4 and same_shape(shape(node), (sizes[0] * sizes[1], 1, sizes[3])):
        yield {"row": operand(node), "state": state}


@op_term([BMM], _read_row_times)
def row_times(row: Tensor, state: Tensor) -> Tensor:
    """One row for each head, times that head's state."""
    return row @ state


def _read_outer(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    product = unreshaped(node)
    product = operand(product) if is_float_cast(product) else product
    if (
        len(shape(node)) != 4
        or not is_call(product, BMM, *MUL)
        or not all(map(is_tensor, product.args))
    ):
        return
    leading, (k_dim, v_dim) = shape(product)[:-2], shape(node)[2:]
    pair = unwidened(operand(product)), unwidened(operand(product, 1))
    for k, v in (pair,) if product.target is BMM else (pair, pair[::-1]):
        if same_shape((*shape(k), *shape(v)), (*leading, k_dim, 1, *leading, 1, v_dim)):
            yield {"k": k, "v": v}


@op_term((), _read_outer)
def outer(k: Tensor, v: Tensor) -> Tensor:
    """The outer product of two rows, for each head. Inductor may have made it a `mul`."""
    return k.mT @ v


def _read_decay(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    if is_call(power := unreshaped(node), aten.exp.default):
        slopes, factor = split_scale(operand(power))
        yield from [{"slopes": slopes}] if factor == -1 else []


@op_term((), _read_decay)
def decay(slopes: Tensor) -> Tensor:
    """`exp(-slopes)`, however it is negated, and in any shape."""
    return torch.exp(-slopes)


def before_silu(rewriter: Rewriter, rows: list[Node]) -> tuple[list[Node], bool]:
    """q, k and v before their SiLU, if they all have one."""
    found = []
    for x in rows:
        base, indices = columns(unreshaped(x))
        activated = unreshaped(base)
        source = silu_input(operand(activated) if is_float_cast(activated) else activated)
        if source is None or not width(base) or {dtype(source), dtype(activated)} != {dtype(x)}:
            return rows, False
        found.append((source, shape(base), indices))
    return [sliced(rewriter, reshaped(rewriter, x, sizes), part) for x, sizes, part in found], True
