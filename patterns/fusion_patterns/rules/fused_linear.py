"""(add and) RMSNorm, then linear layers, then a gate or a residual add  ->  fusion.fused_linear"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, map_arg

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.linear.config import (
    CUBLAS,
    TOKEN_BUCKETS,
    LinearSizes,
    bucket,
)
from fusion_kernels.linear.fused_linear import FusedLinear
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import permuted
from fusion_patterns.graph.nodes import (
    static,
    value,
)
from fusion_patterns.idioms.linear_layers import (
    PRODUCTS,
    Linear,
    LinearPattern,
    read_in_any_storage,
)


class FusedLinearPattern(LinearPattern):
    name = "fused_linear"
    anchors = PRODUCTS

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(size) for size in ((3, 16), 16, (8, 16), (8, 16))]

    def pattern(self, x: Tensor, weight: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        x = F.rms_norm(x, weight.shape, weight, 1e-6)
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    def read(self, node: Node) -> Linear | None:
        return read_in_any_storage(node)

    def emit(self, rewriter: Rewriter, group: list[Linear], options: dict[str, Any]) -> Node:
        if not group[0].kind.is_transposed:
            options["weights"] = [permuted(rewriter, each, [1, 0]) for each in options["weights"]]
        return rewriter.emit_op(FusedLinear, **options)

    def unprofitable(self, node: Node, target: Target) -> str | None:
        args, kwargs = map_arg((node.args, node.kwargs), value)
        call = FusedLinear.bind(*args, **kwargs)
        (tokens, k), n = call.x.shape, sum(call.widths)
        sizes = LinearSizes(0, int(n), int(k), call.gate is not None, call.norm)
        if static(tokens) is not None:
            buckets = [bucket(int(tokens))]
        elif target.token_range is None:  # Dynamo gives a single token a graph of its own.
            buckets = list(TOKEN_BUCKETS[1:])
        else:
            buckets = list(TOKEN_BUCKETS)
        configs = [call.config_for(replace(sizes, tokens=size), target.card) for size in buckets]
        return target.loses(
            "fused_linear", Baseline.CUBLAS, tokens, dtype=call.dtype, widths=(int(n), int(k)),
            has_kernel=any(config != CUBLAS for config in configs),
        )  # fmt: skip
