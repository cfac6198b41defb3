"""`fusion.four_bit_experts`: `moe_experts` on 4-bit weights, as vLLM keeps them after loading."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_kernels.gate.gated_activation import Gate
from fusion_kernels.linear.four_bit import dense_copy
from fusion_kernels.linear.four_bit_config import Places
from fusion_kernels.moe.align import MoeAlign
from fusion_kernels.moe.config import ExpertsSizes
from fusion_kernels.moe.experts import check_choices, mixture
from fusion_kernels.moe.four_bit_config import (
    BLOCK_CHOICES,
    STEP,
    FourBitExpertsConfig,
    Operand,
    Reading,
    Storage,
    Warps,
    four_bit_experts_config,
    operand,
)
from fusion_kernels.moe.route import MAX_EXPERTS
from fusion_kernels.moe.weighted_sum import MoeSum
from fusion_kernels.quant import swizzled
from fusion_kernels.quant.four_bit import FP4, SIGN_MAGNITUDE, FourBitFormat, Stored, unpacking_base
from fusion_kernels.quant.packings import Order, in_row_order
from fusion_kernels.quant.weight_format import ScaleBlock
from fusion_kernels.runtime.launch import Plan
from fusion_kernels.runtime.op import FP8, Empty, Op, register, require, require_float

MARLIN, HUMMING, SWIZZLED = "marlin", "humming", "swizzled"
_EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)


class _Layer(NamedTuple):
    """One linear layer of all the experts."""

    packing: str
    dtype: torch.dtype
    weight: Tensor
    scales: Tensor
    zeros: Tensor | None
    factors: Tensor | None
    bias: Tensor | None
    has_signs: bool

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[2:-1]

    @property
    def is_tiled(self) -> bool:
        """Marlin and Humming have the same tiles, and differ in their scales and zero points."""
        return self.packing != SWIZZLED

    @property
    def shape(self) -> tuple[int, int]:
        """An expert's rows and columns."""
        _, down, across = self.weight.shape
        return (across // 2, 16 * down) if self.is_tiled else (4 * down, across // 2)

    @property
    def group(self) -> int:
        return self.shape[1] // self.scales.shape[1] if self.is_tiled else 32

    @property
    def kind(self) -> str:
        return (
            "int4"
            if self.scales.itemsize == 2
            else "nvfp4"
            if self.scales.dtype == FP8
            else "mxfp4"
        )

    @property
    def format(self) -> FourBitFormat:
        """For swizzled weights, once they are plain rows again."""
        values = FP4 if self.scales.itemsize == 1 else SIGN_MAGNITUDE if self.has_signs else "uint4"
        zero = 8.0 if values == "uint4" and self.zeros is None else 0.0
        return FourBitFormat(
            self.weight.dtype, ScaleBlock(1, self.group), values,
            self.packing if self.is_tiled else "rows", zero, self.scales.dtype, self.dtype,
        )  # fmt: skip

    def check(self, name: str, experts: int) -> None:
        weight, scales, zeros, factors, bias = self.tensors
        fits = weight.dtype == (torch.int32 if self.is_tiled else torch.uint8)
        fits = fits and weight.dim() == scales.dim() == 3 and len(weight) == len(scales) == experts
        message = "{} is not in packing {!r}: {} of {}, with scales {}"
        details = name, self.packing, weight.shape, weight.dtype, scales.shape
        require(fits and weight.numel() and scales.numel(), message, *details)
        (n, k), (_, down, across) = self.shape, scales.shape
        fits = n % STEP == k % STEP == weight.shape[2] % 2 == 0
        require(fits, "{} needs multiples of {} rows and columns, not {} and {}", name, STEP, n, k)
        if self.is_tiled:
            require(across == n and k % down == 0, message, *details)
            require(down > 1, "{} has one scale for a whole row, and not groups", name)
            fits = self.group in (16, 32) or self.group in (STEP << i for i in range(4))
            require(fits, "{}'s groups of {} are no power of 2 from 16 to 512", name, self.group)
        else:
            require(
                32 * down >= n and across >= k and down % 8 == across % 64 == 0, message, *details
            )
            require(self.dtype == torch.bfloat16, "swizzled weights need x in bfloat16")
        kinds = (self.dtype, FP8, *_EXPONENTS) if self.is_tiled else _EXPONENTS
        require(scales.dtype in kinds, "{}'s scales must be one of {}", name, list(kinds))
        fits = not self.has_signs or (zeros is None and scales.itemsize == 2)
        require(fits, "{}'s signs and magnitudes need scales of 16 bits, and no zero points", name)
        if zeros is not None:
            fits = (zeros.dtype, zeros.shape) == (torch.int32, (experts, down, n // 8))
            message = "{}'s zero points must be eight to an int32, beside scales of 16 bits"
            require(fits and scales.itemsize == 2, message, name)
        fits = factors is None or factors.numel() == experts
        message = "{} needs a factor for each expert if its scales are FP8, and otherwise none"
        require(fits and (factors is not None) == (scales.dtype == FP8), message, name)
        require_float(factors=factors, biases=bias)
        fits = bias is None or bias.shape == (experts, n)
        require(fits, "{}'s bias must be [{}, {}]", name, experts, n)

    def reference(self, x: Tensor, expert: int) -> Tensor:
        (n, k), stored = self.shape, self.format
        weight, scales = self.weight[expert], self.scales[expert]
        if self.is_tiled:
            zeros = None if self.zeros is None else self.zeros[expert].t()
            factor = None if self.factors is None else self.factors.flatten()[expert]
            tensors = Stored(weight.reshape(n, k // 8), scales.t(), zeros, None, factor)
        else:
            scales = swizzled.plain_scales(scales.view(torch.uint8))[:n, : k // 32]
            tensors = Stored(swizzled.plain_values(weight), scales)
        bias, order = self.bias, stored.packing.row_scales
        bias = None if bias is None else in_row_order(bias[expert], order).to(x.dtype)
        return F.linear(x, stored.restored(tensors, x.dtype), bias)

    def reading(self, warps: Warps) -> Reading:
        (n, _), stored, group, zeros = self.shape, self.format, self.group, None

        def of(tensor: Tensor, storage: Storage, axes: str) -> Operand:
            return operand(storage, axes, tensor[0].nbytes // 4, group, warps)

        def by_group(bits: int, order: Order) -> Storage:
            return Storage.of(bits, [("n", size) for size in (*order, 64)], {("k", group): n})

        if self.is_tiled:
            values = Storage.of(4, [*stored.packing.tile, ("n", 64)], {("k", 16): 16 * n})
            scales = by_group(8 * self.scales.itemsize, stored.scale_order)
            if self.zeros is not None:
                zeros = of(self.zeros, by_group(4, stored.packing.zeros), "nk")
        else:
            row, scale_row = 2 * self.weight.shape[2], self.scales.shape[2]
            values = Storage.of(4, swizzled.VALUES, {("n", 2): row, ("n", 16): 4 * row})
            places = {("n", 16): scale_row, ("n", 256): 8 * scale_row}
            scales = Storage.of(8, swizzled.SCALES, places)
        is_e4m3 = (self.scales.dtype, stored.scale_code) == (FP8, "float")
        return Reading(
            x=operand(Storage.of(16, [("k", 1)], {}), "kt", 0, group, warps),
            weights=of(self.weight, values, "nk"),
            scales=of(self.scales, scales, "nt"),
            zeros=zeros,
            biases=Places.of(stored.packing.row_scales, 1),
            weight_type=stored.weight_type if self.is_tiled else SWIZZLED,
            zero=stored.zero + unpacking_base(stored.weight_type, self.dtype),
            scale_code="e4m3" if is_e4m3 else stored.scale_code,
            factor_unit=stored.factor_unit,
        )


@register
@dataclass
class FourBitExperts(Op):
    """Returns [tokens, hidden]. `docs/ops.md` describes the arguments."""

    schema = (
        "four_bit_experts(Tensor x, Tensor ids, Tensor weights, str packing, Tensor[] layers, "
        "Tensor[] scales, Tensor[] zeros, Tensor[] factors, Tensor[] biases, "
        'str activation="silu", float? limit=None, float alpha=1.0, float up_offset=0.0, '
        "bool interleaved=False, bool gate_up_signs=False, bool down_signs=False) -> Tensor"
    )
    by_token = ("x", "ids", "weights")

    x: Tensor
    ids: Tensor
    weights: Tensor
    packing: str
    layers: list[Tensor]
    scales: list[Tensor]
    zeros: list[Tensor]
    factors: list[Tensor]
    biases: list[Tensor]
    activation: str
    limit: float | None
    alpha: float
    up_offset: float
    interleaved: bool
    gate_up_signs: bool
    down_signs: bool

    @property
    def gate(self) -> Gate:
        return Gate(self.activation, self.limit, self.alpha, self.up_offset)

    @property
    def both(self) -> list[_Layer]:
        """Gate and up, and then down."""
        lists: list[Any] = [self.zeros, self.factors, self.biases]
        beside = (each or [None, None] for each in lists)
        signs = self.gate_up_signs, self.down_signs
        tensors = zip(self.layers, self.scales, *beside, signs, strict=True)
        return [_Layer(self.packing, self.x.dtype, *each) for each in tensors]

    @property
    def sizes(self) -> ExpertsSizes:
        (tokens, top_k), (hidden, inner) = self.ids.shape, self.both[1].shape
        return ExpertsSizes(tokens, top_k, len(self.layers[1]), hidden, inner, 1, True)

    def check(self) -> None:
        x, packings = self.x, [MARLIN, HUMMING, SWIZZLED]
        check_choices(x, self.ids, self.weights)
        require(x.itemsize == 2, "4-bit weights need x in bfloat16 or float16, not {}", x.dtype)
        require(self.packing in packings, "packing must be one of {}", packings)
        fits = all(len(each) in (0, 2) for each in (self.zeros, self.factors, self.biases))
        message = "give two layers and their scales, and two or none of the others"
        require(fits and len(self.layers) == len(self.scales) == 2, message)
        experts = self.layers[1].shape[0] if self.layers[1].dim() else 0
        require(experts <= MAX_EXPERTS, "it takes at most {} experts", MAX_EXPERTS)
        first, second = self.both
        first.check("gate_up", experts)
        second.check("down", experts)
        hidden, inner = second.shape
        message = "gate_up {} and down {} do not fit each other and x's {} columns"
        fits = first.shape == (2 * inner, hidden) and hidden == x.shape[1]
        require(fits, message, list(first.shape), list(second.shape), x.shape[1])
        self.gate.check()

    def outputs(self, empty: Empty) -> Tensor:
        return empty(self.x.shape, self.x.dtype)

    def reference(self) -> Tensor:
        layers = [layer.reference for layer in self.both]
        given = self.x, self.ids, self.weights, len(self.layers[1])
        return mixture(*given, layers, self.gate, self.interleaved)

    def launch(self, plan: Plan, config: FourBitExpertsConfig | None = None) -> Tensor:
        # Gluon is experimental, so the other kernels must import without it.
        from fusion_kernels.moe.four_bit_kernel import four_bit_experts_kernel

        card, sizes = plan.card, self.sizes
        message = "4-bit experts need an NVIDIA card from sm_90, not {}"
        require(card.capability >= 90 or card.is_interpreter, message, card.arch)
        if sizes.tokens == 0:
            return self.outputs(plan.empty)
        config = config or four_bit_experts_config(sizes, self.packing, card)
        count, ids, x = self.ids.numel(), self.ids, _readable(plan, self.x)
        # Copies come before the first launch, after which the second takes them for settled.
        tensors = [
            [t if t is None else _readable(plan, t) for t in each.tensors] for each in self.both
        ]
        if config.is_sorted:
            choices, experts, _ = MoeAlign(ids, sizes.experts, BLOCK_CHOICES, None).launch(plan)
        else:
            choices, experts = None, ids if ids.is_contiguous() else plan.call(dense_copy, ids)
        middle = plan.empty((count, sizes.inner), x.dtype)
        parts = plan.empty((*ids.shape, sizes.hidden), torch.float32)
        steps = (x, middle, config.up), (middle, parts, config.down)
        for layer, stored, (x, out, warps) in zip(self.both, tensors, steps, strict=True):
            is_first, n = out is middle, out.shape[-1]
            interleaved = is_first and self.interleaved
            plan.kernel(
                four_bit_experts_kernel, experts.numel() * (n << interleaved) // warps.block_n,
                x=x, choices=choices, experts=experts, out=out, count=count,
                **dict(zip(("weight", "scales", "shifts", "factors", "bias"), stored, strict=True)),
                READING=layer.reading(warps), GATE=self.gate if is_first else None,
                INTERLEAVED=interleaved, SHARED_BY=sizes.top_k if is_first else 1,
                EXPERTS=sizes.experts, N=n, K=layer.shape[1], HELD=warps.held,
                num_warps=warps.num_warps,
            )  # fmt: skip
        return MoeSum(parts, self.weights, ids, sizes.experts, self.x.dtype).launch(plan)


def _readable(plan: Plan, x: Tensor) -> Tensor:
    """Dense and aligned for whole words, and in a dtype that Triton knows."""
    if not x.is_contiguous() or x.data_ptr() % 16:
        x = plan.call(dense_copy, x)
    return plan.call(_bytes, x) if x.dtype in (FP8, torch.float8_e8m0fnu) else x


def _bytes(x: Tensor) -> Tensor:
    return x.view(torch.uint8)
