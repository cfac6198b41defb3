"""The format of 4-bit weights: what `quant_matmul` asks of their tensors, and what they mean."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fusion_kernels.quant.packings import BYTES, PACKINGS, Order, Packing, in_row_order, nibbles_of
from fusion_kernels.quant.weight_format import ScaleBlock, WeightFormat
from fusion_kernels.runtime.op import FLOATS, FP8, require, require_float

SCHEMA = (
    'str? weight_type=None, str packing="rows", float weight_zero=0.0, '
    "Tensor[]? weight_zeros=None, Tensor[]? weight_offsets=None, Tensor[]? weight_factors=None, "
    "Tensor? x_order=None"
)
FP4 = "float4_e2m1"
SIGN_MAGNITUDE = "float4_e0m3"
"""Integers from -7 to 7. Humming turns symmetric weights into these if none of them is -8."""
_VALUES = {
    "uint4": [*range(16)],
    "int4": [*range(8), *range(-8, 0)],
    SIGN_MAGNITUDE: [*range(8), *range(0, -8, -1)],
    FP4: [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)],
}
UNPACKED = "int8"
"""One value in each byte, as torchao keeps 4-bit ones. All 8 bits count."""
_CONTAINERS = (torch.uint8, torch.int8, torch.int32)
_EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)
_GROUPS = (16, 32, 64)
"""These, and the multiples of 128."""


def values_in(weight: Tensor, weight_type: str | None) -> int:
    """How many one element of `weight` holds."""
    return 1 if weight_type in (None, UNPACKED) else 2 * weight.itemsize


def unpacking_base(weight_type: str, dtype: torch.dtype) -> float:
    """What `nibbles.unpacked` adds to each value."""
    if weight_type not in ("uint4", "int4", SIGN_MAGNITUDE):
        return 0.0
    return (128.0 if dtype == torch.bfloat16 else 64.0) + 8 * (weight_type != "uint4")


class Stored(NamedTuple):
    """The tensors of one weight."""

    weight: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    offsets: Tensor | None = None
    factor: Tensor | None = None

    @property
    def has_packed_zeros(self) -> bool:
        return self.zeros is not None and len(self.zeros) != len(self.weight)


@dataclass(frozen=True)
class FourBitFormat(WeightFormat):
    """A weight is `(value - zero - zeros) * scales * factor + offsets`."""

    weight_type: str
    packing_name: str
    zero: float
    scale_dtype: torch.dtype
    x_dtype: torch.dtype

    @classmethod
    def read(
        cls, first: Stored, weight_type: str, packing: str, zero: float, x_dtype: torch.dtype
    ) -> "FourBitFormat":
        weight, scales = first[:2]
        types = [*_VALUES, UNPACKED]
        require(weight_type in types, "weight_type must be one of {}", types)
        fits = weight_type != UNPACKED or (weight.dtype, packing) == (torch.int8, "rows")
        require(fits, "weight_type {!r} is for plain rows of int8", UNPACKED)
        require(packing in PACKINGS, "packing must be one of {}", list(PACKINGS))
        message = "4-bit weights must be packed in uint8, int8 or int32, not {}"
        require(weight.dtype in _CONTAINERS, message, weight.dtype)
        k = values_in(weight, weight_type) * int(weight.shape[1])
        groups = int(scales.shape[-1]) if scales.dim() else 0
        group = k // groups if groups and k % groups == 0 else 1
        message = "{} scales for {} columns are not for groups of 16, 32, 64 or a multiple of 128"
        require(groups == 1 or group in _GROUPS or group % 128 == 0, message, groups, k)
        block = ScaleBlock(1, 0 if groups == 1 else group)
        return cls(weight.dtype, block, weight_type, packing, zero, scales.dtype, x_dtype)

    @property
    def packing(self) -> Packing:
        return BYTES if self.weight_type == UNPACKED else PACKINGS[self.packing_name]

    @property
    def scale_code(self) -> str:
        """`e5m3` is Marlin's form of NVFP4's scales: a float16 without its sign and low bits."""
        if self.scale_dtype == FP8 and self.packing_name == "marlin":
            return "e5m3"
        return "e8m0" if self.scale_dtype in _EXPONENTS else "float"

    @property
    def factor_unit(self) -> float:
        """Marlin's factor for NVFP4 includes the exponent bias of the dtype that it works in."""
        if self.scale_code != "e5m3":
            return 1.0
        return 2.0**-14 if self.x_dtype == torch.float16 else 2.0**-126

    @property
    def scale_order(self) -> Order:
        if not self.block.columns:
            return self.packing.row_scales
        is_byte = self.scale_dtype.itemsize == 1
        return self.packing.byte_scales if is_byte else self.packing.group_scales

    def check(self, stored: Stored) -> None:
        (weight, scales, zeros, offsets, factor), packing = stored, self.packing
        n, k = weight.shape[0], values_in(weight, self.weight_type) * weight.shape[1]
        rows, columns, name = packing.size("n"), packing.size("k"), self.packing_name
        message = "packing {!r} needs multiples of {} rows and {} columns, not {} and {}"
        require(n % rows == 0 and k % columns == 0, message, name, rows, columns, n, k)
        grid = [n, k // (self.block.columns or k)]
        for role, each in (("scales", scales), ("offsets", offsets)):
            if each is not None:
                message = "a weight's {} must have shape {}, not {}"
                require(list(each.shape) == grid, message, role, grid, each.shape)
        require_float(weight_offsets=offsets, weight_factors=factor)
        require(factor is None or factor.numel() == 1, "a weight's factor must be one value")
        if self.weight_type == FP4:
            is_bare = zeros is None and offsets is None and self.zero == 0
            require(is_bare, "{} has no zero points or offsets", FP4)
            message = "scales must be floats, float8_e4m3fn or exponents, not {}"
            require(scales.dtype in (*FLOATS, FP8, *_EXPONENTS), message, scales.dtype)
            require(factor is not None or self.factor_unit == 1, "Marlin's NVFP4 needs a factor")
        else:
            require_float(weight_scales=scales)
        require(
            factor is None or offsets is None, "give weight_offsets or weight_factors, not both"
        )
        if zeros is not None:
            is_packed = zeros.dtype == torch.int32 and n % 8 == 0
            is_packed = is_packed and list(zeros.shape) == [n // 8, grid[1]]
            is_plain = list(zeros.shape) == grid and zeros.dtype in (*FLOATS, *_CONTAINERS)
            message = "zero points must be {}, or eight rows to an int32, not {} of {}"
            require(is_packed or is_plain, message, grid, zeros.shape, zeros.dtype)

    def restored(self, stored: Stored, dtype: torch.dtype) -> Tensor:
        """The weight that `stored` stands for, as `[N, K]`."""
        weight, scales, zeros, offsets, factor = stored
        if self.weight_type != UNPACKED:
            table = torch.tensor(_VALUES[self.weight_type], dtype=dtype, device=weight.device)
            weight = table[self.packing.unpacked(weight).int()]
        values = weight.to(dtype).unflatten(1, (scales.shape[1], -1)) - self.zero
        if zeros is not None:
            zeros = nibbles_of(zeros.t()).t() if stored.has_packed_zeros else zeros
            values = values - in_row_order(zeros, self.packing.zeros)[..., None].to(dtype)
        values = values * in_row_order(self._decoded(scales, dtype), self.scale_order)[..., None]
        if factor is not None:
            values = values * (factor.reshape(()).to(dtype) * self.factor_unit)
        if offsets is not None:
            values = values + in_row_order(offsets, self.scale_order)[..., None].to(dtype)
        return values.flatten(1)

    def _decoded(self, scales: Tensor, dtype: torch.dtype) -> Tensor:
        if self.scale_code == "e5m3":
            scales = (scales.view(torch.uint8).short() << 7).view(torch.float16)
        elif self.scale_code == "e8m0":
            scales = scales.view(torch.float8_e8m0fnu)
        return scales.to(dtype)
