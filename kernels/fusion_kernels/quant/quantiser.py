"""The quantiser of every op: its arguments, its definition, and its device functions."""

import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.cards.card import Card
from fusion_kernels.runtime.device_functions import INTERPRETED, exact_float, narrow
from fusion_kernels.runtime.op import FP8, require, require_float, widen

LARGEST = {FP8: 448.0, torch.int8: 127.0}
GROUPS = (64, 128)
SCHEMA = (
    "Tensor? static_scale=None, int group=0, Tensor? scale_ub=None, float min_scale=0.0, "
    "float? max_scale=None, bool power_of_two=False, float? divisor=None, int lowest=-128, "
    "ScalarType? scale_dtype=None, float scale_offset=0.0, float min_power=0.0"
)
_BITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24}
_TINY = tl.constexpr(2.0**-126)
"""A smaller scale has no finite reciprocal. What it scales becomes zero."""


class Constants(NamedTuple):
    """`SCHEME` in the device functions. Triton's hooks, which vLLM sets, write it out as JSON."""

    int8: bool
    group: int
    divisor: float
    min_scale: float
    max_scale: float | None
    power_of_two: bool
    lowest: int
    scale_bits: int
    """The significant bits of the dtype that a scale is rounded to."""
    source_bits: int
    """The same for the values, which are rounded as they would be between two kernels."""
    scale_offset: float
    min_power: float
    nvidia: bool


@dataclass
class Scheme:
    """The arguments in `SCHEMA`, which `docs/ops.md` describes. Ops inherit them."""

    static_scale: Tensor | None
    group: int
    scale_ub: Tensor | None
    min_scale: float
    max_scale: float | None
    power_of_two: bool
    divisor: float | None
    lowest: int
    scale_dtype: torch.dtype | None
    scale_offset: float
    min_power: float

    def scheme(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Scheme)}

    @property
    def shapes_a_scale(self) -> bool:
        """Whether any option of a dynamic scale is given."""
        numbers = self.group, self.min_scale, self.divisor, self.scale_offset, self.min_power
        given = any(x is not None for x in (self.scale_ub, self.max_scale, self.scale_dtype))
        return given or any(numbers) or self.power_of_two

    def check_scheme(self, dtype: torch.dtype) -> None:
        require(dtype in LARGEST, "quantises to float8_e4m3fn or int8, not to {}", dtype)
        require(self.group in (0, *GROUPS), "group must be 0, 64 or 128, not {}", self.group)
        require_float(
            static_scale=self.static_scale, scale_ub=self.scale_ub, scale_dtype=self.scale_dtype
        )
        for name, given in (("static_scale", self.static_scale), ("scale_ub", self.scale_ub)):
            if given is not None:
                require(given.numel() == 1, "{} must be one value, not {}", name, given.shape)
        top = math.inf if self.max_scale is None else self.max_scale
        require(0 <= self.min_scale <= top, "no scale lies from {} to {}", self.min_scale, top)
        require(self.divisor is None or self.divisor > 0, "divisor must be positive")
        require(self.lowest in (-128, -127), "lowest must be -128 or -127, not {}", self.lowest)
        require(self.scale_offset >= 0, "scale_offset is negative: {}", self.scale_offset)
        require(self.power_of_two or not self.min_power, "min_power needs power_of_two=True")
        message = "a static scale is used as it is, ungrouped"
        require(self.static_scale is None or not self.shapes_a_scale, message)

    def scales_in(self, width: int) -> int:
        return -(-width // self.group) if self.group else 1

    def quantised(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The definition: x in `dtype`, and its scales as [..., groups]."""
        width = x.shape[-1]
        x = F.pad(widen(x), (0, -width % (self.group or width)))
        x = x.unflatten(-1, (self.scales_in(width), self.group or width))
        if self.static_scale is None:
            scales = self._scales(x.abs().amax(-1, keepdim=True), dtype)
        else:
            scales = self.static_scale.to(x.dtype).reshape(()).expand(*x.shape[:-1], 1)
        x = x * torch.where(scales.abs() < _TINY.value, 0, 1 / scales)
        x = x.clamp(-448, 448) if dtype == FP8 else x.nan_to_num(0).round().clamp(self.lowest, 127)
        return x.flatten(-2)[..., :width].to(dtype), scales.squeeze(-1)

    def _scales(self, peaks: Tensor, dtype: torch.dtype) -> Tensor:
        if self.scale_ub is not None:
            peaks = peaks.minimum(self.scale_ub.reshape(()))
        scales = peaks / (self.divisor or LARGEST[dtype]) + self.scale_offset
        scales = rounded(scales, self.scale_dtype).clamp(self.min_scale, self.max_scale)
        if not self.power_of_two:
            return scales
        fraction = torch.frexp(scales).mantissa
        powers = torch.where((fraction > 0.5) & (fraction < 1), scales / fraction, scales)
        return powers.clamp(min=self.min_power)

    def constants(self, dtype: torch.dtype, source: torch.dtype, card: Card) -> Constants:
        require(dtype != FP8 or card.has_fp8, "{} has no FP8", card.arch)
        return Constants(
            dtype == torch.int8, self.group, float(self.divisor or LARGEST[dtype]),
            float(self.min_scale), self.max_scale, self.power_of_two, self.lowest,
            _BITS[self.scale_dtype or torch.float32], _BITS[source],
            float(self.scale_offset), float(self.min_power), card.takes_ptx,
        )  # fmt: skip


def rounded(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """x as it would be after a stay in `dtype`. References in float64 round nothing."""
    return x if dtype is None or x.dtype == torch.float64 else x.to(dtype).to(x.dtype)


@triton.jit
def _rounded(x: tl.tensor, BITS: tl.constexpr, SCHEME: tl.constexpr) -> tl.tensor:
    if BITS == 8 and SCHEME.nvidia:  # The usual cast shares its unit with exp and rsqrt.
        assembly: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
        x = tl.inline_asm_elementwise(assembly, "=r,r", [x], tl.float32, True, 1)
    elif BITS < 24:
        x = exact_float(narrow(x, tl.bfloat16 if BITS == 8 else tl.float16))
    return x


@triton.jit
def _size(x: tl.tensor) -> tl.tensor:
    """|x| as bits. They sort as the floats do, with NaN on top, so that a maximum keeps it."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _divided(a: tl.tensor, b: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """Exactly rounded where that is cheap, or where a last bit could double the scale."""
    return tl.div_rn(a, b) if SCHEME.group == 0 or SCHEME.power_of_two else a / b


@triton.jit
def _scale_for(peak: tl.tensor, scale_ub: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    scale = peak.to(tl.float32, bitcast=True)
    if scale_ub is not None:
        scale = tl.minimum(scale, tl.load(scale_ub).to(tl.float32), tl.PropagateNan.ALL)
    scale = _divided(scale, SCHEME.divisor, SCHEME)
    if SCHEME.scale_offset > 0:
        scale += tl.full(scale.shape, SCHEME.scale_offset, tl.float32)
    scale = _rounded(scale, SCHEME.scale_bits, SCHEME)
    scale = tl.maximum(
        scale, tl.full(scale.shape, SCHEME.min_scale, tl.float32), tl.PropagateNan.ALL
    )
    if SCHEME.max_scale is not None:
        scale = tl.minimum(
            scale, tl.full(scale.shape, SCHEME.max_scale, tl.float32), tl.PropagateNan.ALL
        )
    if SCHEME.power_of_two:
        power = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        floor = tl.full(scale.shape, SCHEME.min_power, tl.float32)
        scale = tl.where(
            scale == scale, tl.maximum(power.to(tl.float32, bitcast=True), floor), scale
        )
    return scale


@triton.jit
def _in_steps(x: tl.tensor, scale: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    x *= tl.where(tl.abs(scale) < _TINY, 0.0, _divided(1.0, scale, SCHEME))
    if SCHEME.int8:
        x = tl.minimum(tl.maximum(tl.where(x == x, x, 0.0), SCHEME.lowest), 127.0)
        # Adding 1.5 * 2**23 rounds to even, and leaves the integer in the low bits.
        steps = (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:  # NVIDIA's own cast saturates.
        steps = narrow(x, tl.float8e4nv) if INTERPRETED else x.to(tl.float8e4nv)
    return steps


@triton.jit
def row_scale(
    tiles: tl.tuple, scale: tl.tensor, scale_ub: tl.tensor, SCHEME: tl.constexpr
) -> tl.tensor:
    """[rows, 1], for rows that `tiles` hold side by side, with zeros past their end.

    Groups find their scales in `quantise`, and get ones here.
    """
    result = tl.full((tiles[0].shape[0], 1), 1.0, tl.float32)
    if scale is not None:
        result *= tl.load(scale).to(tl.float32)
    elif SCHEME.group == 0:
        peak = _size(_rounded(tiles[0], SCHEME.source_bits, SCHEME))
        for index in tl.static_range(1, len(tiles)):
            peak = tl.maximum(peak, _size(_rounded(tiles[index], SCHEME.source_bits, SCHEME)))
        result = _scale_for(tl.max(peak, 1, keep_dims=True), scale_ub, SCHEME)
    return result


@triton.jit
def quantise(x: tl.tensor, scale: tl.tensor, scale_ub: tl.tensor, SCHEME: tl.constexpr) -> tl.tuple:
    """A float32 tile of whole groups in 8 bits, and its scales. `scale` is its `row_scale`."""
    GROUP: tl.constexpr = SCHEME.group
    x = _rounded(x, SCHEME.source_bits, SCHEME)
    if GROUP == 0:
        steps, scales = _in_steps(x, scale, SCHEME), scale
    else:
        groups = tl.reshape(x, (x.shape[0], x.shape[1] // GROUP, GROUP))
        scales = _scale_for(tl.max(_size(groups), 2), scale_ub, SCHEME)
        steps = tl.reshape(_in_steps(groups, scales[:, :, None], SCHEME), x.shape)
    return steps, scales


@triton.jit
def store_scales(
    rows: tl.tensor,
    group_stride: tl.tensor,
    scales: tl.tensor,
    live: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    SCHEME: tl.constexpr,
) -> None:
    """Store the scales of a tile that starts at `first_column`. `rows` points at each row's."""
    if SCHEME.group == 0:
        tl.store(rows, scales, live & (first_column == 0))
    else:
        group = first_column // SCHEME.group + tl.arange(0, scales.shape[1])[None, :]
        mask = live & (group * SCHEME.group < WIDTH)
        tl.store(rows + group.to(tl.int64) * group_stride, scales, mask)
