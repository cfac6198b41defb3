"""`fusion.quantize`, `fusion.norm_quant` and `fusion.activation_quant`."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusion_kernels.gate.gated_activation import GatedActivation
from fusion_kernels.norm.add_rms_norm import AddRmsNorm
from fusion_kernels.norm.norm import Norm
from fusion_kernels.quant.kernel import quantize_kernel, row_config
from fusion_kernels.quant.quantiser import SCHEMA, Scheme, rounded
from fusion_kernels.runtime import rows
from fusion_kernels.runtime.launch import Plan, cdiv
from fusion_kernels.runtime.op import FP8, Empty, Op, register, require, require_float, widen
from fusion_kernels.runtime.rows import RowConfig

RESULT_SCHEMA = f"ScalarType? dtype=None, {SCHEMA}, bool column_major=False, int row_multiple=1"
_NO_PROLOGUE: dict[str, Any] = {
    **dict.fromkeys(("other", "gain", "bias", "total", "eps", "NORM", "GATE")),
    "vector_strides": (1, 1),
    "OTHER_COLUMN": 0,
}


@dataclass
class QuantisedResult(Scheme):
    """The arguments in `RESULT_SCHEMA`: those of an op that returns 8-bit values and scales."""

    dtype: torch.dtype | None
    column_major: bool
    row_multiple: int

    def check_result(self, shape: Any) -> None:
        self.check_scheme(self.dtype or FP8)
        require(1 <= len(shape) <= rows.MAX_RANK, "takes 1 to 4 dimensions, not {}", len(shape))
        require(shape[-1] > 0, "a row without values has no scale")
        fits = self.row_multiple == 1 or (self.column_major and self.row_multiple > 1)
        require(fits, "row_multiple must be 1, or above 1 with column_major")

    def empty_result(self, empty: Empty, shape: Any) -> tuple[Tensor, Tensor]:
        groups, multiple = self.scales_in(shape[-1]), self.row_multiple
        padded = (math.prod(shape[:-1]) + multiple - 1) // multiple * multiple
        scales = (groups, padded) if self.column_major else (*shape[:-1], groups)
        return empty(shape, self.dtype or FP8), empty(scales, torch.float32)

    def result(self, x: Tensor) -> tuple[Tensor, Tensor]:
        steps, scales = self.quantised(x, self.dtype or FP8)
        if self.column_major:
            scales = scales.reshape(-1, scales.shape[-1]).t()
            scales = torch.nn.functional.pad(scales, (0, -scales.shape[1] % self.row_multiple))
        return steps, scales

    def scale_strides(self, scales: Tensor) -> tuple[int, int]:
        """From one row's scales to the next row's, and from one group's to the next."""
        return (1, scales.shape[1]) if self.column_major else (scales.shape[-1], 1)

    def launch_rows(
        self,
        plan: Plan,
        x: Tensor,
        shape: Any,
        source: torch.dtype,
        config: RowConfig | None,
        **prologue: Any,
    ) -> tuple[Tensor, Tensor]:
        out, scales = self.empty_result(plan.empty, shape)
        arguments, width, count = _NO_PROLOGUE | prologue, shape[-1], math.prod(shape[:-1])
        whole_rows = arguments["NORM"] is not None or (self.static_scale is None and not self.group)
        config = config or row_config(count, width, whole_rows)
        across = cdiv(width, config.block_width)
        sizes, strides = rows.flatten([x, x if arguments["other"] is None else arguments["other"]])
        row_stride, group_stride = self.scale_strides(scales)
        plan.kernel(
            quantize_kernel, cdiv(count, config.block_rows) * (1 if whole_rows else across),
            x=x, scale=self.static_scale, scale_ub=self.scale_ub, out=out, scales=scales,
            count=count, group_stride=group_stride, sizes=sizes,
            x_strides=strides[0], other_strides=strides[1],
            SCHEME=self.constants(out.dtype, source, plan.card), SCALE_STRIDE=row_stride,
            WIDTH=width, BLOCK_ROWS=config.block_rows, BLOCK_WIDTH=config.block_width,
            TILES=across if whole_rows else 1, num_warps=config.num_warps, **arguments,
        )  # fmt: skip
        return out, scales


@register
@dataclass
class Quantize(QuantisedResult, Op):
    """Returns x in 8 bits, and its scales."""

    schema = f"quantize(Tensor x, {RESULT_SCHEMA}) -> (Tensor, Tensor)"

    x: Tensor

    def check(self) -> None:
        require_float(x=self.x)
        self.check_result(self.x.shape)

    def outputs(self, empty: Empty) -> tuple[Tensor, Tensor]:
        return self.empty_result(empty, self.x.shape)

    def reference(self) -> tuple[Tensor, Tensor]:
        return self.result(self.x)

    def launch(self, plan: Plan, config: RowConfig | None = None) -> tuple[Tensor, Tensor]:
        return self.launch_rows(plan, self.x, self.x.shape, torch.float32, config)


@register
@dataclass
class NormQuant(QuantisedResult, Op):
    """`add_rms_norm`, then `quantize`. Returns `[q, scales]`, or `[q, scales, x + residual]`."""

    schema = (
        "norm_quant(Tensor x, Tensor? residual=None, Tensor? weight=None, float eps=1e-06, "
        "float weight_offset=0.0, Tensor? bias=None, ScalarType? norm_dtype=None, "
        f"{RESULT_SCHEMA}) -> Tensor[]"
    )

    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    eps: float
    weight_offset: float
    bias: Tensor | None
    norm_dtype: torch.dtype | None

    @property
    def total_dtype(self) -> torch.dtype:
        other = self.x if self.residual is None else self.residual
        return torch.promote_types(self.x.dtype, other.dtype)

    @property
    def normaliser(self) -> Norm:
        return Norm(self.weight, self.eps, self.weight_offset, self.bias)

    def check(self) -> None:
        x, residual = self.x, self.residual
        require_float(x=x, residual=residual, norm_dtype=self.norm_dtype)
        self.check_result(x.shape)
        AddRmsNorm.bind(x, x if residual is None else residual, self.weight, bias=self.bias).check()

    def outputs(self, empty: Empty) -> list[Tensor]:
        return [*self.empty_result(empty, self.x.shape), *self._total(empty)]

    def _total(self, empty: Empty) -> list[Tensor]:
        return [] if self.residual is None else [empty(self.x.shape, self.total_dtype)]

    def reference(self) -> list[Tensor]:
        total = widen(self.x) if self.residual is None else widen(self.x) + widen(self.residual)
        normed = self.normaliser.reference(total)
        results = list(self.result(rounded(normed, self.norm_dtype or self.total_dtype)))
        return results if self.residual is None else [*results, total.to(self.total_dtype)]

    def launch(self, plan: Plan, config: RowConfig | None = None) -> list[Tensor]:
        totals, norm = self._total(plan.empty), self.normaliser
        results = self.launch_rows(
            plan, self.x, self.x.shape, self.norm_dtype or self.total_dtype, config,
            other=self.residual, total=totals[0] if totals else None, gain=norm.weight,
            bias=norm.bias, vector_strides=norm.vector_strides, **norm.arguments(),
        )  # fmt: skip
        return [*results, *totals]


@register
@dataclass
class ActivationQuant(QuantisedResult, Op):
    """`gated_activation`, then `quantize`."""

    schema = (
        'activation_quant(Tensor gate, Tensor? up=None, str activation="silu", float? limit=None, '
        "float alpha=1.0, float up_offset=0.0, ScalarType? gate_dtype=None, "
        f"{RESULT_SCHEMA}) -> (Tensor, Tensor)"
    )

    gate: Tensor
    up: Tensor | None
    activation: str
    limit: float | None
    alpha: float
    up_offset: float
    gate_dtype: torch.dtype | None

    @property
    def unquantised(self) -> GatedActivation:
        function = self.activation, self.limit, self.alpha, self.up_offset
        return GatedActivation(self.gate, self.up, *function, self.gate_dtype)

    def check(self) -> None:
        self.unquantised.check()
        self.check_result(self.unquantised.shape)

    def outputs(self, empty: Empty) -> tuple[Tensor, Tensor]:
        return self.empty_result(empty, self.unquantised.shape)

    def reference(self) -> tuple[Tensor, Tensor]:
        return self.result(self.unquantised.reference())

    def launch(self, plan: Plan, config: RowConfig | None = None) -> tuple[Tensor, Tensor]:
        call = self.unquantised
        return self.launch_rows(
            plan, self.gate, call.shape, call.dtype, config, GATE=call.function,
            other=self.gate if self.up is None else self.up,
            OTHER_COLUMN=call.shape[-1] if self.up is None else 0,
        )  # fmt: skip
