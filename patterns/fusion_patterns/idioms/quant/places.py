"""Following a tensor's elements through views, exactly, without touching each of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.fx import Node

from fusion_patterns.engine.rewriter import Refusal
from fusion_patterns.graph.layout import COPIES, PERMUTE, RESHAPES, permutation
from fusion_patterns.graph.nodes import as_slice, aten, is_call, shape, static

_LONGEST = 2**24
_TANGLED = "the weights are rearranged in a way that cannot be followed"


@dataclass(frozen=True, eq=False)
class Places:
    """Element `[i, j, ...]` comes from place `first + axes[0][i] + axes[1][j] + ...`."""

    first: int
    axes: tuple[Any, ...]
    """Arrays that start with 0."""

    @classmethod
    def dense(cls, sizes: tuple[int, ...], unit: int) -> "Places":
        axes = []
        for size in reversed(sizes):
            axes.append(np.arange(size) * unit)
            unit *= size
        return cls(0, tuple(reversed(axes)))

    @classmethod
    def listed(cls, places: Any) -> "Places":
        """From an array of them that is long along one axis at most."""
        flat = places.ravel()
        if len(flat) not in (1, *places.shape):
            raise Refusal(_TANGLED)
        return cls(int(flat[0]), tuple(flat[:size] - flat[0] for size in places.shape))

    def __add__(self, other: "Places") -> "Places":
        axes = tuple(a + b for a, b in zip(self.axes, other.axes, strict=True))
        return Places(self.first + other.first, axes)

    def broadcast(self, sizes: tuple[int, ...]) -> "Places":
        axes = [np.zeros(1, int)] * (len(sizes) - len(self.axes)) + list(self.axes)
        return Places(self.first, tuple(map(np.broadcast_to, axes, sizes)))

    def after(self, move: Node) -> "Places":
        """The places of what `move` gives, for which `is_move` holds."""
        if is_call(move, PERMUTE):
            return Places(self.first, tuple(self.axes[axis] for axis in permutation(move)))
        if is_call(move, aten.expand.default):
            return self.broadcast(sizes_of(move))
        if piece := as_slice(move):
            _, dim, indices = piece
            kept, axes = self.axes[dim][indices.start : indices.stop : indices.step], [*self.axes]
            axes[dim] = kept - kept[0]
            return Places(self.first + int(kept[0]), tuple(axes))
        return self._reshaped(sizes_of(move))

    def _reshaped(self, sizes: tuple[int, ...]) -> "Places":
        left, found = list(self.axes), []
        for size in reversed(sizes):
            axis = np.zeros(1, int)
            while len(axis) < size:
                outer = left.pop()
                taken = min(len(outer), size // len(axis))
                if size % (len(axis) * taken) or len(outer) % taken:
                    raise Refusal(_TANGLED)
                grid = outer.reshape(-1, taken)
                if not np.array_equal(grid, grid[:, :1] + grid[0]):
                    raise Refusal(_TANGLED)
                axis = (grid[0][:, None] + axis).ravel()
                if len(grid) > 1:
                    left.append(grid[:, 0])
            found.append(axis)
        return Places(self.first, tuple(reversed(found)))

    @staticmethod
    def joined(pieces: list["Places"], dim: int) -> "Places":
        head, axes = pieces[0], list(pieces[0].axes)
        others = [axis for axis in range(len(axes)) if axis != dim]
        if not all(np.array_equal(each.axes[i], axes[i]) for each in pieces for i in others):
            raise Refusal(_TANGLED)
        axes[dim] = np.concatenate([each.axes[dim] + each.first - head.first for each in pieces])
        return Places(head.first, tuple(axes))


def is_move(node: Node) -> bool:
    return is_call(node, *RESHAPES, *COPIES, PERMUTE, aten.expand.default) or bool(as_slice(node))


def sizes_of(node: Node) -> tuple[int, ...]:
    sizes = tuple(static(size) or 0 for size in shape(node))
    if 0 in sizes:
        raise Refusal("the weight's size is symbolic")
    if max(sizes, default=1) > _LONGEST:
        raise Refusal(_TANGLED)
    return sizes
