"""The (add and) RMSNorm in front of a node, for the rules that take it in."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from fusion_kernels.norm.add_rms_norm import AddRmsNorm
from fusion_patterns import ir
from fusion_patterns.engine.matching import op_term
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.nodes import is_call, operand, outputs_of


@dataclass
class Norm:
    x: Node
    residual: Node | None
    weight: Node | None
    bias: Node | None
    eps: float
    weight_offset: float
    total: Node | None
    """`x + residual`, if anything else reads it."""

    @classmethod
    def of(cls, arguments: dict[str, Any], total: Node | None) -> "Norm":
        names = ("x", "residual", "weight", "bias", "eps", "weight_offset")
        return cls(**{name: arguments[name] for name in names}, total=total)

    @classmethod
    def read(cls, normed: Node) -> "Norm":
        """The norm at a node that `add_norm` has matched."""
        if normed.target is ir.rms_norm:
            return cls.of({**normed.kwargs, "x": operand(normed), "residual": None}, None)
        op = operand(normed)
        return cls.of(vars(AddRmsNorm.bind(*op.args, **op.kwargs)), outputs_of(op).get(1))

    def inputs(self, rewriter: Rewriter, sizes: Sequence[Any]) -> tuple[Node, Node | None]:
        residual = self.residual and reshaped(rewriter, self.residual, sizes)
        return reshaped(rewriter, self.x, sizes), residual

    def as_prologue(self, rewriter: Rewriter, sizes: Sequence[Any]) -> dict[str, Any]:
        """The arguments of a linear op that starts with this norm."""
        x, residual = self.inputs(rewriter, sizes)
        return {
            "x": x,
            "x_residual": residual,
            "norm": True,
            "norm_weight": self.weight,
            "eps": self.eps,
            "weight_offset": self.weight_offset,
        }


def _read(rewriter: Rewriter, node: Node) -> list[dict[str, Any]]:
    is_fused = is_call(operand(node), AddRmsNorm.overload) and node.args[1:] == (0,)
    return [vars(Norm.read(node))] if is_fused or node.target is ir.rms_norm else []


@op_term([ir.rms_norm, operator.getitem], _read)
def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None = None
) -> Tensor:
    """An RMSNorm with any epsilon and weight offset. It has a residual if it is `add_rms_norm`."""
    total = x if residual is None else x + residual
    return ir.rms_norm(total, weight=weight, bias=bias, eps=1e-6, weight_offset=0.0, dtype=x.dtype)
