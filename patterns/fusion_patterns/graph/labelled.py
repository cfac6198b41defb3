"""Following named axes through views and broadcasts.

Code that works on heads reshapes, permutes and expands its operands in many ways. A `Labelled`
tensor says what its elements are indexed by, so that a parser need not know which way was taken.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusion_patterns.graph.layout import COPIES, PERMUTE, RESHAPES, permutation
from fusion_patterns.graph.nodes import (
    argument,
    aten,
    dtype,
    is_call,
    is_float_cast,
    is_tensor,
    is_widening,
    operand,
    same_shape,
    same_size,
    shape,
    static,
    value,
)


class Axis(NamedTuple):
    name: str
    size: Any
    step: int = 1
    """So many consecutive indices share an entry, as the heads of a group share their k."""


def axes_named(names: str, sizes: Sequence[Any]) -> tuple[Axis, ...]:
    """One letter for each size. Axes of size 1 are left out."""
    return tuple(axis for axis in map(Axis, names, sizes) if not same_size(axis.size, 1))


def both_orders(pair: Sequence["Labelled"]) -> list[Sequence["Labelled"]]:
    return [pair, pair[::-1]] if pair else []


@dataclass(frozen=True)
class Labelled:
    node: Node
    axes: tuple[Axis, ...]
    """What indexes its elements, from the slowest to the fastest. A dimension may hold several."""
    roundings: frozenset[torch.dtype]
    """The dtypes to which a cast may round without being part of the computation."""

    @property
    def names(self) -> set[str]:
        return {axis.name for axis in self.axes}

    def size(self, name: str) -> Any:
        return math.prod(axis.size for axis in self.axes if axis.name == name)

    def at(self, node: Node, dimensions: Sequence[Sequence[Axis]]) -> "Labelled":
        """Another tensor, with these axes in each of its dimensions."""
        axes: list[Axis] = []
        for axis in (each for dimension in dimensions for each in dimension):
            is_split = axes and axes[-1].name == axis.name
            if is_split and same_size(axes[-1].step, axis.size * axis.step):
                axis = axis._replace(size=axes.pop().size * axis.size)
            axes.append(axis)
        return replace(self, node=node, axes=tuple(axes))

    def dimensions(self) -> list[list[Axis]] | None:
        """The axes in each dimension of the node, unless its shape cuts across them."""
        left, found = list(self.axes), []
        for size in shape(self.node):
            taken: list[Axis] = []
            while not same_size(filled := math.prod(axis.size for axis in taken), size):
                if not left or same_size(filled, 0):
                    return None
                axis = left.pop(0)
                room, whole = static(size // filled), static(axis.size)
                if room and whole and 1 < room < whole and whole % room == 0:
                    left.insert(0, axis._replace(size=whole // room))
                    axis = Axis(axis.name, room, axis.step * (whole // room))
                taken.append(axis)
            found.append(taken)
        return None if left else found

    def operand(self, index: int = 0) -> "Labelled | None":
        """An operand of an elementwise op, without the axes along which it is broadcast."""
        node, dimensions = operand(self.node, index), self.dimensions()
        if not is_tensor(node) or dimensions is None:
            return None
        pairs = zip(shape(node), dimensions[len(dimensions) - len(shape(node)) :], strict=True)
        return self.at(node, [axes for size, axes in pairs if not same_size(size, 1)])

    def summed(self, axis: Axis) -> "Labelled | None":
        """The terms, if this is a sum over one dimension that has the size of `axis`."""
        node, dimensions = self.node, self.dimensions()
        if not is_call(node, aten.sum.dim_IntList) or dimensions is None:
            return None
        terms, dims = operand(node), argument(node, 1, "dim") or []
        if len(dims) != 1 or not shape(terms) or not same_size(shape(terms)[dims[0]], axis.size):
            return None
        dim = dims[0] % len(shape(terms))
        dimensions[dim : dim + bool(argument(node, 2, "keepdim"))] = [[axis]]
        return self.at(terms, dimensions) if dtype(node) == dtype(terms) else None

    def sources(self, rounded: bool = False) -> Iterator["Labelled"]:
        """Itself, then each earlier tensor with its values: before views, copies and widenings."""
        each: Labelled | None = self
        while each is not None:
            yield each
            each = each._source(rounded)

    def origin(self) -> "Labelled":
        """The op that computed these values, or the input that holds them."""
        return list(self.sources(rounded=True))[-1]

    def operands_of(self, *targets: Any) -> list["Labelled"]:
        """The operands of its origin, if that is one of these elementwise ops on tensors alone."""
        origin = self.origin()
        if not is_call(origin.node, *targets) or origin.node.kwargs not in ({}, {"alpha": 1}):
            return []
        found = [origin.operand(index) for index in range(len(origin.node.args))]
        return [] if None in found else [each for each in found if each is not None]

    def earliest(self, axes: Sequence[Axis], shared: str = "") -> "Labelled | None":
        """The first tensor with these values that has just `axes`, in any order.

        Along the axis named `shared`, consecutive indices may share an entry, or all of them may.
        """
        for source in reversed(list(self.sources())):
            sizes = {axis.name: axis.size * axis.step for axis in source.axes}
            wanted = [axis for axis in axes if axis.name != shared or shared in sizes]
            if (
                len(source.axes) == len(wanted)
                and all(axis.step == 1 or axis.name == shared for axis in source.axes)
                and all(same_size(sizes.get(axis.name, 1), axis.size) for axis in wanted)
            ):
                return source
        return None

    def is_same(self, other: "Labelled") -> bool:
        """Whether the two have the same value at the same index."""
        a, b = self.origin(), other.origin()
        if a.node is not b.node or len(a.axes) != len(b.axes):
            return False
        pairs = zip(a.axes, b.axes, strict=True)
        return all(x.name == y.name and same_shape(x[1:], y[1:]) for x, y in pairs)

    def _source(self, rounded: bool) -> "Labelled | None":
        node = self.node
        is_rounding = rounded and is_float_cast(node) and dtype(node) in self.roundings
        if is_rounding or is_widening(node) or is_call(node, *RESHAPES, *COPIES):
            return replace(self, node=operand(node))
        if is_call(node, aten.select.int):
            is_whole = same_size(value(node).numel(), value(operand(node)).numel())
            return replace(self, node=operand(node)) if is_whole else None
        if rounded and is_call(node, aten.copy.default):
            return self.operand(1) if dtype(node) in {torch.float32, *self.roundings} else None
        if is_call(node, aten.expand.default):
            return self.operand()
        if is_call(node, PERMUTE) and (dimensions := self.dimensions()) is not None:
            order = permutation(node)
            return self.at(operand(node), [dimensions[order.index(i)] for i in range(len(order))])
        return None
