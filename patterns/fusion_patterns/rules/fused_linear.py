"""(add and) RMSNorm, then linear layers, then a gate or a residual add  ->  fusion.fused_linear"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, map_arg

from fusion_kernels.linear.config import (
    CUBLAS,
    MAX_TOKENS,
    TOKEN_BUCKETS,
    Problem,
    bucket,
)
from fusion_kernels.linear.fused_linear import FusedLinear
from fusion_kernels.runtime.op import FLOATS
from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import permuted
from fusion_patterns.graph.layout import PERMUTE, permutation
from fusion_patterns.graph.nodes import (
    aten,
    dtype,
    is_call,
    operand,
    same_shape,
    shape,
    static,
    value,
    width,
)
from fusion_patterns.idioms.linear_layers import Linear, LinearPattern, as_bias, with_later_bias

PRODUCTS = (aten.mm.default, aten.addmm.default, ir.matmul)


class _Storage(NamedTuple):
    is_transposed: bool
    """Whether the product reads the transpose of `Linear.weight`, as `F.linear` does."""
    input_stride: int | None


class FusedLinearPattern(LinearPattern):
    name = "fused_linear"
    anchors = PRODUCTS

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(size) for size in ((3, 16), 16, (8, 16), (8, 16))]

    def pattern(self, x: Tensor, weight: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        x = F.rms_norm(x, weight.shape, weight, 1e-6)
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    def read(self, node: Node) -> Linear | None:
        return _read_in_any_storage(node)

    def emit(self, rewriter: Rewriter, group: list[Linear], options: dict[str, Any]) -> Node:
        if not group[0].kind.is_transposed:
            options["weights"] = [permuted(rewriter, each, [1, 0]) for each in options["weights"]]
        return rewriter.emit_op(FusedLinear, **options)

    def unprofitable(self, node: Node, target: Target) -> str | None:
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
        configs = [call.config_for(replace(problem, tokens=size), target.card) for size in buckets]
        if not target.may_be_at_most(tokens, MAX_TOKENS):
            return f"above {MAX_TOKENS} tokens cuBLAS is as fast"
        if all(config == CUBLAS for config in configs):
            return f"no kernel is known to beat cuBLAS at this token count on {n} x {k} weights"
        return None


def read_linear(node: Node) -> Linear | None:
    """A layer whose weight is `[outputs, inputs]`, with dense rows."""
    if (linear := _read_in_any_storage(node)) and linear.kind != _Storage(True, 1):
        raise Refusal("the weight is stored as [inputs, outputs]")
    return linear


def _read_in_any_storage(node: Node) -> Linear | None:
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
