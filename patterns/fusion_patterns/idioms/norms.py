"""The (add and) RMSNorm in front of a node, for the rules that take it in."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusion_kernels.norm.add_rms_norm import AddRmsNorm
from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import same_rows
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


def norm_behind(node: Node) -> Norm | None:
    """The norm whose rows `node` holds."""
    source = same_rows(node)
    if is_call(source, ir.rms_norm):
        return Norm.of({**source.kwargs, "x": operand(source), "residual": None}, None)
    if is_call(source, operator.getitem) and is_call(op := operand(source), AddRmsNorm.overload):
        arguments = vars(AddRmsNorm.bind(*op.args, **op.kwargs))
        return Norm.of(arguments, outputs_of(op).get(1)) if operand(source, 1) == 0 else None
    return None
