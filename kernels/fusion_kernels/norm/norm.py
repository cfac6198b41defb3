"""The norm as a value: its definition, and the device functions of every kernel that applies it.

A kernel sums the squares in the way that suits its tiles. It takes the norm's tensors and `eps` as
arguments, and the rest as `NORM`, which is `None` where it applies no norm.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.runtime.op import widen


class Constants(NamedTuple):
    """`NORM` in the device functions. Triton's hooks, which vLLM sets, write it out as JSON."""

    weight_offset: float


@dataclass(frozen=True)
class Norm:
    """`x / sqrt(mean(x * x) + eps) * (weight + weight_offset) + bias`, over the last dimension.

    With `centre` it is LayerNorm: x loses its mean first. Only `fused_linear`'s kernels apply that.
    """

    weight: Tensor | None
    eps: float
    weight_offset: float = 0.0
    bias: Tensor | None = None
    centre: bool = False

    def reference(self, x: Tensor) -> Tensor:
        """In float32 or wider, and not rounded."""
        x = widen(x)
        if self.centre:
            x = x - x.mean(-1, keepdim=True)
        return self.scaled(x, x.square().mean(-1, keepdim=True))

    def scaled(self, x: Tensor, mean_square: Tensor) -> Tensor:
        x = x * torch.rsqrt(mean_square + self.eps)
        if self.weight is not None:
            x = x * (widen(self.weight) + self.weight_offset)
        return x if self.bias is None else x + widen(self.bias)

    @property
    def vector_strides(self) -> tuple[int, ...]:
        return tuple(1 if each is None else each.stride(0) for each in (self.weight, self.bias))

    def arguments(self) -> dict[str, object]:
        """The kernel arguments that the device functions need."""
        return {"eps": self.eps, "NORM": Constants(self.weight_offset)}


@triton.jit
def norm_scale(squares: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """What a row is multiplied by, from the sum of its squares. Without `WIDTH`, their mean."""
    if WIDTH is not None:
        squares /= WIDTH
    return tl.rsqrt(squares + eps)


@triton.jit
def norm_scale_of_tiles(tiles: tl.tuple, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """For rows that `tiles` hold side by side, with zeros past their end."""
    squares = tl.zeros_like(tiles[0])
    for index in tl.static_range(len(tiles)):
        squares += tiles[index] * tiles[index]
    return norm_scale(tl.sum(squares, 1, keep_dims=True), eps, WIDTH)


@triton.jit
def norm_gain(weights: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    """What each column is multiplied by, from the weights as they were loaded."""
    return weights.to(tl.float32) + NORM.weight_offset
