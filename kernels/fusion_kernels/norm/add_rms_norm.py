"""`fusion.add_rms_norm`, a residual add and RMSNorm in one pass over memory, and `rms_norm`."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.norm.norm import Norm, norm_gain, norm_scale
from fusion_kernels.runtime import rows
from fusion_kernels.runtime.device_functions import (
    load,
    row_offsets,
    start_successor,
    store,
    wait_for_inputs,
)
from fusion_kernels.runtime.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.runtime.op import (
    Empty,
    Op,
    register,
    require,
    require_float,
    require_vector,
    widen,
)
from fusion_kernels.runtime.rows import RowConfig


@register
@dataclass
class AddRmsNorm(Op):
    """Returns `(rms_norm(x + residual) * (weight + weight_offset) + bias, x + residual)`."""

    schema = (
        "add_rms_norm(Tensor x, Tensor residual, Tensor? weight=None, float eps=1e-06, "
        "float weight_offset=0.0, Tensor? bias=None, ScalarType? out_dtype=None) "
        "-> (Tensor, Tensor)"
    )

    x: Tensor
    residual: Tensor
    weight: Tensor | None
    eps: float
    weight_offset: float
    bias: Tensor | None
    out_dtype: torch.dtype | None

    @property
    def normaliser(self) -> Norm:
        return Norm(self.weight, self.eps, self.weight_offset, self.bias)

    def check(self) -> None:
        x, residual = self.x, self.residual
        require_float(x=x, residual=residual, out_dtype=self.out_dtype)
        require(1 <= x.dim() <= rows.MAX_RANK, "x must have 1 to 4 dimensions, not {}", x.dim())
        require(x.shape == residual.shape, "x is {} but residual is {}", x.shape, residual.shape)
        require_vector(x.shape[-1], weight=self.weight, bias=self.bias)

    def outputs(self, empty: Empty) -> tuple[Tensor, Tensor]:
        dtype = torch.promote_types(self.x.dtype, self.residual.dtype)
        return empty(self.x.shape, self.out_dtype or dtype), empty(self.x.shape, dtype)

    def reference(self) -> tuple[Tensor, Tensor]:
        dtype = torch.promote_types(self.x.dtype, self.residual.dtype)
        total = widen(self.x) + widen(self.residual)
        return self.normaliser.reference(total).to(self.out_dtype or dtype), total.to(dtype)

    def launch(self, plan: Plan) -> tuple[Tensor, Tensor]:
        out, total = self.outputs(plan.empty)
        launch_norm(plan, self.x, self.residual, self.normaliser, out, total)
        return out, total


@register
@dataclass
class RmsNorm(Op):
    schema = "rms_norm(Tensor x, Tensor? weight=None, float eps=1e-06) -> Tensor"

    x: Tensor
    weight: Tensor | None
    eps: float

    def check(self) -> None:
        AddRmsNorm.bind(self.x, self.x, self.weight).check()

    def outputs(self, empty: Empty) -> Tensor:
        return empty(self.x.shape, self.x.dtype)

    def reference(self) -> Tensor:
        return Norm(self.weight, self.eps).reference(self.x).to(self.x.dtype)

    def launch(self, plan: Plan) -> Tensor:
        out = self.outputs(plan.empty)
        launch_norm(plan, self.x, None, Norm(self.weight, self.eps), out, None)
        return out


def norm_config(count: int, width: int) -> RowConfig:
    block = min(next_power_of_2(width), 16384)
    if count <= 256:  # Too few rows to fill the card: more threads shorten each one.
        return RowConfig(1, block, min(max(block // 256, 1), 16))
    block_rows = max(1024 // block, 1)
    return RowConfig(block_rows, block, min(max(block // 512, 4), 16))


def launch_norm(
    plan: Plan, x: Tensor, residual: Tensor | None, norm: Norm, out: Tensor, total: Tensor | None
) -> None:
    """Normalise `x`, or `x + residual`, into `out`; the sum goes to `total`."""
    if x.numel() == 0:
        return
    width = x.shape[-1]
    count = x.numel() // width
    config = norm_config(count, width)
    sizes, (x_strides, residual_strides) = rows.flatten([x, x if residual is None else residual])
    plan.kernel(
        add_rms_norm_kernel,
        cdiv(count, config.block_rows),
        x=x,
        residual=residual,
        weight=norm.weight,
        bias=norm.bias,
        out=out,
        total=total,
        count=count,
        sizes=sizes,
        x_strides=x_strides,
        residual_strides=residual_strides,
        vector_strides=norm.vector_strides,
        **norm.arguments(),
        WIDTH=width,
        BLOCK_ROWS=config.block_rows,
        BLOCK_WIDTH=config.block_width,
        num_warps=config.num_warps,
    )


@triton.jit
def _load_sum(
    x: tl.tensor,
    residual: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    sizes: tl.tuple,
    x_strides: tl.tuple,
    residual_strides: tl.tuple,
) -> tl.tensor:
    column = column.to(tl.int64)
    values = load(x + row_offsets(row, sizes, x_strides) + column * x_strides[3], mask)
    if residual is not None:
        start = residual + row_offsets(row, sizes, residual_strides)
        values += load(start + column * residual_strides[3], mask)
    return values


@triton.jit(do_not_specialize=["count"])
def add_rms_norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    count: tl.tensor,
    sizes: tl.tuple,
    x_strides: tl.tuple,
    residual_strides: tl.tuple,
    vector_strides: tl.tuple,
    eps: tl.tensor,
    NORM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes `BLOCK_ROWS` rows. A row wider than `BLOCK_WIDTH` is read twice."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    lanes = tl.arange(0, BLOCK_WIDTH)[None, :]
    start_successor(PDL)
    wait_for_inputs(PDL)

    squares = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    if WIDTH > BLOCK_WIDTH:
        for start in range(0, WIDTH, BLOCK_WIDTH):
            mask = (row < count) & (start + lanes < WIDTH)
            part = _load_sum(
                x, residual, row, start + lanes, mask, sizes, x_strides, residual_strides
            )
            squares += tl.sum(part * part, 1, keep_dims=True)

    for start in range(0, WIDTH, BLOCK_WIDTH):
        column = start + lanes
        mask = (row < count) & (column < WIDTH)
        values = _load_sum(x, residual, row, column, mask, sizes, x_strides, residual_strides)
        if weight is not None:
            gain = norm_gain(load(weight + column * vector_strides[0], column < WIDTH), NORM)
        if total is not None:
            store(total + row * WIDTH + column, values, mask)
        if WIDTH <= BLOCK_WIDTH:
            squares = tl.sum(values * values, 1, keep_dims=True)
        values *= norm_scale(squares, eps, WIDTH)
        if weight is not None:
            values *= gain
        if bias is not None:
            values += load(bias + column * vector_strides[1], column < WIDTH)
        store(out + row * WIDTH + column, values, mask)
