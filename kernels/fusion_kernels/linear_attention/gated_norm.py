"""`fusion.gated_rms_norm`: RMSNorm times a sigmoid or SiLU gate; and `fusion.mean_square`.

Where ranks share a row, `mean_square` comes before their all-reduce, and `gated_rms_norm` takes the
result as its `variance`.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.norm.add_rms_norm import norm_config
from fusion_kernels.norm.norm import Norm, norm_gain, norm_scale
from fusion_kernels.runtime import rows
from fusion_kernels.runtime.device_functions import (
    load,
    row_offsets,
    start_successor,
    store,
    wait_for_inputs,
)
from fusion_kernels.runtime.launch import Plan, cdiv
from fusion_kernels.runtime.op import (
    Empty,
    Op,
    register,
    require,
    require_float,
    require_vector,
    widen,
)

GATES = ("sigmoid", "silu")


@triton.jit
def _opening(gate: tl.tensor, SILU: tl.constexpr) -> tl.tensor:
    return tl.sigmoid(gate) * gate if SILU else tl.sigmoid(gate)


@triton.jit(do_not_specialize=["count"])
def gated_norm_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    variance: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    sizes: tl.tuple,
    x_strides: tl.tuple,
    gate_strides: tl.tuple,
    variance_strides: tl.tuple,
    weight_stride: tl.tensor,
    eps: tl.tensor,
    variance_scale: tl.tensor,
    SILU: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    NORM: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row of x is `GROUPS` parts of `WIDTH`. Without a gate, out is each part's mean square."""
    part = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    row, first, live = part // GROUPS, part % GROUPS * WIDTH, part < count
    lanes = tl.arange(0, BLOCK_WIDTH)[None, :]
    x += row_offsets(row, sizes, x_strides)
    start_successor(PDL)
    wait_for_inputs(PDL)

    mean = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    if variance is not None:
        mean = load(variance + row_offsets(row, sizes, variance_strides), live) * variance_scale
    elif gate is None or WIDTH > BLOCK_WIDTH:
        for start in range(0, WIDTH, BLOCK_WIDTH):
            piece = load(x + (first + start + lanes) * x_strides[3], live & (start + lanes < WIDTH))
            if GATE_FIRST:
                gates = gate + row_offsets(row, sizes, gate_strides)
                gates += (first + start + lanes) * gate_strides[3]
                piece *= _opening(load(gates, live & (start + lanes < WIDTH)), SILU)
            mean += tl.sum(piece * piece, 1, keep_dims=True) / WIDTH

    if gate is None:
        tl.store(out + part, mean, live)
    else:
        gate += row_offsets(row, sizes, gate_strides)
        for start in range(0, WIDTH, BLOCK_WIDTH):
            column, mask = first + start + lanes, live & (start + lanes < WIDTH)
            values = load(x + column * x_strides[3], mask)
            opening = _opening(load(gate + column * gate_strides[3], mask), SILU)
            if GATE_FIRST:
                values, opening = values * opening, 1.0
            if weight is not None:
                opening *= norm_gain(load(weight + column * weight_stride, mask), NORM)
            if variance is None and WIDTH <= BLOCK_WIDTH:
                mean = tl.sum(values * values, 1, keep_dims=True) / WIDTH
            values *= norm_scale(mean, eps, None)
            store(out + row * (GROUPS * WIDTH) + column, values * opening, mask)


def _check_rows(x: Tensor) -> None:
    require_float(x=x)
    require(1 <= x.dim() <= rows.MAX_RANK, "x must have 1 to 4 dimensions, not {}", x.dim())
    require(x.shape[-1] > 0, "x has no columns")


def _launch(plan: Plan, x: Tensor, out: Tensor, width: int, **arguments: Any) -> None:
    count, gate, variance = x.numel() // width, arguments["gate"], arguments["variance"]
    config = norm_config(count, width)
    sizes, strides = rows.flatten([x, *(x if each is None else each for each in (gate, variance))])
    plan.kernel(
        gated_norm_kernel,
        cdiv(count, config.block_rows),
        x=x,
        out=out,
        count=count,
        sizes=sizes,
        x_strides=strides[0],
        gate_strides=strides[1],
        variance_strides=strides[2],
        GROUPS=x.shape[-1] // width,
        WIDTH=width,
        BLOCK_ROWS=config.block_rows,
        BLOCK_WIDTH=config.block_width,
        num_warps=config.num_warps,
        **arguments,
    )


@register
@dataclass
class MeanSquare(Op):
    """Returns the mean of the squares of each row, as float32 [..., 1]."""

    schema = "mean_square(Tensor x) -> Tensor"

    x: Tensor

    def check(self) -> None:
        _check_rows(self.x)

    def outputs(self, empty: Empty) -> Tensor:
        return empty((*self.x.shape[:-1], 1), torch.float32)

    def reference(self) -> Tensor:
        return widen(self.x).square().mean(-1, keepdim=True)

    def launch(self, plan: Plan) -> Tensor:
        out = self.outputs(plan.empty)
        unused = ("gate", "weight", "variance", "weight_stride", "eps", "variance_scale")
        absent = dict.fromkeys((*unused, "SILU", "GATE_FIRST", "NORM"))
        _launch(plan, self.x, out, self.x.shape[-1], **absent)
        return out


@register
@dataclass
class GatedRmsNorm(Op):
    """Returns `rms_norm(x) * (weight + weight_offset) * activation(gate)`.

    With `gate_first`, it is `rms_norm(x * activation(gate)) * (weight + weight_offset)`.
    """

    schema = (
        'gated_rms_norm(Tensor x, Tensor gate, Tensor? weight=None, str activation="sigmoid", '
        "float eps=1e-06, float weight_offset=0.0, int? group=None, Tensor? variance=None, "
        "float variance_scale=1.0, ScalarType? out_dtype=None, bool gate_first=False) -> Tensor"
    )

    x: Tensor
    gate: Tensor
    weight: Tensor | None
    activation: str
    eps: float
    weight_offset: float
    group: int | None
    variance: Tensor | None
    variance_scale: float
    out_dtype: torch.dtype | None
    gate_first: bool

    @property
    def width(self) -> int:
        """Of the columns that are normalised together."""
        return self.x.shape[-1] if self.group is None else self.group

    @property
    def normaliser(self) -> Norm:
        return Norm(self.weight, self.eps, self.weight_offset)

    def check(self) -> None:
        x, gate, variance, name = self.x, self.gate, self.variance, self.activation
        _check_rows(x)
        require_float(gate=gate, variance=variance, out_dtype=self.out_dtype)
        require(x.shape == gate.shape, "x is {} but gate is {}", x.shape, gate.shape)
        require(name in GATES, "activation must be one of {}, not {!r}", GATES, name)
        require_vector(x.shape[-1], weight=self.weight)
        fits = self.width > 0 and x.shape[-1] % self.width == 0
        require(fits, "groups of {} do not divide {} columns", self.group, x.shape[-1])
        if variance is not None:
            require(not self.gate_first, "a given variance is not for a gate that comes first")
            require(self.group is None, "a given variance is for whole rows, not for groups")
            wanted = torch.Size((*x.shape[:-1], 1))
            require(variance.shape == wanted, "variance must be {}, not {}", wanted, variance.shape)

    def outputs(self, empty: Empty) -> Tensor:
        return empty(self.x.shape, self.out_dtype or self.x.dtype)

    def reference(self) -> Tensor:
        x, gate = widen(self.x), widen(self.gate)
        gate = gate.sigmoid() * gate if self.activation == "silu" else gate.sigmoid()
        x = x * gate if self.gate_first else x
        if self.variance is None:
            mean = x.unflatten(-1, (-1, self.width)).square().mean(-1)
        else:
            mean = widen(self.variance) * self.variance_scale
        normed = self.normaliser.scaled(x, mean.repeat_interleave(self.width, -1))
        return (normed if self.gate_first else normed * gate).to(self.out_dtype or self.x.dtype)

    def launch(self, plan: Plan) -> Tensor:
        out = self.outputs(plan.empty)
        _launch(
            plan,
            self.x,
            out,
            self.width,
            gate=self.gate,
            weight=self.weight,
            variance=self.variance,
            weight_stride=self.normaliser.vector_strides[0],
            variance_scale=float(self.variance_scale),
            SILU=self.activation == "silu",
            GATE_FIRST=self.gate_first,
            **self.normaliser.arguments(),
        )
        return out
