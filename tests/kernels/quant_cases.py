"""Schemes, 8-bit weights, and how near a quantised result must be to its reference."""

import torch

from fusion_kernels.quant.quantiser import LARGEST
from fusion_kernels.quant.weight_format import dequantised
from fusion_kernels.runtime.op import FP8
from tests.harness import DEVICE, randn

EIGHT_BITS = [FP8, torch.int8]


def scalar(value):
    return torch.tensor([value], device=DEVICE)


SCHEMES = {
    "static": {"static_scale": scalar(0.01)},
    "token": {"min_scale": 1 / (448 * 512)},
    "bounded": {"scale_ub": scalar(1.5)},
    "group 64": {"group": 64, "max_scale": 0.006, "scale_offset": 1e-4},
    "group 128": {"group": 128, "min_power": 3e-3, "power_of_two": True},
    "bfloat16 scale": {"divisor": 127.5, "lowest": -127, "scale_dtype": torch.bfloat16},
}


def in_order(steps):
    """Integers that differ by 1 between neighbouring 8-bit values."""
    bits = steps.view(torch.int8).int()
    return bits if steps.dtype == torch.int8 else torch.where(bits < 0, -(bits & 127), bits)


def assert_same_steps(steps, expected, share=0.02):
    """At most one step apart, and that only for `share` of the values, which lay near a tie."""
    assert (steps.shape, steps.dtype) == (expected.shape, expected.dtype)
    is_number = ~expected.float().isnan()
    assert torch.equal(~steps.float().isnan(), is_number)
    apart = (in_order(steps) - in_order(expected))[is_number].abs()
    assert apart.max() <= 1 and apart.float().mean() <= share


def quantised_weight(n, k, dtype, block=(1, 0)):
    """A weight of ordinary size whose scales all differ. 0 in `block` is a whole dimension."""
    grid = [-(-size // step) if step else 1 for size, step in zip((n, k), block, strict=True)]
    top = LARGEST[dtype]
    steps = randn(n, k, dtype=torch.float32, scale=top / 3).clamp(-top, top).to(dtype)
    return steps, (0.5 + torch.rand(grid, device=DEVICE)) * 3 / top * k**-0.5


def as_float(steps, scales):
    return dequantised(steps.flatten(0, -2), scales.reshape(-1, scales.shape[-1]), torch.float64)
