"""Reading columns of a tensor, and a head that is put together from two parts, as in MLA."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_patterns.engine.matching import Bindings, Term, custom_term, op_term
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.graph.layout import same_rows
from fusion_patterns.graph.nodes import (
    argument,
    aten,
    columns,
    dtype,
    is_call,
    is_last_dim,
    operand,
    same_shape,
    shape,
    static,
    width,
)

Columns = tuple[Node, range]


def _patch(node: Any) -> tuple[Node, Node, range] | None:
    """For `whole[..., indices] = part`: the whole as it was, the part, and the indices."""
    if not is_call(node, aten.slice_scatter.default) or not (size := width(node)):
        return None
    bounds = [argument(node, 3, "start"), argument(node, 4, "end"), argument(node, 5, "step")]
    if not is_last_dim(node, argument(node, 2, "dim", 0)):
        return None
    if any(bound is not None and static(bound) is None for bound in bounds):
        return None
    part = operand(node, 1)
    while is_call(part, aten.copy.default) and _is_alike(operand(part, 1), part):
        part = operand(part, 1)
    indices = range(size)[slice(*map(static, bounds))]
    return (operand(node), part, indices) if dtype(part) == dtype(node) else None


def _is_alike(a: Node, b: Node) -> bool:
    return dtype(a) == dtype(b) and same_shape(shape(a), shape(b))


def parts_of(node: Node) -> tuple[Columns, Node] | None:
    """The columns that `node` starts with, and the tensor that it ends with."""
    if is_call(node, aten.cat.default):
        parts = operand(node)
        fits = len(parts) == 2 and is_last_dim(node, argument(node, 1, "dim", 0))
        fits = fits and all(width(part) and dtype(part) == dtype(node) for part in parts)
        return (columns(parts[0]), parts[1]) if fits else None
    if (found := _patch(node)) is None:
        return None
    before, last, indices = found
    first = range(indices.start)
    if not first or indices != range(len(first), width(node) or 0):
        return None
    while (found := _patch(before)) and found[2] == indices:
        before = found[0]
    if found and found[2] == first:
        return columns(found[1]), last
    base, whole = columns(before)
    return (base, whole[: len(first)]), last


def _fit_columns(
    term: Term, found: Node | Columns, bound: Bindings, name: str, example: slice
) -> Iterator[Bindings]:
    base, indices = columns(found) if isinstance(found, Node) else found
    return term.matches(base, bound | {name: indices})


@custom_term(_fit_columns)
def some_columns(x: Tensor, name: str, example: slice) -> Tensor:
    """Any slice of x's last axis. The match has its indices under `name`."""
    return x[..., example]


def _read_join(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    if (parts := parts_of(node)) and same_shape(shape(same_rows(parts[1])), shape(parts[1])):
        yield {"first": parts[0], "last": same_rows(parts[1])}


@op_term([aten.cat.default, aten.slice_scatter.default], _read_join)
def joined(first: Tensor, last: Tensor) -> Tensor:
    """A concatenation, or a write of `last` into a head. `first` must be `some_columns`."""
    return torch.cat((first, last), -1)
