"""What the rules for linear layers share: siblings, a norm before them, a gate or an add after.

An add that is followed by a norm goes into the next layer's prologue, not this one's epilogue.
That keeps it behind any all-reduce, and above the crossover it shares a kernel with the norm.
"""

import operator
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch.fx import Node

from fusion_kernels.gate.gated_activation import GatedActivation
from fusion_kernels.linear.base import MAX_WEIGHTS
from fusion_kernels.linear.config import (
    MAX_TOKENS,
)
from fusion_kernels.quant.ops import Quantize
from fusion_kernels.runtime.op import FLOATS
from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.views import reshaped, sliced
from fusion_patterns.graph.arithmetic import is_plain_add, other_operand
from fusion_patterns.graph.layout import PERMUTE, RESHAPES, consumers, permutation, same_rows
from fusion_patterns.graph.nodes import (
    SPLITS,
    argument,
    aten,
    columns,
    dtype,
    is_call,
    is_tensor,
    operand,
    same_shape,
    same_size,
    shape,
    sole_user,
    static,
    value,
    width,
)
from fusion_patterns.idioms.norms import norm_behind
from fusion_patterns.idioms.rms_norm import as_vector

_SLICING = (aten.slice.Tensor, *SPLITS, operator.getitem)
PRODUCTS = (aten.mm.default, aten.addmm.default, ir.matmul)


class _Storage(NamedTuple):
    is_transposed: bool
    """Whether the product reads the transpose of `Linear.weight`, as `F.linear` does."""
    input_stride: int | None


@dataclass
class Linear:
    """`out` is `x @ weight.T + bias + residual`, perhaps with its rows reshaped."""

    product: Node
    out: Node
    x: Node
    weight: Node
    bias: Node | None
    residual: Node | None
    weight_scales: Node | None = None
    x_scales: Node | None = None
    kind: Any = None
    """Only layers of one kind can share a launch."""
    unquantised: Node | None = None
    """What x is made from, if the layer has a quantiser to itself."""

    @property
    def source(self) -> Node:
        return same_rows(self.unquantised or self.x)


def read_linear(node: Node) -> Linear | None:
    """A layer whose weight is `[outputs, inputs]`, with dense rows."""
    if (linear := read_in_any_storage(node)) and linear.kind != _Storage(True, 1):
        raise Refusal("the weight is stored as [inputs, outputs]")
    return linear


def read_in_any_storage(node: Node) -> Linear | None:
    *addend, x, matrix = (operand(node, i) for i in range(len(node.args)))
    if dtype(node) not in FLOATS or node.kwargs:
        return None
    is_transposed = is_call(matrix, PERMUTE) and permutation(matrix) == [1, 0]
    if not is_transposed and matrix.op != "placeholder":
        return None
    if not (width(x) and width(node)):
        raise Refusal("the weight's size is symbolic")
    along_inputs, along_outputs = map(static, value(matrix).stride())
    if along_inputs != 1 and (along_outputs != 1 or along_inputs is None):
        raise Refusal("neither the weight's rows nor its columns are dense")
    weight = operand(matrix) if is_transposed else matrix
    # The kernels take one pair of strides for all siblings.
    linear = Linear(node, node, x, weight, None, None, kind=_Storage(is_transposed, along_inputs))
    if addend:
        linear.bias = as_bias(addend[0], node)
        if linear.bias is None and not same_shape(shape(addend[0]), shape(node)):
            raise Refusal("what is added to the product is neither a bias nor of its shape")
        linear.residual = None if linear.bias else addend[0]
        return linear
    return with_later_bias(linear)  # On a GPU, Inductor moves some biases out of addmm.


class LinearPattern(Step):
    @abstractmethod
    def read(self, node: Node) -> Linear | None:
        """The layer whose product is `node`, one of the anchors."""

    @abstractmethod
    def emit(self, rewriter: Rewriter, group: list[Linear], options: dict[str, Any]) -> Node:
        """The op for the layers in `group`. `options` are the arguments that both ops take."""

    def prologue(
        self, rewriter: Rewriter, group: list[Linear]
    ) -> tuple[dict[str, Any], Node | None]:
        """The op's input, with its norm if nothing else needs that; and the sum that it makes."""
        x = group[0].x
        is_private = set(consumers(same_rows(x))) == {each.product for each in group}
        norm = norm_behind(x) if is_private else None
        # Inside an `addmm`, what is added may be the sum that the prologue would make.
        if norm is None or norm.bias is not None or (norm.residual and group[0].residual):
            return {"x": x}, None
        return norm.as_prologue(rewriter, shape(x)), norm.total

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        if (linear := self.read(node)) is None:
            return None
        group, gate = self._gated_group(linear) or (self._siblings(linear), None)
        options, total = self.prologue(rewriter, group)
        results = [each.out for each in group]
        if gate is not None:
            options.update(vars(GatedActivation.bind(*gate.args, **gate.kwargs).function))
            results = [gate]
        elif len(group) == 1:
            makes_a_sum = options.get("x_residual") is not None
            results[0], options["residual"] = _residual_add(rewriter, linear, makes_a_sum)

        options["weights"] = [each.weight for each in group]
        options["biases"] = [each.bias for each in group if each.bias]
        scales = [each.weight_scales for each in group]
        read_early = filter(None, [*options["weights"], *scales, options.get("norm_weight")])
        options["constant_weights"] = all(map(rewriter.is_constant, read_early))
        fused = self.emit(rewriter, group, options)
        out, start, replaced = rewriter.item(fused, 0), 0, {}
        for result in results:
            piece = sliced(rewriter, out, range(start, start := start + (width(result) or 0)))
            replaced[result] = reshaped(rewriter, piece, shape(result))
        if total is not None:
            replaced[total] = reshaped(rewriter, rewriter.item(fused, 1), shape(total))
        return replaced

    def _on_same_input(self, linear: Linear) -> list[Linear]:
        """The layers, `linear` among them, that could share a launch with it."""
        found, through = [], (Quantize.overload, operator.getitem) if linear.unquantised else ()
        readers = set(consumers(linear.source, through))
        for node in sorted(each for each in readers if is_call(each, *self.anchors)):
            try:
                other = linear if node is linear.product else self.read(node)
            except Refusal:  # It is reported when its own turn comes.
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


def as_bias(node: Node, product: Node) -> Node | None:
    vector = as_vector(node, product)
    return vector if vector and dtype(vector) == dtype(product) else None


def with_later_bias(linear: Linear) -> Linear:
    """`linear`, which has no bias, with the one that is added to its result if there is one."""
    if (added := _added_to(linear.out)) and (bias := as_bias(added[1], added[0])):
        return replace(linear, bias=bias, out=added[0])
    return linear


def _added_to(node: Node) -> tuple[Node, Node] | None:
    """The add that is the only use of `node`, and its other operand."""
    user = sole_user(node)
    while is_call(user, *RESHAPES) and width(user) == width(node):
        node, user = user, sole_user(user)
    if user is None or not is_plain_add(user) or not is_tensor(other := other_operand(user, node)):
        return None
    fits = other is not node and dtype(user) == dtype(node) and _fills(node, user)
    return (user, other) if fits else None


def _fills(term: Node, total: Node) -> bool:
    """Whether an add repeats no value of `term`, though it may give it more axes."""
    return same_size(value(term).numel(), value(total).numel())


def _residual_add(
    rewriter: Rewriter, linear: Linear, makes_a_sum: bool
) -> tuple[Node, Node | None]:
    """The layer's result, after any add that its epilogue can take; and what is added."""
    if linear.residual:
        return linear.out, linear.residual
    if makes_a_sum:  # What is added may be that very sum.
        return linear.out, None
    added, tokens = _added_to(linear.out), static(shape(linear.x)[0])
    # Above the crossover the add would be a kernel of its own, which Inductor could have fused.
    if added is None or tokens is None or tokens > MAX_TOKENS:
        return linear.out, None
    total, other = added
    if dtype(other) != dtype(total) or not _fills(other, total):
        return linear.out, None
    return total, reshaped(rewriter, other, (tokens, width(total)))
