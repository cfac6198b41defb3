"""`fusion.short_conv`: a causal convolution of each channel, whose earlier inputs are a state."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_kernels.linear_attention.requests import OPTIONS, Stateful
from fusion_kernels.runtime.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.runtime.op import Empty, register, require, require_float, require_vector, widen

MAX_COLUMNS = 32
_WARPS = 4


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
        # Gluon is experimental, so the other kernels must import without it.
        from fusion_kernels.linear_attention.short_conv_kernel import short_conv_kernel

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
