"""Terms and searches for latent attention: its RoPE, and its expansion to keys and values."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_patterns import ir
from fusion_patterns.engine.matching import Bindings, Term, custom_term, op_term
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.graph.layout import axes_of, consumers, long_axes, same_rows, unreshaped
from fusion_patterns.graph.nodes import (
    CAST,
    SPLITS,
    aten,
    columns,
    compose,
    depends_on,
    dtype,
    is_call,
    operand,
    same_shape,
    same_size,
    shape,
    width,
)
from fusion_patterns.idioms.attention.operands import EXPAND
from fusion_patterns.idioms.attention.terms import SWAP
from fusion_patterns.idioms.joins import parts_of
from fusion_patterns.idioms.linear_layers import PRODUCTS, read_linear
from fusion_patterns.idioms.rope.angles import same_angles

_SLICING = (aten.slice.Tensor, *SPLITS, operator.getitem, CAST)
_JOINING = (aten.cat.default, aten.slice_scatter.default, aten.copy.default, aten.reshape.default)
Q_APART = "the rotated channels of q do not go back to the end of their heads"


def _read_rotation(rewriter: Rewriter, node: Node) -> list[dict[str, Any]]:
    return [dict(zip(("x", "cos", "sin"), node.args, strict=True))]


@op_term([ir.rope, ir.rope_to_halves], _read_rotation)
def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE with any options. Unlike `terms.rope`, it may also move pairs to halves."""
    options = {"rotary_dim": x.shape[-1], "interleaved": False, "inverse": False}
    return ir.rope(x, cos, sin, **options, dtype=x.dtype)  # type: ignore[arg-type]


def _read_one_head(rewriter: Rewriter, node: Node) -> list[dict[str, Any]]:
    return [{"rows": rows}] if width(rows := unreshaped(node)) == width(node) else []


@op_term((), _read_one_head)
def as_one_head(rows: Tensor) -> Tensor:
    return rows.unsqueeze(-2)


def _columns_of_rows(node: Node) -> tuple[Node, range]:
    """`columns`, also through changes to the shape of the leading axes."""
    base, indices = columns(node)
    if (source := same_rows(base)) is base:
        return base, indices
    base, outer = _columns_of_rows(source)
    return base, compose(outer, indices)


def _fit_columns(term: Term, found: Node, bound: Bindings, example: slice) -> Iterator[Bindings]:
    return term.matches(_columns_of_rows(found)[0], bound)


@custom_term(_fit_columns)
def part_of_rows(x: Tensor, example: slice) -> Tensor:
    """Any slice of x's last axis, with the leading axes in any shape."""
    return x[..., example]


def norms_beside(rewriter: Rewriter, k: Node) -> Iterator[Node]:
    """The norm of the columns that end where those start that `k` rotates."""
    base, own = _columns_of_rows(unreshaped(operand(k)))
    for reader in consumers(base, through=_SLICING) if own and own.start else ():
        if is_call(reader, ir.rms_norm):
            other = _columns_of_rows(operand(reader))[1]
            if other == range(other.start, own.start):
                yield reader


def rejoined_queries(rewriter: Rewriter, k: Node) -> Iterator[Node]:
    """The joins after the rotations beside `k`. It is a near miss if the pattern takes none."""
    for q in _neighbours(rewriter, k):
        for join in sorted(_within(q, steps=4), reverse=True):
            if (parts := parts_of(join)) and same_rows(parts[1]) is q:
                yield join
    raise Refusal(Q_APART)


def _neighbours(rewriter: Rewriter, k: Node) -> list[Node]:
    """The rotations like k's on either side of it, but not one that k is computed from."""
    alike = [
        other
        for other in k.graph.find_nodes(op="call_function", target=k.target)
        if other.kwargs == k.kwargs and same_angles(rewriter, other, k)
    ]
    index = alike.index(k)
    before = [other for other in alike[:index][-1:] if not depends_on(k, other)]
    return before + alike[index + 1 :][:1]


def _within(node: Node, steps: int) -> set[Node]:
    """The joins that are at most so many copies and joins away."""
    users = [user for user in node.users if is_call(user, *_JOINING)]
    return {*users, *(later for user in users if steps for later in _within(user, steps - 1))}


def _read_shared_key(rewriter: Rewriter, k: Node) -> Iterator[dict[str, Any]]:
    if (parts := parts_of(k)) is not None:
        (own, shared), (batch, _, keys, _) = parts, shape(k)
        shared = operand(shared) if is_call(shared, EXPAND) else shared
        is_one_head = same_shape(shape(shared), (batch, 1, keys, shape(shared)[-1]))
        if is_one_head and dtype(own[0]) == dtype(k):
            yield {"own": own, "shared": shared}


@op_term((), _read_shared_key)
def with_shared_key(own: Tensor, shared: Tensor) -> Tensor:
    """Heads that all end with the same channels. `own` must be `some_columns`."""
    return torch.cat((own, shared.expand(-1, own.shape[1], -1, -1)), -1)


def _fit_heads(term: Term, found: Node, bound: Bindings, example_heads: int) -> Iterator[Bindings]:
    tokens_first, axes = axes_of(found)
    in_memory = [axes[axis] for axis in SWAP if axis in long_axes(found)]
    rows, size = unreshaped(tokens_first), width(found)
    if (
        in_memory == sorted(in_memory)
        and size
        and same_size(width(rows) or 0, shape(found)[1] * size)
    ):
        yield from term.matches(rows, bound)


@custom_term(_fit_heads)
def by_heads(rows: Tensor, example_heads: int) -> Tensor:
    """[batch, tokens, heads * channels] as [batch, heads, tokens, channels], for any heads."""
    return rows.unflatten(2, (example_heads, -1)).transpose(1, 2)


def _read_projection(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    if (linear := read_linear(node)) is not None:
        yield {"latent": linear.x, "weight": linear.weight, "bias": linear.bias or linear.residual}


@op_term(PRODUCTS, _read_projection)
def up_projection(latent: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(latent, weight, bias)
