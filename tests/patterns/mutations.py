"""In-place ops that rely on the layout of what they are given, in each way that Inductor has."""

import torch
import triton
import triton.language as tl


@torch.library.custom_op("fusion_tests::flip_", mutates_args=("a", "b"))
def flip_(a: torch.Tensor, b: torch.Tensor) -> None:
    for x in (a, b):
        x.copy_(x.flip(-1))


@triton.jit
def _negate(x, stride, WIDTH: tl.constexpr):
    row = x + tl.program_id(0) * stride + tl.arange(0, WIDTH)
    tl.store(row, -tl.load(row))


def negate_(x):
    """The first 8 values of each row, by a kernel that is told the stride. It needs a GPU."""
    if x.is_cuda and x.dim() == 2 and x.stride(1) == 1:
        _negate[(x.shape[0],)](x, x.stride(0), WIDTH=8)
    else:
        x[..., :8].neg_()
