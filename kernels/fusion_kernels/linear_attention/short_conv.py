"""`fusion.short_conv`: a causal convolution of each channel, whose earlier inputs are a state."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl

from fusion_kernels.linear_attention.requests import COUNTS, OPTIONS, Stateful, locate
from fusion_kernels.runtime.device_functions import load, start_successor, store, wait_for_inputs
from fusion_kernels.runtime.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.runtime.layouts import jit, lanes
from fusion_kernels.runtime.op import Empty, register, require, require_float, require_vector, widen

MAX_COLUMNS = 32
_WARPS = 4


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


@register
@dataclass
class ShortConv(Stateful):
    """Returns the output, and updates the state in place. `docs/ops.md` describes the arguments."""

    schema = (
        "short_conv(Tensor x, Tensor weight, Tensor(a!) state, Tensor? bias=None, "
        f"bool silu=False, {OPTIONS}) -> Tensor"
    )

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    silu: bool

    @property
    def depth(self) -> int:
        """After how many of a call's tokens the state has room to go on."""
        return self.state.shape[2] - self.weight.shape[1] + 2

    def check(self) -> None:
        x, weight, state = self.x, self.weight, self.state
        require_float(x=x, weight=weight)
        require(x.dim() == 2, "x must be [tokens, channels], not {}", x.shape)
        channels = x.shape[1]
        fits = weight.dim() == 2 and weight.shape[0] == channels and weight.shape[1] >= 2
        require(fits, "the weight must be [{}, 2 or more], not {}", channels, weight.shape)
        require_vector(channels, bias=self.bias)
        least = weight.shape[1] - 1
        fits = state.dim() == 3 and state.shape[1] == channels
        fits = fits and least <= state.shape[2] <= MAX_COLUMNS
        message = "the state must be [slots, {}, {} to {}], not {}"
        require(fits, message, channels, least, MAX_COLUMNS, state.shape)
        self.check_requests(x.shape[0], takes_table=False)

    def outputs(self, empty: Empty) -> Tensor:
        return empty(self.x.shape, self.out_dtype or self.x.dtype)

    def reference(self) -> Tensor:
        out = self.outputs(lambda shape, dtype: self.x.new_zeros(shape, dtype=dtype))
        width, columns = self.weight.shape[1], self.state.shape[2]
        for request in self.real_requests(self.depth):
            rows, count = slice(request.tokens.start, request.tokens.stop), len(request.tokens)
            end, stored = columns, columns
            if self.accepted is not None:
                end, stored = request.position + width - 1, count + width - 2
            if stored > columns:
                continue
            earlier = widen(self.state[request.source, :, :end])
            earlier = earlier if request.resumes else torch.zeros_like(earlier)
            inputs = torch.cat((earlier, widen(self.x[rows]).t()), 1)
            windows = inputs.unfold(1, width, 1)[:, -count:]
            result = (windows * widen(self.weight)[:, None]).sum(-1).t()
            result = result if self.bias is None else result + widen(self.bias)
            out[rows] = F.silu(result) if self.silu else result
            self.state[request.source, :, :stored] = inputs[:, -stored:]
        return out

    def launch(self, plan: Plan, per_thread: int | None = None) -> Tensor:
        out, (tokens, channels) = self.outputs(plan.empty), self.x.shape
        threads = plan.card.warp_size
        per_thread = per_thread or (2 if self.state.stride(1) == 1 else 1)
        requests, arguments = self.request_arguments(tokens, self.depth)
        plan.kernel(
            short_conv_kernel,
            requests * cdiv(channels, per_thread * threads * _WARPS),
            x=self.x,
            weight=self.weight,
            bias=self.bias,
            state=self.state,
            out=out,
            x_strides=self.x.stride(),
            weight_strides=self.weight.stride(),
            bias_stride=None if self.bias is None else self.bias.stride(0),
            state_strides=self.state.stride(),
            **arguments,
            CHANNELS=channels,
            WIDTH=self.weight.shape[1],
            COLUMNS=self.state.shape[2],
            SILU=self.silu,
            PER_THREAD=per_thread,
            THREADS=threads,
            WARPS=_WARPS,
            BLOCK_WIDTH=next_power_of_2(self.weight.shape[1]),
            BLOCK_COLUMNS=next_power_of_2(self.state.shape[2]),
            num_warps=_WARPS,
            num_stages=1,
        )
        return out
