"""(add and) RMSNorm, then linear layers, then a gate or a residual add  ->  fusion.fused_linear

An add that is followed by a norm goes into the next layer's prologue, not this one's epilogue.
That keeps it behind any all-reduce, and above the crossover it shares a kernel with the norm.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, map_arg

from fusion_kernels.add_rms_norm import AddRmsNorm
from fusion_kernels.gated_activation import GatedActivation
from fusion_kernels.linear.config import (
    CUBLAS,
    MAX_TOKENS,
    TOKEN_BUCKETS,
    Problem,
    bucket,
    linear_config,
)
from fusion_kernels.linear.fused_linear import MAX_WEIGHTS, FusedLinear
from fusion_kernels.op import FLOATS
from fusion_patterns import canonical
from fusion_patterns.base import GraphPattern
from fusion_patterns.idioms.arithmetic import is_plain_add, other_operand
from fusion_patterns.idioms.rms_norm import as_vector
from fusion_patterns.layout import PERMUTE, RESHAPES, consumers, permutation, same_rows
from fusion_patterns.nodes import (
    SPLITS,
    argument,
    aten,
    columns,
    dtype,
    is_call,
    is_tensor,
    operand,
    outputs_of,
    same_shape,
    shape,
    sole_user,
    static,
    value,
    width,
)
from fusion_patterns.rewriter import Refusal, Rewriter
from fusion_patterns.target import Target
from fusion_patterns.views import reshaped, sliced

PRODUCTS = (aten.mm.default, aten.addmm.default, canonical.matmul)
_SLICING = (aten.slice.Tensor, *SPLITS, operator.getitem)


@dataclass
class _Linear:
    """`out` is `x @ weight.T + bias + residual`, perhaps with its rows reshaped."""

    product: Node
    out: Node
    x: Node
    weight: Node
    bias: Node | None
    residual: Node | None


class FusedLinearPattern(GraphPattern):
    name = "fused_linear"
    anchors = PRODUCTS

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(size) for size in ((3, 16), 16, (8, 16), (8, 16))]

    def pattern(self, x: Tensor, weight: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        x = F.rms_norm(x, weight.shape, weight, 1e-6)
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        if (linear := _read_linear(node)) is None:
            return None
        group, gate = _gated_group(linear) or (_siblings(linear), None)
        options, add_norm = _prologue(rewriter, group)
        results = [each.out for each in group]
        if gate is not None:
            names = ("activation", "limit", "alpha", "up_offset")
            arguments = GatedActivation.bind(*gate.args, **gate.kwargs)
            options.update({name: getattr(arguments, name) for name in names})
            results = [gate]
        elif len(group) == 1:
            results[0], options["residual"] = _residual_add(rewriter, linear, add_norm)

        weights = [each.weight for each in group]
        read_early = [*weights, *filter(None, [options.get("norm_weight")])]
        fused = rewriter.emit_op(
            FusedLinear, weights=weights, biases=[each.bias for each in group if each.bias],
            constant_weights=all(map(rewriter.is_constant, read_early)), **options,
        )  # fmt: skip
        out, start, replaced = rewriter.item(fused, 0), 0, {}
        for result in results:
            piece = sliced(rewriter, out, range(start, start := start + (width(result) or 0)))
            replaced[result] = reshaped(rewriter, piece, shape(result))
        if add_norm is not None and (total := outputs_of(add_norm).get(1)):
            replaced[total] = reshaped(rewriter, rewriter.item(fused, 1), shape(total))
        return replaced

    def objection(self, node: Node, target: Target) -> str | None:
        args, kwargs = map_arg((node.args, node.kwargs), value)
        call = FusedLinear.bind(*args, **kwargs)
        if call.dtype == torch.float32:
            return "the kernels are tuned for bfloat16 and float16, not float32"
        (tokens, k), n = call.x.shape, sum(call.widths)
        problem = Problem(0, int(n), int(k), call.gate is not None, call.norm)
        if static(tokens) is not None:
            buckets = [bucket(int(tokens))]
        elif target.token_range is None:  # Dynamo gives a single token a graph of its own.
            buckets = list(TOKEN_BUCKETS[1:])
        else:
            buckets = list(TOKEN_BUCKETS)
        configs = [linear_config(replace(problem, tokens=size), target.card) for size in buckets]
        if not target.may_be_at_most(tokens, MAX_TOKENS):
            return f"above {MAX_TOKENS} tokens cuBLAS is as fast"
        if all(config == CUBLAS for config in configs):
            return f"no kernel is known to beat cuBLAS at this token count on {n} x {k} weights"
        return None


def _read_linear(node: Node) -> _Linear | None:
    *addend, x, matrix = (operand(node, i) for i in range(len(node.args)))
    if dtype(node) not in FLOATS or node.kwargs:
        return None
    if not is_call(matrix, PERMUTE) or permutation(matrix) != [1, 0]:
        if matrix.op == "placeholder":
            raise Refusal("the weight is stored as [inputs, outputs]")
        return None
    weight = operand(matrix)
    if not (width(x) and width(node)):
        raise Refusal("the weight's size is symbolic")
    if static(value(weight).stride(1)) != 1:
        raise Refusal("the weight's rows are not dense")
    linear = _Linear(node, node, x, weight, None, None)
    if addend:
        linear.bias = _as_bias(addend[0], node)
        if linear.bias is None and not same_shape(shape(addend[0]), shape(node)):
            raise Refusal("what is added to the product is neither a bias nor of its shape")
        linear.residual = None if linear.bias else addend[0]
    elif added := _added_to(node):  # On a GPU, Inductor moves some biases out of addmm.
        linear.bias = _as_bias(added[1], added[0])
        linear.out = added[0] if linear.bias else node
    return linear


def _as_bias(node: Node, product: Node) -> Node | None:
    vector = as_vector(node, product)
    return vector if vector and dtype(vector) == dtype(product) else None


def _added_to(node: Node) -> tuple[Node, Node] | None:
    """The add that is the only use of `node`, and its other operand."""
    user = sole_user(node)
    while is_call(user, *RESHAPES) and width(user) == width(node):
        node, user = user, sole_user(user)
    if user is None or not is_plain_add(user) or not is_tensor(other := other_operand(user, node)):
        return None
    fits = other is not node and dtype(user) == dtype(node) and same_shape(shape(user), shape(node))
    return (user, other) if fits else None


def _on_same_input(linear: _Linear) -> list[_Linear]:
    """The layers, `linear` among them, that could share a launch with it."""
    found = []
    for node in sorted({n for n in consumers(same_rows(linear.x)) if is_call(n, *PRODUCTS)}):
        try:
            other = linear if node is linear.product else _read_linear(node)
        except Refusal:  # It is reported when its own turn comes.
            continue
        if other and same_rows(other.x) is same_rows(linear.x) and not other.residual:
            found.append(other)
    return [other for other in found if (other.bias is None) == (linear.bias is None)]


def _siblings(linear: _Linear) -> list[_Linear]:
    if linear.residual:
        return [linear]
    others = [o for o in _on_same_input(linear) if o is not linear and not _gated_group(o)]
    return sorted([linear, *others[1 - MAX_WEIGHTS :]], key=lambda each: each.product)


def _gated_group(linear: _Linear) -> tuple[list[_Linear], Node] | None:
    """The gate and up layers (or the one packed layer), and the gate that alone reads them."""

    def gate_after(each: _Linear) -> Node | None:
        readers = set(consumers(each.out, through=_SLICING))
        gate = readers.pop() if len(readers) == 1 else None
        return gate if is_call(gate, GatedActivation.overload) and not each.residual else None

    gate = gate_after(linear)
    if gate is None or dtype(gate) != dtype(linear.out):
        return None
    operands: Any = operand(gate), argument(gate, 1, "up")
    halves = [(same_rows(base), indices) for base, indices in map(columns, operands)]
    whole, half = range(width(linear.out) or 0), width(gate) or 0
    if halves == [(linear.out, whole[:half]), (linear.out, whole[half:])]:
        return [linear], gate
    layers = {(o.out, whole): o for o in _on_same_input(linear) if gate_after(o) is gate}
    if halves[0] != halves[1] and all(each in layers for each in halves):
        pair = [layers[each] for each in halves]
        return (pair, gate) if all(width(each.out) == half for each in pair) else None
    return None


def _prologue(rewriter: Rewriter, group: list[_Linear]) -> tuple[dict[str, Any], Node | None]:
    """The op's input, with its norm if nothing else needs that; and the `add_rms_norm` absorbed."""
    x, source = group[0].x, same_rows(group[0].x)
    is_private = set(consumers(source)) == {each.product for each in group}
    add_norm: Any = operand(source) if is_call(source, operator.getitem) else None
    if is_private and is_call(source, canonical.rms_norm):
        norm: Any = {**source.kwargs, "x": operand(source), "residual": None}
    elif is_private and is_call(add_norm, AddRmsNorm.overload) and operand(source, 1) == 0:
        norm = vars(AddRmsNorm.bind(*add_norm.args, **add_norm.kwargs))
    else:
        norm = None
    # Inside an `addmm`, what is added may be the sum that the prologue would make.
    if norm is None or norm["bias"] is not None or (norm["residual"] and group[0].residual):
        return {"x": x}, None
    return {
        "x": reshaped(rewriter, norm["x"], shape(x)),
        "x_residual": norm["residual"] and reshaped(rewriter, norm["residual"], shape(x)),
        "norm": True,
        "norm_weight": norm["weight"],
        "eps": norm["eps"],
        "weight_offset": norm["weight_offset"],
    }, add_norm


def _residual_add(
    rewriter: Rewriter, linear: _Linear, add_norm: Node | None
) -> tuple[Node, Node | None]:
    """The layer's result, after any add that its epilogue can take; and what is added."""
    if linear.residual:
        return linear.out, linear.residual
    if add_norm is not None:  # What is added may be the sum that this very op makes.
        return linear.out, None
    added, tokens = _added_to(linear.out), static(shape(linear.x)[0])
    # Above the crossover the add would be a kernel of its own, which Inductor could have fused.
    if added is None or tokens is None or tokens > MAX_TOKENS:
        return linear.out, None
    total, other = added
    if dtype(other) != dtype(total) or not same_shape(shape(other), shape(total)):
        return linear.out, None
    return total, reshaped(rewriter, other, shape(linear.product))
