"""A rule and a kernel of one's own: `relu(x) ** 2`, the activation of Nemotron and Arcee.

With this folder on `PYTHONPATH`, the pass is `"relu_squared:ReluSquared"` in either host.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusion_passes import FusionPattern


@triton.jit
def kernel(x: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + index, index < count).to(tl.float32)
    tl.store(out + index, tl.where(values < 0, 0.0, values * values), index < count)


@torch.library.custom_op("example::relu_squared", mutates_args=())
def relu_squared(x: Tensor) -> Tensor:
    x = x.contiguous()
    if not (x.is_cuda or triton.knobs.runtime.interpret):
        return x.relu().square()
    out = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
    return out


@relu_squared.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


class ReluSquared(FusionPattern):
    name = "relu_squared"

    def get_inputs(self) -> list[Tensor]:
        return [torch.empty(2, 8, dtype=torch.bfloat16)]

    def pattern(self, x: Tensor) -> Tensor:
        return x.relu().square()

    def replacement(self, x: Tensor) -> Tensor:
        return relu_squared(x)
