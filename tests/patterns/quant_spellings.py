"""Ways to write a quantiser and a product with 8-bit weights, and judging their rewrites."""

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from fusion_kernels.runtime.op import FP8
from fusion_passes.testing import RecordingBackend
from fusion_passes.testing.accuracy import relative_error
from tests.kernels.quant_cases import assert_same_steps


def _scaled_mm(x, matrix, x_scales, scales, bias=None, scale_result=None, out_dtype=None, *rest):
    if x_scales.dim() == 2 and x_scales.shape[1] > 1:
        x_scales = x_scales.repeat_interleave(128, 1)
        scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, : matrix.shape[1]]
    out = (x.float() * x_scales) @ (matrix.float() * scales)
    return (out if bias is None else out + bias).to(out_dtype)


# PyTorch's own takes only one scale for each tensor on the CPU.
_OVERRIDES = torch.library.Library("aten", "IMPL")
_OVERRIDES.impl("_scaled_mm", _scaled_mm, "CPU")


def to_fp8(x):
    return x.clamp(-448, 448).to(FP8)


def per_token(x):
    scale = x.abs().amax(-1, keepdim=True).float() / 448
    return to_fp8(x / scale), scale


def floored_reciprocal(x):
    peak = x.abs().max(dim=-1)[0].unsqueeze(-1).float()
    scale = (peak / 448).clamp(min=1 / (448 * 512))
    return to_fp8(x.float() * scale.reciprocal()), scale


def inverse_scale(x):
    inverse = 448 / x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12)
    return (x * inverse).to(FP8), inverse.reciprocal()


def bounded(x):
    peak = x.float().abs().amax(-1, keepdim=True).clamp(max=1.5)
    scale = peak * (1 / 448)
    return to_fp8(x / scale), scale


def int8_per_token(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-5) / 127
    return (x / scale).round().clamp(-127, 127).to(torch.int8), scale


def int8_from_both_ends(x):
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    scale = (torch.max(-low, high) / 127.5).float()
    return (x * (1 / scale)).clamp(-128, 127).round().to(torch.int8), scale


def per_group(x, size=64, power_of_two=False):
    width = x.shape[-1]
    groups = F.pad(x, (0, -width % size)).unflatten(-1, (-1, size))
    scale = (groups.abs().amax(-1, keepdim=True).float() / 448).clamp(min=1e-10)
    scale = scale.log2().ceil().exp2() if power_of_two else scale
    return to_fp8(groups / scale).flatten(-2)[..., :width], scale.squeeze(-1)


def ue8m0_by_columns(x):
    steps, scales = per_group(x.flatten(0, -2), 128, power_of_two=True)
    return steps, scales.t().contiguous().t()


def with_epsilon(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 448 + 1e-3
    return to_fp8(x / scale), scale


def times_the_range(x):
    peak = x.float().abs().amax(-1, keepdim=True)
    return (x / peak * 127).round().to(torch.int8), peak / 127


def ue8m0_floored_last_and_left_in_groups(x):
    groups = x.unflatten(-1, (-1, 64))
    scale = (groups.abs().amax(-1, keepdim=True).float() / 448).log2().ceil().exp2()
    scale = scale.clamp(min=0.01)
    return to_fp8(groups / scale), scale


QUANTISERS = [
    with_epsilon,
    times_the_range,
    ue8m0_floored_last_and_left_in_groups,
    per_token,
    floored_reciprocal,
    inverse_scale,
    bounded,
    int8_per_token,
    int8_from_both_ends,
    per_group,
    ue8m0_by_columns,
]


def fp8_linear(x, weight, scales, bias=None, quantise=per_token):
    steps, x_scales = quantise(x.flatten(0, -2))
    out = torch._scaled_mm(steps, weight.t(), x_scales, scales.t(), bias, out_dtype=x.dtype)
    return out.unflatten(0, x.shape[:-1])


def int8_linear(x, weight, scales, bias=None):
    steps, x_scales = int8_per_token(x.flatten(0, -2))
    x_scales = x_scales.expand(-1, len(weight))  # As torchao does on a GPU.
    out = (torch._int_mm(steps, weight.t()) * x_scales * scales.t()).to(x.dtype)
    return (out if bias is None else out + bias).unflatten(0, x.shape[:-1])


def dequantised_linear(x, weight, scales, bias=None):
    return F.linear(x, (weight.float() * scales).to(x.dtype), bias)


def scaled_afterwards(x, weight, scales, bias=None):
    out = F.linear(x, weight.to(x.dtype)) * scales.flatten().to(x.dtype)
    return out if bias is None else out + bias


def check(function, *inputs, passes=("all",), backend=None, dynamic=False, error=0.01):
    """Rewrite `function`, and compare with eager PyTorch.

    Rounding to 8 bits costs some 3% of a product. An `error` of 1% leaves room for a few values
    that fall on the other side of a tie, but not for another quantiser, or for none.
    """
    backend = backend or RecordingBackend(passes)
    compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
    results = tree_leaves(compiled(*inputs)), tree_leaves(function(*inputs))
    assert not any("raised" in skip.reason for skip in backend.report.skipped), backend.reasons
    for fused, unfused in zip(*results, strict=True):
        assert (fused.shape, fused.dtype) == (unfused.shape, unfused.dtype)
        if fused.itemsize == 1 and fused.dtype in (FP8, torch.int8):
            assert_same_steps(fused, unfused)
        else:
            assert relative_error(fused, unfused.double()) <= error
    return backend
