"""x @ unpack(weight).T, where PyTorch code shifts, masks and scales  ->  ir.scaled_linear"""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch.fx import Node

from fusion_kernels.cards.problem import DECODE_TOKENS, Baseline
from fusion_kernels.quant.four_bit import UNPACKED, values_in
from fusion_kernels.runtime.op import FLOATS
from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.nodes import aten, dtype, operand, shape, value
from fusion_patterns.idioms.linear_layers import PRODUCTS, as_bias
from fusion_patterns.idioms.quant.operands import transposed
from fusion_patterns.idioms.quant.quantisers import lacks_fp8
from fusion_patterns.idioms.quant.unpacking import Read, read_formula
from fusion_patterns.idioms.quant.weight_only import has_byte_for_each, needs_unpacking

_TOO_MANY = f"the kernel for 4-bit weights is for graphs of up to {DECODE_TOKENS} tokens"
_BYTES = "the weights are bytes with zero points, which only the 4-bit kernel takes: {}"


class FourBitIdiom(Step):
    """It is decided as it is raised, so that a product which stays is still seen by other rules."""

    name = "quant_matmul"
    gives_way = True
    baseline: ClassVar[Baseline]

    def unsupported(self, op: Node, target: Target) -> str | None:
        if not (target.card.takes_ptx or target.card.is_interpreter):
            return f"4-bit weights need an NVIDIA card from sm_80, not {target.card.arch}"
        return lacks_fp8(dtype(operand(op, 2)), target)

    def scales_of(self, op: Node) -> str:
        """As a `Problem` names them."""
        return str(op.kwargs["weight_type"])

    def unprofitable(self, op: Node, target: Target) -> str | None:
        tokens = shape(op)[0]
        facts = {"dtype": dtype(op), "scales": self.scales_of(op)}
        reason = target.loses_at(op, "four_bit_matmul", self.baseline, **facts)
        if reason and target.largest(tokens) > DECODE_TOKENS:  # Force would not help.
            reason = _TOO_MANY
        return _BYTES.format(reason) if reason and op.kwargs["weight_type"] == UNPACKED else reason

    def last_check(self, op: Node, target: Target) -> str | None:
        return None if target.is_at_most(shape(op)[0], DECODE_TOKENS) else _TOO_MANY


class UnpackedMatmulIdiom(FourBitIdiom):
    anchors: Sequence[Any] = (*PRODUCTS, aten.bmm.default)
    baseline = Baseline.INDUCTOR

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        matrix = operand(node, len(node.args) - 1)
        if dtype(node) not in FLOATS or not needs_unpacking(matrix):
            return None
        try:
            return self._raised(rewriter, node)
        except Refusal as refusal:
            if has_byte_for_each(matrix):
                raise Refusal(_BYTES.format(refusal)) from None
            raise

    def _raised(self, rewriter: Rewriter, node: Node) -> dict[Node, Node]:
        *addend, x, matrix = (operand(node, i) for i in range(len(node.args)))
        if node.target is aten.bmm.default:
            raise Refusal("the product is batched, as it is when the rows of x are not contiguous")
        bias = as_bias(addend[0], node) if addend else None
        if node.kwargs or (addend and bias is None):
            raise Refusal("what is added to the product is not a bias")
        formula, (k, n) = read_formula(matrix, dtype(node)), map(int, shape(matrix))
        if not formula.has_steps or formula.scales is None:
            raise Refusal("the weights are not whole nibbles times a scale")
        packed = values_in(value(formula.values.source), formula.values.kind)
        weight = _matrix_of(rewriter, formula.values, (1, packed), (0, 4))
        if weight is None:
            raise Refusal("the nibbles do not follow each other along the inputs, the lowest first")
        if dtype(weight).itemsize == 1 and not value(weight).is_contiguous():
            raise Refusal("the weight's bytes are not dense along its inputs")
        group = k // max(value(formula.scales.source).numel() // n, 1) or 1
        grids = {}
        for role, read in list(formula.reads().items())[1:]:
            is_packed = read.kind != "whole"
            rows, within = ((8, group), (4, 0)) if is_packed else ((1, group), (0, 0))
            if (grid := _matrix_of(rewriter, read, rows, within)) is None:
                raise Refusal(f"the 4-bit weights' {role} are not one for each row and group")
            grids[f"weight_{role}"] = grid
        bias = bias and reshaped(rewriter, bias, (n,))
        out = rewriter.emit(
            ir.scaled_linear, x, weight, grids.pop("weight_scales"), bias, None, dtype=dtype(node),
            weight_type=formula.values.kind, weight_zero=formula.zero, **grids,
        )  # fmt: skip
        return {node: out}


def _matrix_of(
    rewriter: Rewriter, read: Read, covers: tuple[int, int], within: tuple[int, int]
) -> Node | None:
    """The source of `read` as a matrix over outputs and inputs, if it is one either way round.

    An element `covers` so many of each, and the next one that it covers starts `within` bits on.
    """
    axes, bits = read.places.axes[::-1], 8 * dtype(read.source).itemsize
    rows, columns = (len(axis) // size for axis, size in zip(axes, covers, strict=True))
    if read.places.first or rows * columns != value(read.source).numel():
        return None
    if within[0] and dtype(read.source) != torch.int32:
        return None
    places = [divmod(np.arange(len(axis)), size) for axis, size in zip(axes, covers, strict=True)]
    for by_rows in (True, False):
        strides = (columns * bits, bits) if by_rows else (bits, rows * bits)
        wanted = [a * s + b * w for (a, b), s, w in zip(places, strides, within, strict=True)]
        if all(map(np.array_equal, axes, wanted)):
            if by_rows:
                return reshaped(rewriter, read.source, (rows, columns))
            return transposed(rewriter, reshaped(rewriter, read.source, (columns, rows)))
    return None
