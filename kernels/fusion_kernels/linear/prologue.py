"""Prologues that need a sum over the whole row before its first value can be used.

They are LayerNorm, a norm with a bias, and a norm of x before `x_residual` is added. `PROLOGUE` is
`None` in a kernel that has none of them. A row is read once for each such sum, from the cache.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusion_kernels.norm.norm import norm_gain, norm_scale
from fusion_kernels.runtime.device_functions import load, start_successor, store, wait_for_inputs


class Prologue(NamedTuple):
    """`PROLOGUE` in the device functions."""

    centre: bool
    shift_stride: int
    x_eps: float | None
    """Of the norm before the add, which `weight_offset` and `x_gain_stride` belong to as well."""
    weight_offset: float
    x_gain_stride: int


@triton.jit
def load_total(
    x: tl.tensor,
    x_residual: tl.tensor,
    x_gain: tl.tensor,
    strides: tl.tuple,
    k: tl.tensor,
    x_scale: tl.tensor,
    K: tl.constexpr,
    PROLOGUE: tl.constexpr,
) -> tl.tensor:
    """Columns `k` of x after its own norm, plus the residual. `strides` are along the two rows."""
    k = k.to(tl.int64)
    values = load(x + k * strides[0], k < K)
    if PROLOGUE.x_eps is not None:
        values *= x_scale
    if x_gain is not None:
        values *= norm_gain(load(x_gain + k * PROLOGUE.x_gain_stride, k < K), PROLOGUE)
    if x_residual is not None:
        values += load(x_residual + k * strides[1], k < K)
    return tl.where(k < K, values, 0.0)


@triton.jit
def measure_row(
    x: tl.tensor,
    x_residual: tl.tensor,
    x_gain: tl.tensor,
    strides: tl.tuple,
    lanes: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    NORM: tl.constexpr,
    PROLOGUE: tl.constexpr,
) -> tl.tuple:
    """The scale of x's own norm; the total's mean; and with `NORM`, the scale of its norm."""
    BLOCK: tl.constexpr = lanes.numel
    zeros = tl.zeros(lanes.shape, tl.float32)
    x_scale, mean, scale = 1.0, 0.0, 1.0
    if PROLOGUE.x_eps is not None:
        sums = zeros
        for start in tl.static_range(0, K, BLOCK):
            values = load_total(x, None, None, strides, start + lanes, 1.0, K, PROLOGUE)
            sums += values * values
        x_scale = norm_scale(tl.sum(sums), PROLOGUE.x_eps, K)
    if PROLOGUE.centre:
        sums = zeros
        for start in tl.static_range(0, K, BLOCK):
            sums += load_total(x, x_residual, x_gain, strides, start + lanes, x_scale, K, PROLOGUE)
        mean = tl.sum(sums) / K
    if NORM is not None:
        sums = zeros
        for start in tl.static_range(0, K, BLOCK):
            k = start + lanes
            values = load_total(x, x_residual, x_gain, strides, k, x_scale, K, PROLOGUE) - mean
            sums += tl.where(k < K, values * values, 0.0)
        scale = norm_scale(tl.sum(sums), eps, K)
    return x_scale, mean, scale


@triton.jit
def normalised(
    totals: tl.tensor,
    gains: tl.tensor,
    shift: tl.tensor,
    k: tl.tensor,
    measured: tl.tuple,
    K: tl.constexpr,
    GAINED: tl.constexpr,
    NORM: tl.constexpr,
    PROLOGUE: tl.constexpr,
) -> tl.tensor:
    """Columns `k` of the layers' input, with zeros past the row's end."""
    if NORM is not None:
        totals = (totals - measured[1]) * measured[2]
    if GAINED:
        totals *= norm_gain(gains, NORM)
    if shift is not None:
        totals += load(shift + k.to(tl.int64) * PROLOGUE.shift_stride, k < K)
    return tl.where(k < K, totals, 0.0)


@triton.jit
def prologue_kernel(
    x: tl.tensor,
    x_residual: tl.tensor,
    x_gain: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    x_strides: tl.tuple,
    x_residual_strides: tl.tuple,
    gain_stride: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NORM: tl.constexpr,
    PROLOGUE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Program `i` writes row `i` of `total` and of `out`, either of which may be `None`."""
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    x += token * x_strides[0]
    if x_residual is not None:
        x_residual += token * x_residual_strides[0]
    strides = x_strides[1], x_residual_strides[1]
    start_successor(PDL)
    wait_for_inputs(PDL)

    measured = measure_row(x, x_residual, x_gain, strides, lanes, eps, K, NORM, PROLOGUE)
    for start in range(0, K, BLOCK_K):
        k = start + lanes
        values = load_total(x, x_residual, x_gain, strides, k, measured[0], K, PROLOGUE)
        if total is not None:
            store(total + token * K + k, values, k < K)
        if out is not None:
            gains = values if gain is None else load(gain + k.to(tl.int64) * gain_stride, k < K)
            values = normalised(
                values, gains, shift, k, measured, K, gain is not None, NORM, PROLOGUE
            )
            store(out + token * K + k, values, k < K)
