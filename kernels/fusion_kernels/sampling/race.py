"""The draw, as a race: the token with the largest weight / waiting time wins."""

import triton
import triton.language as tl

from fusion_kernels.runtime.device_functions import (
    INTERPRETED,
    exact_float,
    order_of,
    start_successor,
    wait_for_inputs,
)

UNDRAWABLE = tl.constexpr("cannot sample: a row of scores has NaN, +inf or only -inf")
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def setting(values: tl.tensor, place: tl.tensor) -> tl.tensor:
    return tl.load(values + place).to(tl.float32)


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * 0x45D9F3B
    word = (word ^ (word >> 16)) * 0x45D9F3B
    return word ^ (word >> 16)


@triton.jit
def speeds(
    weights: tl.tensor,
    tokens: tl.tensor,
    live: tl.tensor,
    row: tl.tensor,
    noise: tl.tensor,
    seeds: tl.tensor,
    step: tl.tensor,
    min_p: tl.tensor,
    strides: tl.tuple,
    setting_strides: tl.tuple,
) -> tl.tensor:
    """Weights over waiting times, after min-p. The strides are those of `block_kernel`."""
    if min_p is not None:
        lowest = tl.minimum(setting(min_p, row * setting_strides[3]), 1.0)
        weights = tl.where(weights < lowest, 0.0, weights)
    if noise is None:
        now = 0 if step is None else tl.load(step)
        first = _mix((tl.load(seeds + row * strides[4]) + now).to(tl.uint32))
        second = _mix((tl.load(seeds + row * strides[4] + strides[5]) + now).to(tl.uint32))
        bits = _mix(_mix(tokens.to(tl.uint32) + first) ^ second)
        u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))  # 1 - u would round a small u away.
        times = tl.where(u < 1 / 32, series, -tl.log(1 - u))
    else:
        times = exact_float(tl.load(noise + row * strides[2] + tokens * strides[3], live, 1.0))
    return tl.where(live, weights / times, -INFINITY)


@triton.jit
def leader(values: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The largest value in a high word, less the first token that has it."""
    return tl.max((order_of(values).to(tl.int64) << 32) - tokens)


@triton.jit
def winner_kernel(
    leaders: tl.tensor,
    valid: tl.tensor,
    tokens: tl.tensor,
    COUNT: tl.constexpr,
    CHECK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one row's `COUNT` leaders."""
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(COUNT))
    start_successor(PDL)
    wait_for_inputs(PDL)
    is_valid = tl.load(valid + row)
    winner = tl.max(tl.load(leaders + row * COUNT + tl.minimum(places, COUNT - 1)))
    tl.store(tokens + row, tl.where(is_valid, (-winner).to(tl.int32), 0))
    if CHECK:
        if INTERPRETED:  # It skips `device_assert`.
            assert is_valid, UNDRAWABLE.value
        else:
            tl.device_assert(is_valid, UNDRAWABLE)
