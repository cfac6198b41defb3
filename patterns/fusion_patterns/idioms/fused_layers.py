"""Terms for a linear op that a rule has emitted, and for what its epilogue can take."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.linear.fused_linear import FusedLinear
from fusion_kernels.linear.quant_matmul import QuantMatmul
from fusion_patterns.engine.matching import NAMES, op_term
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.graph.arithmetic import is_plain_add, split_scale
from fusion_patterns.graph.layout import same_rows
from fusion_patterns.graph.nodes import (
    DIV,
    MUL,
    is_call,
    is_tensor,
    named_arguments,
    narrowed,
    operand,
)
from fusion_patterns.idioms.linear_layers import fills


def _read_layer(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    if (
        is_call(op := operand(node), FusedLinear.overload, QuantMatmul.overload)
        and operand(node, 1) == 0
    ):
        given = named_arguments(op)
        if not rewriter.is_provisional(op):  # Its own reason is all that the report needs.
            first = {"weight": given["weights"][0], "scales": given.get("weight_scales", [None])[0]}
            yield {"x": given["x"], **first, NAMES: {"op": op}}


@op_term([operator.getitem], _read_layer)
def fused_layer(x: Tensor, weight: Tensor, scales: Tensor | None = None) -> Tensor:
    """The first result of a linear op that pays. The match gets the op's node, as `op`."""
    return F.linear(x, weight if scales is None else weight.to(x.dtype) * scales)


def _read_layer_on_sum(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    for layer in _read_layer(rewriter, node):
        terms, add = [layer["x"], named_arguments(operand(node))["x_residual"]], None
        if terms[1] is None:
            add = same_rows(layer["x"])
            if not is_plain_add(add) or not all(is_tensor(x) and fills(x, add) for x in add.args):
                return
            terms = list(add.args)
        for x, residual in (terms, terms[::-1]):
            yield layer | {"x": x, "residual": residual, NAMES: layer[NAMES] | {"add": add}}


@op_term([operator.getitem], _read_layer_on_sum)
def fused_layer_on_sum(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    """The same, on a sum. The match also gets `add`: its node, unless the op has taken it."""
    return F.linear(x + residual, weight)


def _read_scaled(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    x, factor = split_scale(node)
    if x is not node and math.isfinite(factor):
        yield {"x": x, NAMES: {"factor": factor, "result": narrowed(node)}}


@op_term([*MUL, *DIV], _read_scaled)
def scaled(x: Tensor) -> Tensor:
    """x times any constant. The match gets that as `factor`, and the product as `result`."""
    return x * 0.25
