"""The canonical ops that idioms are raised to, whatever their spelling and host.

They exist only between the raise and lower stages, as the targets of graph nodes, so they are
plain functions. Their bodies say what they mean; no compiled graph ever calls them.
"""

from typing import Any

import torch
from torch import Tensor

from fusion_kernels.gate import gated_activation
from fusion_kernels.linear.four_bit import BESIDE
from fusion_kernels.linear.quant_matmul import QuantMatmul
from fusion_kernels.norm.norm import Norm
from fusion_kernels.rope.qk_norm_rope import per_channel, rotate


def rms_norm(
    x: Tensor,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_offset: float,
    dtype: torch.dtype,
) -> Tensor:
    """RMSNorm over the last dimension. The weight and bias are vectors."""
    return Norm(weight, eps, weight_offset, bias).reference(x).to(dtype)


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    rotary_dim: int,
    interleaved: bool,
    inverse: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Rotate the first `rotary_dim` channels. cos and sin are given per channel or per pair."""
    if cos.shape[-1] != rotary_dim:
        cos, sin = per_channel(cos, interleaved), per_channel(sin, interleaved)
    return rotate(x.float(), cos, -sin if inverse else sin, interleaved).to(dtype)


def rope_to_halves(x: Tensor, cos: Tensor, sin: Tensor, **options: Any) -> Tensor:
    """`rope` on interleaved pairs, whose first channels then make the first half of the result."""
    turned = rope(x, cos, sin, **options)
    return torch.cat((turned[..., 0::2], turned[..., 1::2]), -1)


def gate(
    gate: Tensor,
    up: Tensor,
    *,
    activation: str,
    limit: float | None,
    alpha: float,
    up_offset: float,
    dtype: torch.dtype,
) -> Tensor:
    """An activation of `gate`, times `up`."""
    return gated_activation.Gate(activation, limit, alpha, up_offset).reference(gate, up).to(dtype)


def scaled_linear(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    x_scales: Tensor | None,
    *,
    dtype: torch.dtype,
    **four_bits: Any,
) -> Tensor:
    """One quantised linear layer, in the layouts of `fusion.quant_matmul`.

    `four_bits` are that op's arguments for such weights, with one tensor in place of each list.
    """
    lists = [weight], [weight_scales], [] if bias is None else [bias]
    four_bits = {name: [each] if name in BESIDE else each for name, each in four_bits.items()}
    return QuantMatmul.overload(x, *lists, x_scales, out_dtype=dtype, **four_bits)[0]


def matmul(*operands: Tensor) -> Tensor:
    """An `mm` or `addmm` that Inductor has spelled in another way."""
    return torch.mm(*operands) if len(operands) == 2 else torch.addmm(*operands)
