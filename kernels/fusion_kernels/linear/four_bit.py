"""The part of `quant_matmul` that takes 4-bit weights: its arguments, checks and launch."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_kernels.cards.card import HOPPER, Card
from fusion_kernels.linear.base import LinearOp, by_sibling, can_queue
from fusion_kernels.linear.config import FEW_TOKENS, MAX_TOKENS, bucket
from fusion_kernels.linear.four_bit_config import (
    TILE,
    FourBitConfig,
    Grid,
    Meaning,
    Places,
    fewest_for_tiles,
    four_bit_config,
    fragments,
    step_columns,
    tile_splits,
    tiles,
)
from fusion_kernels.quant.four_bit import FourBitFormat, Stored, unpacking_base, values_in
from fusion_kernels.quant.packings import in_row_order
from fusion_kernels.runtime.launch import Plan, cdiv
from fusion_kernels.runtime.op import FLOATS, FP8, require

BESIDE = ("weight_zeros", "weight_offsets", "weight_factors")
"""The lists with a tensor for each weight, beyond its scales."""


@dataclass
class FourBitLinear(LinearOp):
    """Without a `weight_type` the weights have 8 bits, and only `check_no_four_bits` applies."""

    weight_scales: list[Tensor]
    weight_type: str | None
    packing: str
    weight_zero: float
    weight_zeros: list[Tensor] | None
    weight_offsets: list[Tensor] | None
    weight_factors: list[Tensor] | None
    x_order: Tensor | None

    @property
    def stored(self) -> list[Stored]:
        beside = [getattr(self, name) or [None] * len(self.weights) for name in BESIDE]
        return [
            Stored(*each) for each in zip(self.weights, self.weight_scales, *beside, strict=True)
        ]

    @property
    def four_bit_format(self) -> FourBitFormat:
        assert self.weight_type is not None
        given = self.weight_type, self.packing, self.weight_zero, self.dtype
        return FourBitFormat.read(self.stored[0], *given)

    @property
    def values_per_element(self) -> int:
        return values_in(self.weights[0], self.weight_type)

    def check_no_four_bits(self) -> None:
        is_plain = self.packing == "rows" and self.weight_zero == 0 and self.x_order is None
        is_plain = is_plain and not any(getattr(self, name) for name in BESIDE)
        require(is_plain, "packings, zero points, offsets, factors and x_order need a weight_type")

    def check_four_bits(self) -> None:
        x, order, count = self.x, self.x_order, len(self.weights)
        message = "4-bit weights need x and the result in bfloat16 or float16, not {} and {}"
        is_half = self.dtype in (torch.bfloat16, torch.float16)
        fits = x.dtype == self.dtype or (self.norm and x.dtype in FLOATS)
        require(is_half and fits, message, x.dtype, self.dtype)
        require(len(self.weight_scales) == count, "give scales for every weight")
        for name in BESIDE:
            given = len(getattr(self, name) or ())
            require(given in (0, count), "give {} for every weight or for none", name)
        is_either = not (self.weight_zeros and self.weight_offsets)
        require(is_either, "give weight_zeros or weight_offsets, not both")
        if order is not None:
            fits = order.shape == x.shape[1:] and order.dtype in (torch.int32, torch.int64)
            require(fits, "x_order must be {} integers, not {}", x.shape[1], order.shape)
        stored, kinds = self.four_bit_format, set()
        for each in self.stored:
            stored.check(each)
            kinds.add((each.has_packed_zeros, *(t is not None and t.dtype for t in each)))
        require(len(kinds) == 1, "the weights' scales, zero points or factors differ in their kind")
        if stored.packing.is_tiled:
            alike = all(each.shape == self.weights[0].shape for each in self.weights)
            require(alike, "weights in packing {!r} must have one shape", self.packing)
            message = "a weight in packing {!r}, or half of a gate, needs a multiple of 16 rows"
            require(self.widths[0] % 16 == 0, message, self.packing)

    def four_bit_reference(self) -> list[Tensor]:
        (x, totals), stored = self.prologue(), self.four_bit_format
        x = x if self.x_order is None else x.index_select(1, self.x_order)
        products = [F.linear(x, stored.restored(each, x.dtype)) for each in self.stored]
        biases = [in_row_order(bias, stored.packing.row_scales) for bias in self.biases]
        return [replace(self, biases=biases).epilogue(products), *totals]

    def launch_four_bits(self, plan: Plan, config: FourBitConfig | None) -> list[Tensor]:
        card, stored = plan.card, self.four_bit_format
        message = "4-bit weights need an NVIDIA card from sm_80, not {}"
        require(card.takes_ptx or card.is_interpreter, message, card.arch)
        totals = self._total(plan.empty)
        call, total = self._as_words(plan), totals[0] if totals else None
        in_tiles = config is None and call._takes_tiles(stored, card)
        config = config or four_bit_config(self.sizes, len(self.x), stored)
        if stored.packing.is_tiled:  # Its blocks are whole in each sibling, not just in their sum.
            config = replace(config, block_n=math.gcd(config.block_n, self.widths[0]))
        # As in `fused_linear`, float16 is normalised first: `x * gain` could overflow it.
        is_inline = config.inline_norm and self.dtype != torch.float16 and self.x_order is None
        if in_tiles or not is_inline:
            call, total = call._without_prologue(plan, total), None
        if self.x_order is not None:
            call = replace(call, x=plan.call(_reordered, call.x, self.x_order))
        if in_tiles and can_queue(call.x):
            return [call._launch_tiles(plan, stored), *totals]
        return [call._launch_words(plan, config, stored, total), *totals]

    def _takes_tiles(self, stored: FourBitFormat, card: Card) -> bool:
        """That kernel needs whole blocks, and scales and zero points that fit 16 bits."""
        (tokens, k), first = self.x.shape, self.stored[0]
        if not (stored.packing.is_tiled and fewest_for_tiles(stored) <= tokens <= MAX_TOKENS):
            return False
        is_whole = self.widths[0] % TILE[0] == k % TILE[1] == 0
        is_whole = is_whole and k > TILE[1]  # Triton 3.6 fails on a loop of one step.
        is_whole = is_whole and all(weight.data_ptr() % 16 == 0 for weight in self.weights)
        codes = ("e5m3", "e8m0") if self.dtype == torch.bfloat16 else ("e5m3",)
        fits = stored.scale_dtype in (self.dtype, FP8) or stored.scale_code in codes
        fits = fits and stored.zero in range(16) and (first.zeros is None or first.has_packed_zeros)
        fits = fits and (first.offsets is None or first.offsets.dtype == self.dtype)
        return is_whole and fits and (card.capability == 90 or card.is_interpreter)

    def _as_words(self, plan: Plan) -> "FourBitLinear":
        """The same call in the dtypes that the kernel reads, on copies only if it must be."""
        stored, found = self.four_bit_format, dict[str, Any]()
        dense = stored.packing.is_tiled or stored.dtype != torch.int32
        for name in ("weights", "weight_scales", "weight_zeros", "weight_offsets", "biases"):
            tensors = getattr(self, name) or []
            fits = len({_strides(each) for each in tensors}) <= 1
            if name == "biases" or (name == "weights" and dense):
                fits = all(each.is_contiguous() for each in tensors)
            if name == "weights" and stored.dtype != torch.int32:
                fits = fits and all(
                    t.data_ptr() % 4 == t.storage_offset() % 4 == 0 for t in tensors
                )
            # Within a program's rows, offsets have 32 bits.
            spans = (64 * _strides(t)[0] + _strides(t)[-1] * t.shape[-1] for t in tensors)
            fits = fits and all(span < 2**31 for span in spans)
            found[name] = tensors if fits else [plan.call(dense_copy, each) for each in tensors]
            if not fits:
                found["constant_weights"] = False
        if stored.dtype != torch.int32:
            found["weights"] = [plan.call(_words, each) for each in found["weights"]]
        if stored.scale_code != "float" and stored.scale_dtype != torch.uint8:
            found["weight_scales"] = [plan.call(_bytes, each) for each in found["weight_scales"]]
        return replace(self, **found)

    def _launch_words(
        self, plan: Plan, config: FourBitConfig, stored: FourBitFormat, total: Tensor | None
    ) -> Tensor:
        # Gluon is experimental, so the other kernels must import without it.
        from fusion_kernels.linear.four_bit_kernel import four_bit_kernel

        (tokens, k), packing, weight = self.x.shape, stored.packing, self.weights[0]
        out = plan.empty((tokens, sum(self.widths)), self.dtype)
        strides = packing.strides(len(weight), k) if packing.is_tiled else _strides(weight)
        block_k, block_tokens = step_columns(stored), 8 if tokens <= 8 else FEW_TOKENS
        block = config.num_warps, config.block_n, block_k, block_tokens
        programs = self._blocks(config.block_n) * cdiv(tokens, block_tokens)
        plan.kernel(
            four_bit_kernel, programs + (0 if total is None else tokens), tokens=tokens, K=k,
            CONSTANT=self.constant_weights,
            FRAGMENTS=fragments(packing, strides, k, block), HELD=config.held,
            SPREAD=config.spread,
            BLOCK_TOKENS=block_tokens, BLOCK_N=config.block_n, BLOCK_K=block_k,
            WARPS=config.num_warps, num_warps=config.num_warps,
            **self._stored_arguments(stored), **self._prologue_arguments(total),
            **self._epilogue_arguments(out),
        )  # fmt: skip
        return out

    def _launch_tiles(self, plan: Plan, stored: FourBitFormat) -> Tensor:
        from fusion_kernels.linear.four_bit_gemm import four_bit_gemm_kernel

        (tokens, k), packing = self.x.shape, stored.packing
        out = plan.empty((tokens, sum(self.widths)), self.dtype)
        splits, block_tokens = tile_splits(self.sizes, HOPPER.sms), bucket(tokens)
        partial = self._empty_partial(plan, splits)
        across, stride = packing.strides(len(self.weights[0]), k)
        plan.kernel(
            four_bit_gemm_kernel, self._blocks(TILE[0]) * splits, x=self.x,
            x_stride=self.x.stride(0), partial=partial, tokens=tokens, K=k,
            TILES=tiles(packing, stride, block_tokens), BLOCK_N=TILE[0], BLOCK_K=TILE[1],
            BLOCK_TOKENS=block_tokens, SPLITS=splits, STAGES=min(k // TILE[1] // splits + 1, 4),
            CONSTANT=self.constant_weights, num_warps=TILE[0] // 16,
            TILE_WORDS=packing.words, TILE_STRIDE=across,
            **self._stored_arguments(stored), **self._epilogue_arguments(out),
        )  # fmt: skip
        replace(self, biases=[])._sum_splits(plan, partial, splits, out)
        return out

    def _stored_arguments(self, stored: FourBitFormat) -> dict[str, Any]:
        return {
            "FORMAT": _meaning(stored, self.stored[0], self.x.shape[1]),
            **by_sibling("w", self.weights),
            **by_sibling("s", self.weight_scales),
            **by_sibling("z", self.weight_zeros or self.weight_offsets or []),
            **by_sibling("f", self.weight_factors or []),
        }


def _meaning(stored: FourBitFormat, first: Stored, k: int) -> Meaning:
    def grid(values: Tensor, order: tuple[int, ...]) -> Grid:
        down, across = _strides(values)
        return Grid(Places.of(order, down), across)

    shifts, bits, order = None, None, stored.packing.zeros
    if first.offsets is not None:
        shifts = grid(first.offsets, stored.scale_order)
    elif first.zeros is not None and first.has_packed_zeros:
        (down, across), places = _strides(first.zeros), Places.of(order or (1, 2, 4), 1)
        words = Places(tuple(step // 8 * down for step in places.steps), places.stride // 8 * down)
        shifts, bits = Grid(words, across), Places(tuple(4 * (s % 8) for s in places.steps), 0)
    elif first.zeros is not None:
        shifts = grid(first.zeros, order)
    return Meaning(
        weight_type=stored.weight_type,
        zero=stored.zero + unpacking_base(stored.weight_type, stored.x_dtype),
        group=stored.block.columns or cdiv(k, 128) * 128,
        scale_code=stored.scale_code,
        factor_unit=stored.factor_unit,
        scales=grid(first.scales, stored.scale_order),
        shifts=shifts,
        has_offsets=first.offsets is not None,
        zero_nibbles=bits,
        biases=Places.of(stored.packing.row_scales, 1),
    )


def _strides(x: Tensor) -> tuple[int, ...]:
    return tuple(stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True))


def dense_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _words(x: Tensor) -> Tensor:
    return x.view(-1).view(torch.int32).view(len(x), -1)


def _bytes(x: Tensor) -> Tensor:
    return x.view(torch.uint8)


def _reordered(x: Tensor, order: Tensor) -> Tensor:
    return x.index_select(1, order)
