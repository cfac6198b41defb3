"""How a weight is stored: the dtype of its values, and the block that shares a scale.

The ops' schemas give only tensors, so `WeightFormat.of` reads the format from their shapes.
References, launch code and kernels take it from there.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusion_kernels.quant.quantiser import GROUPS
from fusion_kernels.runtime.launch import cdiv

_BLOCK_ROWS = 128


class ScaleBlock(NamedTuple):
    """The rows and columns that one scale covers, where 0 stands for all of them."""

    rows: int = 0
    columns: int = 0


def scale_block(shape: Any, scales: Any) -> ScaleBlock | None:
    """The coarsest block that gives a matrix of `shape` its `scales`, if kernels take any."""
    if len(scales) != 2:
        return None
    rows = next((n for n in (0, 1, _BLOCK_ROWS) if scales[0] == _count(shape[0], n)), None)
    columns = next((n for n in (0, *GROUPS) if scales[1] == _count(shape[1], n)), None)
    return None if rows is None or columns is None else ScaleBlock(rows, columns)


def _count(size: int, block: int) -> int:
    return size if block == 1 else cdiv(size, block) if block else 1


@dataclass(frozen=True)
class WeightFormat:
    """Of matrices in the last two dimensions."""

    dtype: torch.dtype
    block: ScaleBlock

    @classmethod
    def of(cls, weights: Sequence[Tensor], scales: Sequence[Tensor | None]) -> "WeightFormat":
        """Siblings have one format, though a small weight's shape may also fit a coarser one."""
        pairs = [(w, s) for w, s in zip(weights, scales, strict=True) if s is not None]
        blocks = (scale_block(w.shape[-2:], s.shape[-2:]) for w, s in pairs)
        return cls(weights[0].dtype, max(filter(None, blocks), default=ScaleBlock()))

    def fits(self, weight: Tensor, scales: Tensor) -> bool:
        return list(map(_count, weight.shape[-2:], self.block)) == list(scales.shape[-2:])

    def scale_strides(self, scales: Tensor) -> tuple[int, ...]:
        """From one block's scale to the next, down and across."""
        steps = zip(scales.stride()[-2:], self.block, strict=True)
        return tuple(step if size else 0 for step, size in steps)

    def dequantised(self, weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        for axis, size in enumerate(self.block, -2):
            if size > 1:
                scales = scales.repeat_interleave(size, axis).narrow(axis, 0, weight.shape[axis])
        return weight.to(dtype) * scales.to(dtype)


def dequantised(steps: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """For a matrix by itself, such as a quantised x."""
    return WeightFormat.of([steps], [scales]).dequantised(steps, scales, dtype)
