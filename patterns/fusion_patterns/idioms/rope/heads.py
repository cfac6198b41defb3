"""Reading q or k on its way into RoPE: its norm, and which of its axes holds the heads."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fusion_patterns.engine.matching import Term
from fusion_patterns.engine.replay import replayed
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.views import permuted, reshaped
from fusion_patterns.graph.layout import (
    COPIES,
    PERMUTE,
    RESHAPES,
    axes_of,
    is_rearrangement,
    is_view,
    long_axes,
    permutation,
    uncopied,
)
from fusion_patterns.graph.nodes import (
    SPLITS,
    aten,
    describe,
    dtype,
    is_call,
    is_last_dim,
    is_widening,
    operand,
    same_shape,
    same_size,
    shape,
    static,
    unwidened,
    users,
    value,
    width,
)

_SAME_VALUES = (
    *RESHAPES, *SPLITS, PERMUTE, aten.select.int, aten.slice.Tensor, aten.unbind.int,
    operator.getitem,
)  # fmt: skip


@dataclass
class Heads:
    """q or k: `rope` rotates `x`, which is `norm` (if there is one) after the ops in `path`."""

    label: str
    rope: Node
    x: Node
    norm: Node | None
    path: list[Node]

    @classmethod
    def read(cls, label: str, rope: Node, norm: Node | None) -> "Heads":
        x = node = operand(rope)
        path: list[Node] = []
        while norm is not None and node is not norm:
            path.insert(0, node)
            node = operand(node)
        roundings = {torch.float32, dtype(operand(norm or rope)), dtype(rope)}
        if norm is None or not all(dtype(step) in roundings for step in [norm, *path]):
            return cls(label, rope, x, None, [])  # The kernel would skip a deliberate rounding.
        for step, reader in zip([norm, *path], [*path, rope], strict=True):
            if others := [user for user in users(step) if user is not reader]:
                raise Refusal(f"normalised {label} has a second consumer, {describe(others[0])}")
        return cls(label, rope, x, norm, path)

    def option(self, name: str) -> Any:
        return None if self.norm is None else self.norm.kwargs[name]

    @property
    def is_normed_by_head(self) -> bool:
        """Whether each row that was normalised arrives at RoPE as one head."""
        head_dim = width(self.x) or 1
        return (
            self.norm is not None
            and width(self.norm) == head_dim
            and all((width(step) or 1) % head_dim == 0 for step in self.path)
            and all(is_last_dim(s, permutation(s)[-1]) for s in self.path if s.target is PERMUTE)
        )

    def is_normed_across(self, before_norm: Node, axis: int) -> bool:
        """Whether each row that was normalised arrives as all the heads along `axis`."""
        if same_size(shape(self.x)[axis], 1):
            return self.is_normed_by_head
        source, axes = axes_of(before_norm)
        rank = len(shape(source))
        return (
            self.norm is not None
            and is_call(source, *RESHAPES)
            and operand(source) is operand(self.norm)
            and width(operand(source)) == shape(self.x)[axis] * shape(self.x)[-1]
            and (axes[axis], axes.get(len(shape(self.x)) - 1)) == (rank - 2, rank - 1)
        )

    def before_norm(self, rewriter: Rewriter) -> Node:
        """The norm's input, laid out as `x` is."""
        if self.norm is None:
            return self.x
        node = operand(self.norm)
        for step in self.path:
            if is_rearrangement(step) and step.target not in COPIES:
                node = rewriter.emit(step.target, node, *step.args[1:])
        return node


@dataclass
class HeadPair:
    """q and k, whose heads lie along `axis`."""

    q: Heads
    k: Heads
    axis: int

    @classmethod
    def read(cls, ropes: Sequence[Node], norms: Sequence[Node | None]) -> "HeadPair":
        """Of the two, q is the one with more heads."""
        axis = head_axis(operand(ropes[0]), operand(ropes[1]), operand(ropes[1], 1))
        order = sorted((0, 1), key=lambda i: -(static(shape(ropes[i])[axis]) or 0))
        q, k = (Heads.read(label, ropes[i], norms[i]) for label, i in zip("qk", order, strict=True))
        if (q.norm is None) != (k.norm is None):
            raise Refusal("only one of q and k is normalised")
        for name in ("eps", "weight_offset"):
            if q.option(name) != k.option(name):
                raise Refusal(f"q's norm has {name} {q.option(name)} but k's has {k.option(name)}")
        return cls(q, k, axis)

    @property
    def ropes(self) -> list[Node]:
        return [self.q.rope, self.k.rope]

    @property
    def _order(self) -> list[int]:
        """The permutation that puts the heads where the op has them."""
        last = len(shape(self.q.rope)) - 1
        return [*(i for i in range(last) if i != self.axis), self.axis, last]

    def arguments(self, rewriter: Rewriter) -> dict[str, Any]:
        """Those of `fusion.qk_norm_rope`, but for the angles."""
        q, k = self.q, self.k
        inputs = [x.before_norm(rewriter) for x in (q, k)]
        norm = self._norm_arguments(rewriter, inputs) if q.norm else {}
        inputs = [y if same_shape(shape(y := uncopied(x)), shape(x)) else x for x in inputs]
        narrow = [before_widening(rewriter, x) for x in inputs]
        inputs = narrow if dtype(narrow[0]) == dtype(narrow[1]) else inputs
        return {
            "q": permuted(rewriter, inputs[0], self._order),
            "k": permuted(rewriter, inputs[1], self._order),
            **norm,
            "rotary_dim": q.rope.kwargs["rotary_dim"],
            "interleaved": q.rope.kwargs["interleaved"],
            "out_dtype": dtype(q.rope),
            "k_dtype": None if dtype(k.rope) == dtype(q.rope) else dtype(k.rope),
        }

    def results(self, rewriter: Rewriter, fused: Node) -> dict[Node, Node]:
        back = [self._order.index(i) for i in range(len(self._order))]
        items = (rewriter.item(fused, i) for i in range(2))
        return {old: permuted(rewriter, x, back) for old, x in zip(self.ropes, items, strict=True)}

    def _norm_arguments(self, rewriter: Rewriter, inputs: list[Node]) -> dict[str, Any]:
        q, k, axis = self.q, self.k, self.axis
        options = {name: q.option(name) for name in ("eps", "weight_offset")}
        if q.is_normed_by_head and k.is_normed_by_head:
            options["norm"] = "head"
        elif q.is_normed_across(inputs[0], axis) and k.is_normed_across(inputs[1], axis):
            options["norm"] = "all_heads"
        else:
            raise Refusal("the norm spans neither one head nor all heads")
        for x in (q, k):
            for name in ("weight", "bias"):
                vector = x.option(name)
                if vector is not None and not x.is_normed_by_head:
                    vector = reshaped(rewriter, vector, (shape(x.x)[axis], shape(x.x)[-1]))
                options[f"{x.label}_{name}"] = vector
        return options


def q_k_and_v(qkv: Any, heads: Sequence[int]) -> Sequence[Any]:
    """For patterns. The op reads through strides, so the three need not lie in one tensor."""
    return (Term(), Term(), Term()) if isinstance(qkv, Term) else qkv.split(heads, 1)


def before_widening(rewriter: Rewriter, x: Node) -> Node:
    """`x` from the tensor that it was widened from, so that no float32 copy of that is stored."""
    views, node = [], x
    while is_view(node) and is_call(node, *_SAME_VALUES):
        views.append(node)
        node = operand(node)
    if not is_widening(node):
        return x
    return replayed(rewriter, unwidened(node), reversed(views))


def head_axis(q: Node, k: Node, cos: Node) -> int:
    """The axis of q and k that holds the heads. cos must not vary along it."""
    rank = len(shape(q))
    if rank not in (3, 4) or len(shape(k)) != rank:
        raise Refusal(f"q and k have {rank} and {len(shape(k))} dimensions, not 3 or 4")
    varying = [axis + rank - len(shape(cos)) for axis in long_axes(cos)]
    possible = [
        axis
        for axis in range(rank - 1)
        if axis not in varying
        and same_shape(*((*shape(x)[:axis], *shape(x)[axis + 1 :]) for x in (q, k)))
    ]
    if not possible:
        raise Refusal("q and k have no axis of heads that cos and sin are shared by")
    # Any of them is correct, but the kernel is compiled anew for each number of heads.
    possible = [axis for axis in possible if static(shape(q)[axis])] or possible
    # The heads are usually what lies just outside a head in memory.
    adjacent = [
        axis
        for axis in possible
        if axis in long_axes(q) and same_size(value(q).stride(axis), shape(q)[-1])
    ]
    return (adjacent or [axis for axis in possible if axis] or possible)[0]
