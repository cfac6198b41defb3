"""`fusion.attention_quant`: `attention`, with its heads side by side and quantised."""

from dataclasses import dataclass, fields
from typing import Any

import torch

from fusion_kernels.attention.config import AttentionConfig
from fusion_kernels.attention.dense import SCHEMA, Attention
from fusion_kernels.quant.ops import RESULT_SCHEMA, QuantisedResult
from fusion_kernels.runtime.launch import Plan
from fusion_kernels.runtime.op import FP8, Empty, register, require


@register
@dataclass
class AttentionQuant(QuantisedResult, Attention):
    """Returns [batch, queries, heads * v_dim] in 8 bits, and its scales."""

    schema = f"attention_quant({SCHEMA}, {RESULT_SCHEMA}) -> (Tensor, Tensor)"

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.q.shape[:2], self.q.shape[2] * self.v.shape[3]

    def check(self) -> None:
        super().check()
        self.check_result(self.shape)
        in_head = self.group and self.v.shape[3] % self.group == 0 and self.scale_ub is None
        message = "attention's epilogue takes a static scale, or unbounded groups within a head"
        require(self.static_scale is not None or in_head, message)

    def outputs(self, empty: Empty) -> Any:
        return self.empty_result(empty, self.shape)

    def reference(self) -> Any:
        return self.result(super().reference().flatten(2))

    def launch(self, plan: Plan, config: AttentionConfig | None = None) -> Any:
        if config is None and self.library_kernel(plan.card):
            plain = Attention(**{each.name: getattr(self, each.name) for each in fields(Attention)})
            x = plan.call(lambda out: out.flatten(2), plain.launch(plan))
            return self.launch_rows(plan, x, self.shape, torch.float32, None)
        out, scales = self.outputs(plan.empty)
        (row, group), v_dim = self.scale_strides(scales), self.v.shape[3]
        head = v_dim // self.group * group if self.group else 0
        self.launch_into(
            plan, config, out, out_strides=(*out.stride()[:2], v_dim, 1),
            static_scale=self.static_scale, out_scales=scales,
            out_scale_strides=(row * out.shape[1], row, head, group),
            SCHEME=self.constants(self.dtype or FP8, self.q.dtype, plan.card),
        )  # fmt: skip
        return out, scales
