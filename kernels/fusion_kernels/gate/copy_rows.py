"""`fusion.copy_rows`: a contiguous copy whose launch overlaps with its neighbours'."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusion_kernels.gate.gated_activation import launch_gate
from fusion_kernels.runtime.launch import Plan
from fusion_kernels.runtime.op import Empty, Op, register, require, require_float
from fusion_kernels.runtime.rows import MAX_RANK


@register
@dataclass
class CopyRows(Op):
    schema = "copy_rows(Tensor x) -> Tensor"

    x: Tensor

    def check(self) -> None:
        require_float(x=self.x)
        rank = self.x.dim()
        require(1 <= rank <= MAX_RANK, "x must have 1 to 4 dimensions, not {}", rank)

    def outputs(self, empty: Empty) -> Tensor:
        return empty(self.x.shape, self.x.dtype)

    def reference(self) -> Tensor:
        return self.x.clone(memory_format=torch.contiguous_format)

    def launch(self, plan: Plan) -> Tensor:
        out = self.outputs(plan.empty)
        launch_gate(plan, self.x, self.x, None, out)
        return out
