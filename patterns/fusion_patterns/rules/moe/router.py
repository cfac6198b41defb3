"""(add and) RMSNorm, then the linear layer that feeds a router  ->  fusion.router_linear

The experts read the norm's result too, which keeps it out of `fused_linear`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.moe.route import MoeRoute
from fusion_kernels.moe.router_linear import RouterLinear
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import consumers, same_rows
from fusion_patterns.graph.nodes import ADD, CAST, dtype, is_call, operand, shape, unwidened
from fusion_patterns.idioms.linear_layers import PRODUCTS, read_linear
from fusion_patterns.idioms.norms import norm_behind


class RouterLinearPattern(Step):
    name = "moe"
    anchors = PRODUCTS
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 16), torch.randn(16), torch.randn(8, 16)]

    def pattern(self, x: Tensor, gain: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        x = F.rms_norm(x, gain.shape, gain, 1e-6)
        return x, *F.linear(x, weight).softmax(-1).topk(2)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        if not any(is_call(each, MoeRoute.overload) for each in consumers(node, (CAST, *ADD))):
            return None
        if (linear := read_linear(node)) is None or linear.residual:
            return None
        x, weight, rows = unwidened(linear.x), unwidened(linear.weight), list[Node | None]()
        options: dict[str, Any] = {"x": x}
        if (norm := norm_behind(x)) is not None and norm.bias is None:
            inputs = filter(None, (norm.x, norm.residual))
            if all(dtype(each) == dtype(x) for each in inputs):
                options, rows = norm.as_prologue(rewriter, shape(x)), [same_rows(x), norm.total]
        read_early = filter(None, (weight, options.get("norm_weight")))
        fused = rewriter.emit_op(
            RouterLinear, weight=weight, bias=linear.bias and unwidened(linear.bias),
            out_dtype=dtype(node), constant_weights=all(map(rewriter.is_constant, read_early)),
            **options,
        )  # fmt: skip
        return {
            old: reshaped(rewriter, rewriter.item(fused, index), shape(old))
            for index, old in enumerate([linear.out, *rows])
            if old is not None
        }

    def unprofitable(self, node: Node, target: Target) -> str | None:
        return target.loses("router_linear", Baseline.CUBLAS, shape(operand(node))[0])
