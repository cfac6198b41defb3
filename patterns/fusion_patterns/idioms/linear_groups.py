"""The linear layers that share a launch: siblings, a norm before them, a gate or an add after.

An add that is followed by a norm goes into the next layer's prologue, not this one's epilogue.
That keeps it behind any all-reduce, and above the crossover it shares a kernel with the norm.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from fusion_kernels.gate.gated_activation import GatedActivation
from fusion_kernels.linear.base import MAX_WEIGHTS
from fusion_kernels.linear.config import MAX_TOKENS
from fusion_kernels.quant.ops import Quantize
from fusion_kernels.runtime.op import Op
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.views import permuted, reshaped, sliced
from fusion_patterns.graph.layout import consumers, same_rows
from fusion_patterns.graph.nodes import (
    SPLITS,
    argument,
    aten,
    columns,
    dtype,
    is_call,
    operand,
    shape,
    static,
    width,
)
from fusion_patterns.idioms.linear_layers import Linear, added_to, fills
from fusion_patterns.idioms.norms import Norm

_SLICING = (aten.slice.Tensor, *SPLITS, operator.getitem)


class LinearGroup:
    """The layer at `product`, the layers that can share its launch, and their gate, if any.

    `read` gives the layer whose product is a node, or `None`.
    """

    def __init__(self, product: Node, read: Callable[[Node], Linear | None]) -> None:
        self._read, linear = read, read(product)
        assert linear is not None
        self.gate: Node | None
        self.layers, self.gate = self._gated_group(linear) or (self._siblings(linear), None)

    def own_norm(self, normed: Node | None) -> Norm | None:
        """The norm that gives `normed`, if only these layers read that."""
        if normed is None or set(consumers(normed)) != {each.product for each in self.layers}:
            return None
        norm = Norm.read(normed)
        # What an `addmm` adds may be the very sum that the prologue would make.
        return None if norm.residual and self.layers[0].residual else norm

    def fuse(
        self, rewriter: Rewriter, op: type[Op], norm: Norm | None, **options: Any
    ) -> dict[Node, Node]:
        """Emit `op` for the layers, with `norm` as its prologue, and pair up the results."""
        layers, first = self.layers, self.layers[0]
        options.setdefault("x", first.x)
        if norm is not None:
            options |= norm.as_prologue(rewriter, shape(first.x))
        results = [each.out for each in layers]
        if (gate := self.gate) is not None:
            options |= GatedActivation.bind(*gate.args, **gate.kwargs).function._asdict()
            results = [gate]
        elif len(layers) == 1:
            makes_a_sum = options.get("x_residual") is not None
            results[0], options["residual"] = _residual_add(rewriter, first, makes_a_sum)

        weights, scales = [each.weight for each in layers], [each.weight_scales for each in layers]
        shifts = options.get("weight_zeros") or options.get("weight_offsets") or []
        read_early = filter(None, [*weights, *scales, *shifts, options.get("norm_weight")])
        options["constant_weights"] = all(map(rewriter.is_constant, read_early))
        if not first.is_transposed:
            weights = [permuted(rewriter, each, [1, 0]) for each in weights]
        biases = [each.bias for each in layers if each.bias]
        fused = rewriter.emit_op(op, weights=weights, biases=biases, **options)
        out, start, replaced = rewriter.item(fused, 0), 0, {}
        for result in results:
            piece = sliced(rewriter, out, range(start, start := start + (width(result) or 0)))
            replaced[result] = reshaped(rewriter, piece, shape(result))
        if total := norm and norm.total:
            replaced[total] = reshaped(rewriter, rewriter.item(fused, 1), shape(total))
        return replaced

    def _on_same_input(self, linear: Linear) -> list[Linear]:
        """The layers, `linear` among them, that could share a launch with it."""
        found, through = [], (Quantize.overload, operator.getitem) if linear.unquantised else ()
        for node in sorted(set(consumers(linear.source, through))):
            try:
                other = linear if node is linear.product else self._read(node)
            except Refusal:  # That layer is reported when the rule is tried at it.
                continue
            if other and other.source is linear.source and not other.residual:
                found.append(other)
        alike = linear.kind, linear.bias is None
        return [other for other in found if (other.kind, other.bias is None) == alike]

    def _siblings(self, linear: Linear) -> list[Linear]:
        if linear.residual:
            return [linear]
        others = [
            o for o in self._on_same_input(linear) if o is not linear and not self._gated_group(o)
        ]
        return sorted([linear, *others[1 - MAX_WEIGHTS :]], key=lambda each: each.product)

    def _gated_group(self, linear: Linear) -> tuple[list[Linear], Node] | None:
        """The gate and up layers (or the one packed layer), and the gate that alone reads them."""
        gate = _gate_after(linear)
        if gate is None or dtype(gate) != dtype(linear.out):
            return None
        if (up := argument(gate, 1, "up")) is None:
            return None
        halves = [(same_rows(base), indices) for base, indices in map(columns, (operand(gate), up))]
        whole, half = range(width(linear.out) or 0), width(gate) or 0
        if halves == [(same_rows(linear.out), whole[:half]), (same_rows(linear.out), whole[half:])]:
            return [linear], gate
        layers = {
            (same_rows(o.out), whole): o
            for o in self._on_same_input(linear)
            if _gate_after(o) is gate
        }
        if halves[0] != halves[1] and all(each in layers for each in halves):
            pair = [layers[each] for each in halves]
            return (pair, gate) if all(width(each.out) == half for each in pair) else None
        return None


def _gate_after(linear: Linear) -> Node | None:
    readers = set(consumers(linear.out, through=_SLICING))
    gate = readers.pop() if len(readers) == 1 else None
    return gate if is_call(gate, GatedActivation.overload) and not linear.residual else None


def _residual_add(
    rewriter: Rewriter, linear: Linear, makes_a_sum: bool
) -> tuple[Node, Node | None]:
    """The layer's result, after any add that its epilogue can take; and what is added."""
    if linear.residual:
        return linear.out, linear.residual
    if makes_a_sum:  # What is added may be that very sum.
        return linear.out, None
    added, tokens = added_to(linear.out), static(shape(linear.x)[0])
    # Above the crossover the add would be a kernel of its own, which Inductor could have fused.
    if added is None or tokens is None or tokens > MAX_TOKENS:
        return linear.out, None
    total, other = added
    if dtype(other) != dtype(total) or not fills(other, total):
        return linear.out, None
    return total, reshaped(rewriter, other, (tokens, width(total)))
