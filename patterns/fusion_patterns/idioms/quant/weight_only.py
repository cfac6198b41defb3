"""x @ dequantise(weight).T, scaled before or after the product  ->  ir.scaled_linear"""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fusion_kernels.quant.quantiser import LARGEST
from fusion_kernels.runtime.op import FLOATS
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import COPIES, PERMUTE, is_view, long_axes, unreshaped
from fusion_patterns.graph.nodes import (
    ADD,
    CAST,
    DIV,
    MUL,
    SUB,
    aten,
    dtype,
    is_call,
    is_float_cast,
    is_tensor,
    operand,
    same_size,
    shape,
    static,
    value,
    width,
)
from fusion_patterns.idioms.linear_layers import PRODUCTS, as_bias
from fusion_patterns.idioms.quant.operands import (
    by_row,
    emit_product,
    is_by_channel,
    scaling_after,
    transposed,
)
from fusion_patterns.idioms.quant.scale_grid import as_grid, unrounded
from fusion_patterns.idioms.quant.unpacking import unpacks

_ON_WEIGHTS = (CAST, *MUL, *DIV, *ADD, *SUB, *COPIES, aten.cat.default)


class DequantisedMatmulIdiom(Step):
    name = "quant_matmul"
    anchors: Sequence[Any] = (*PRODUCTS, aten.bmm.default)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        *addend, x, matrix = (operand(node, i) for i in range(len(node.args)))
        if dtype(node) not in FLOATS or not (steps := _way_from_integers(matrix)):
            return None
        is_mask_or_indices = dtype(steps[0]).itemsize > 1
        if is_mask_or_indices or needs_unpacking(matrix):
            return None
        if node.target is aten.bmm.default:
            raise Refusal("the product is batched, as it is when the rows of x are not contiguous")
        if any(is_call(step, *ADD, *SUB) for step in steps):
            raise Refusal("the weights have zero points")
        bias = as_bias(addend[0], node) if addend else None
        if node.kwargs or (addend and bias is None):
            raise Refusal("what is added to the product is not a bias")
        weight, scales = _read_dequantised(rewriter, matrix)
        root, rounded_to = node, None
        if scales is None and not addend:
            found = scaling_after(node, most=1)
            for factor in found.factors:
                if is_by_channel(factor) or not long_axes(factor):
                    scales = by_row(rewriter, unrounded(factor, dtype(x)), shape(weight)[0])
                    root, bias, rounded_to = found.root, found.bias, found.rounded_to
        if scales is None:
            raise Refusal("the 8-bit weights have no scale by tensor, channel or block")
        return {root: emit_product(rewriter, x, None, weight, scales, bias, root, rounded_to)}


def needs_unpacking(matrix: Node) -> bool:
    """Whether it is for the 4-bit kernel. Bytes are not, if only their scales are masked."""
    if not unpacks(matrix):
        return False
    has_zeros = any(is_call(step, *SUB) for step in _way_from_integers(matrix))
    return has_zeros or not has_byte_for_each(matrix)


def has_byte_for_each(matrix: Node) -> bool:
    steps = _way_from_integers(matrix)
    is_bytes = bool(steps) and dtype(steps[0]).itemsize == 1
    return is_bytes and same_size(value(steps[0]).numel(), value(matrix).numel())


def _way_from_integers(node: Node, depth: int = 10) -> list[Node]:
    """The steps that make `node` from a graph input that is not of an ordinary float dtype."""
    if not is_tensor(node) or node.op != "call_function":
        is_steps = is_tensor(node) and dtype(node) not in (*FLOATS, torch.float64, torch.bool)
        return [node] if is_steps and len(shape(node)) == 2 else []
    if depth and (is_view(node) or is_call(node, *_ON_WEIGHTS)):
        for source in node.all_input_nodes:
            if steps := _way_from_integers(source, depth - 1):
                return [*steps, node]
    return []


def _read_dequantised(rewriter: Rewriter, matrix: Node) -> tuple[Node, Node | None]:
    """The [N, K] weight behind a [K, N] matrix, and the grid of scales that multiplied it."""
    node, by_output = matrix, False
    while is_float_cast(node) or is_call(node, PERMUTE, *COPIES):
        node, by_output = operand(node), by_output != is_call(node, PERMUTE)
    sizes, product = shape(node), _uncast(unreshaped(node))
    pairs: Any = [product.args, product.args[::-1]] if is_call(product, *MUL) else [(node, None)]
    for values, scales in pairs:
        steps = _uncast(unreshaped(_uncast(values))) if is_tensor(values) else None
        if steps is None or not _way_from_integers(steps) or dtype(steps) in FLOATS:
            continue
        if not same_size(value(steps).numel(), value(node).numel()):
            continue
        if dtype(steps) not in LARGEST:
            raise Refusal(f"the weights are {dtype(steps)}, not float8_e4m3fn or int8")
        if None in map(static, sizes):
            raise Refusal("the weight's size is symbolic")
        weight = reshaped(rewriter, steps, sizes)
        grid = None
        if scales is not None:
            grid = as_grid(rewriter, scales, shape(product), sizes, dtype(matrix))
        if by_output:
            return weight, grid
        return transposed(rewriter, weight), grid and transposed(rewriter, grid)
    raise Refusal("the weights are dequantised by other steps than a cast and one multiplication")


def _uncast(node: Node) -> Node:
    """Before any casts to a float, which hold an 8-bit value exactly."""
    while is_call(node, CAST) and dtype(node) in FLOATS:
        node = operand(node)
    return node


def _foreign_packing(node: Node) -> str | None:
    """For the forms of torchao's 4-bit configs that `torchao_packed.py` does not take."""
    name = node.target.name() if isinstance(node.target, torch._ops.OpOverload) else ""
    if re.match(r"(mslk|fbgemm)::f8i4bf16", name):
        return "the weights have 4 bits, and the activations are quantised too"
    if re.match(r"(mslk|fbgemm)::bf16i4bf16(?!_rowwise$)|aten::_weight_int4pack_mm_", name):
        return f"the 4-bit weights are packed for {name}, whose layout we do not read"
    return None


class PackedMatmulIdiom(DequantisedMatmulIdiom):
    """PyTorch's own op for INT8 weights, and the function that Inductor puts for it.

    Products on 4-bit weights that we cannot read get their reason here.
    """

    def __init__(self, graph: Graph) -> None:
        names = {
            n.target: getattr(getattr(n.target, "func", None), "__name__", "") for n in graph.nodes
        }
        self.anchors = (
            aten._weight_int8pack_mm.default,
            *(target for target, name in names.items() if name == "woq_int8"),
            *{node.target: None for node in graph.nodes if _foreign_packing(node)},
        )

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        if reason := _foreign_packing(node):
            raise Refusal(reason)
        given: Any = node.kwargs
        if node.target is aten._weight_int8pack_mm.default:
            given = dict(zip(("x", "weight", "scales"), node.args, strict=True))
        x, weight = given["x"], given["weight"]
        if len(shape(weight)) != 2 or not width(x) or width(node) != shape(weight)[0]:
            raise Refusal("the weight's size is symbolic")
        scales = by_row(rewriter, unrounded(given["scales"], dtype(x)), shape(weight)[0])
        if scales is None or (long_axes(scales) and not is_by_channel(given["scales"])):
            raise Refusal("the 8-bit weights have no scale by tensor, channel or block")
        rows = reshaped(rewriter, x, (math.prod(shape(x)[:-1]), width(x)))
        return {node: emit_product(rewriter, rows, None, weight, scales, None, like=node)}
