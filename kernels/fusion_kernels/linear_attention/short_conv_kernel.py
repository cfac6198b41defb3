"""The kernel behind `short_conv`."""

import triton.language as tl
from triton.experimental.gluon import language as gl

from fusion_kernels.linear_attention.requests import COUNTS, locate
from fusion_kernels.runtime.device_functions import load, start_successor, store, wait_for_inputs
from fusion_kernels.runtime.layouts import jit, lanes


@jit(do_not_specialize=COUNTS)
def short_conv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    accepted: tl.tensor,
    x_strides: tl.tuple,
    weight_strides: tl.tuple,
    bias_stride: tl.tensor,
    state_strides: tl.tuple,
    index_strides: tl.tuple,
    requests: tl.tensor,
    tokens: tl.tensor,
    slot_count: tl.tensor,
    first_slot: tl.tensor,
    depth: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SILU: tl.constexpr,
    SETTLED: tl.constexpr,
    PER_THREAD: tl.constexpr,
    THREADS: tl.constexpr,
    WARPS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes some channels of one request. The state is [slots, CHANNELS, COLUMNS].

    One thread has all the columns of a channel, so it can move them without a barrier.
    """
    LAYOUT: tl.constexpr = gl.BlockedLayout([PER_THREAD, 1], [THREADS, 1], [WARPS, 1], [0, 1])
    BLOCK_CHANNELS: tl.constexpr = PER_THREAD * THREADS * WARPS
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS
    request = (tl.program_id(0) // BLOCKS).to(tl.int64)
    channel = lanes(BLOCK_CHANNELS, gl.SliceLayout(1, LAYOUT))[:, None]
    channel += tl.program_id(0) % BLOCKS * BLOCK_CHANNELS
    live, channel = channel < CHANNELS, channel.to(tl.int64)
    tap = lanes(BLOCK_WIDTH, gl.SliceLayout(0, LAYOUT)).to(tl.int64)[None, :]
    column = lanes(BLOCK_COLUMNS, gl.SliceLayout(0, LAYOUT)).to(tl.int64)[None, :]
    start_successor(PDL)
    wait_for_inputs(PDL and not SETTLED)
    start, count, position, source, resumes, is_real = locate(
        request, slots, query_starts, lengths, accepted, index_strides, requests, tokens,
        slot_count, first_slot, depth,
    )  # fmt: skip
    out += channel
    if accepted is not None:
        is_real &= count <= depth
    if not is_real:
        wait_for_inputs(PDL and SETTLED)
        for index in range(count):
            tl.store(out + (start + index) * CHANNELS, 0.0, live)
        return

    # The state's inputs end before column `end`, and it is left with the last `stored` ones.
    if accepted is None:
        end, stored = COLUMNS, COLUMNS
    else:
        end, stored = position + (WIDTH - 1), count + (WIDTH - 2)
    state += source * state_strides[0] + channel * state_strides[1]
    present = state + tl.cast(end, tl.int64) * state_strides[2]
    x += start * x_strides[0] + channel * x_strides[1]
    in_taps, in_state = live & (tap < WIDTH), live & (column < stored)
    taps = load(weight + channel * weight_strides[0] + tap * weight_strides[1], in_taps)
    if bias is not None:
        shift = load(bias + channel * bias_stride, live)
    # Inputs at times from 0 on are in x, and earlier ones behind `present`.
    newest, times = column + count - stored, tap - (WIDTH - 1)
    latest = load(present + newest * state_strides[2], in_state & (newest < 0) & resumes)
    window = load(present + times * state_strides[2], in_taps & (times < 0) & resumes)
    wait_for_inputs(PDL and SETTLED)
    latest = tl.where(newest < 0, latest, load(x + newest * x_strides[0], in_state & (newest >= 0)))
    for index in range(count):
        window = tl.where(times < 0, window, load(x + times * x_strides[0], in_taps & (times >= 0)))
        result = tl.sum(window * taps, 1)[:, None]
        if bias is not None:
            result += shift
        if SILU:
            result *= tl.sigmoid(result)
        store(out + (start + index) * CHANNELS, result, live)
        times += 1
        goes_on = resumes & (index + 1 < count)
        window = load(present + times * state_strides[2], in_taps & (times < 0) & goes_on)
    store(state + column * state_strides[2], latest, in_state)
