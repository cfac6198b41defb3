"""total = x + residual; rms_norm(total)  ->  fusion.add_rms_norm"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.norm.add_rms_norm import AddRmsNorm
from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.arithmetic import is_plain_add
from fusion_patterns.graph.layout import consumers, same_rows
from fusion_patterns.graph.nodes import (
    dtype,
    is_float_cast,
    is_tensor,
    operand,
    same_size,
    shape,
    unwidened,
    value,
)


class AddRMSNormFusionPattern(Step):
    name = "add_rms_norm"
    anchors = (ir.rms_norm,)

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)]

    def pattern(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return F.rms_norm(total, weight.shape, weight, 1e-6), total

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        add = same_rows(operand(node))
        if not is_plain_add(add) or not all(map(is_tensor, add.args)):
            return None
        terms, totals = [operand(add), operand(add, 1)], [add]
        if not all(same_size(value(term).numel(), value(add).numel()) for term in terms):
            raise Refusal("the add before the norm broadcasts")
        # A sum that is taken in float32 and kept in the inputs' dtype is what the op computes.
        narrow = [unwidened(term) for term in terms]
        kept = torch.promote_types(dtype(narrow[0]), dtype(narrow[1]))
        readers = [reader for reader in consumers(add) if reader is not node]
        if kept == dtype(add):
            terms = narrow
        elif all(is_float_cast(r) and dtype(r) == kept and operand(r) is add for r in readers):
            terms, totals = narrow, readers

        options = {key: node.kwargs[key] for key in ("weight", "bias", "eps", "weight_offset")}
        x, residual = (reshaped(rewriter, term, shape(add)) for term in terms)
        fused = rewriter.emit_op(
            AddRmsNorm, x=x, residual=residual, out_dtype=dtype(node), **options
        )
        normed = reshaped(rewriter, rewriter.item(fused, 0), shape(node))
        return {node: normed, **dict.fromkeys(totals, rewriter.item(fused, 1))}

    def unprofitable(self, node: Node, target: Target) -> str | None:
        return target.loses("add_rms_norm", Baseline.INDUCTOR)
