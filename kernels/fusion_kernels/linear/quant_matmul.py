"""`fusion.quant_matmul`: `fused_linear` on 8-bit or 4-bit weights. With 8, x may be quantised."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_kernels.linear import base
from fusion_kernels.linear.base import by_sibling, can_queue
from fusion_kernels.linear.config import LinearConfig, bucket
from fusion_kernels.linear.four_bit import FourBitLinear, dense_copy
from fusion_kernels.linear.quant_config import SMALL_GEMM, QuantConfig, quant_config
from fusion_kernels.linear.quant_kernels import quant_gemm_kernel, quant_gemv_kernel
from fusion_kernels.quant import four_bit, quantiser
from fusion_kernels.quant.ops import NormQuant, Quantize
from fusion_kernels.quant.quantiser import LARGEST, Scheme, rounded
from fusion_kernels.quant.weight_format import WeightFormat, dequantised, scale_block
from fusion_kernels.runtime.launch import Plan, cdiv
from fusion_kernels.runtime.op import FLOATS, FP8, register, require, require_float


@register
@dataclass
class QuantMatmul(Scheme, FourBitLinear):
    schema = (
        "quant_matmul(Tensor x, Tensor[] weights, Tensor[] weight_scales, Tensor[] biases, "
        "Tensor? x_scales=None, bool quantize=False, ScalarType? out_dtype=None, "
        f"{base.SCHEMA}, {quantiser.SCHEMA}, ScalarType? norm_dtype=None, "
        f"{base.LATER_SCHEMA}, {four_bit.SCHEMA}) -> Tensor[]"
    )
    by_token = (*base.LinearOp.by_token, "x_scales")

    x_scales: Tensor | None
    quantize: bool
    out_dtype: torch.dtype | None
    norm_dtype: torch.dtype | None

    @property
    def dtype(self) -> torch.dtype:
        return self.out_dtype or self.x.dtype

    @property
    def source(self) -> torch.dtype:
        """What the quantiser's input is rounded to."""
        return self.norm_dtype or self.dtype if self.norm else torch.float32

    @property
    def weight_only(self) -> bool:
        return self.x_scales is None and not self.quantize

    @property
    def weight_format(self) -> WeightFormat:
        if self.weight_type is not None:
            return self.four_bit_format
        return WeightFormat.of(self.weights, self.weight_scales)

    @property
    def x_group(self) -> int:
        if self.x_scales is None:
            return self.group
        return WeightFormat.of([self.x], [self.x_scales]).block.columns

    def check_dtypes(self) -> None:
        x, steps = self.x, self.weights[0].dtype
        unused = self.static_scale is None and not self.shapes_a_scale
        if self.weight_type is not None:
            require(self.weight_only and unused, "with 4-bit weights, x cannot be quantised")
            return self.check_four_bits()
        self.check_no_four_bits()
        require(steps in LARGEST, "weights must be float8_e4m3fn or int8, not {}", steps)
        self._check_weight_scales()
        self.check_scheme(steps)
        require(self.quantize or unused, "the quantiser's options need quantize=True")
        if self.x_scales is None:
            require(x.dtype in FLOATS, "x is {}, so it needs x_scales", x.dtype)
        else:
            require(x.dtype == steps, "with x_scales, x must be {}, not {}", steps, x.dtype)
            require(not (self.quantize or self.norm), "x is quantised, so it takes no prologue")
            require(self.out_dtype is not None, "x is quantised, so give an out_dtype")
            sizes = self.x_scales.shape
            fits = len(sizes) == 2 and scale_block((1, x.shape[1]), (1, sizes[1])) is not None
            message = "x_scales must be [1 or tokens, 1 or groups of 64 or 128], not {}"
            require(fits and (sizes[0] == x.shape[0] or sizes[0] == 1), message, sizes)
        require_float(out_dtype=self.dtype, x_scales=self.x_scales, norm_dtype=self.norm_dtype)

    def _check_weight_scales(self) -> None:
        require(len(self.weight_scales) == len(self.weights), "give scales for every weight")
        for weight, scales in zip(self.weights, self.weight_scales, strict=True):
            require_float(weight_scales=scales)
            message = "scales of shape {} are not per tensor, channel or block of a {} weight"
            require(scale_block(weight.shape, scales.shape), message, scales.shape, weight.shape)
        for weight, scales in zip(self.weights, self.weight_scales, strict=True):
            alike = self.weight_format.fits(weight, scales)
            alike = alike and scales.dtype == self.weight_scales[0].dtype
            require(alike, "the weights' scales differ in their blocks or their dtype")

    def reference(self) -> list[Tensor]:
        if self.weight_type is not None:
            return self.four_bit_reference()
        exact = self.weight_scales[0].dtype == torch.float64
        wide, totals = torch.float64 if exact else torch.float32, list[Tensor]()
        x, x_scales = self.x, self.x_scales
        if x_scales is None:
            x, totals = self.prologue()
        if self.quantize:
            x = rounded(x, self.source)
            x, x_scales = self.quantised(x, self.weights[0].dtype)
        if x_scales is not None:
            x = dequantised(x, x_scales, wide)
        pairs = zip(self.weights, self.weight_scales, strict=True)
        weights = [self.weight_format.dequantised(*pair, wide) for pair in pairs]
        return [self.epilogue([F.linear(x, weight) for weight in weights]), *totals]

    def launch(self, plan: Plan, config: Any = None) -> list[Tensor]:
        """`config` is a `QuantConfig`, or for 4-bit weights a `FourBitConfig`."""
        if self.x.shape[0] == 0:
            return self.outputs(plan.empty)
        if self.weight_type is not None:
            return self.launch_four_bits(plan, config)
        stored = self.weight_format
        require(stored.dtype != FP8 or plan.card.has_fp8, "{} has no FP8", plan.card.arch)
        grouped = bool(self.x_group or stored.block.columns)
        x_bytes = (self.dtype if self.norm else self.x).itemsize if self.weight_only else 1
        facts = grouped, x_bytes, plan.card, len(self.x), stored.dtype == FP8
        config = config or quant_config(self.sizes, *facts)
        call = self._readable(plan)
        if config.kernel == "few_tokens" and not all(map(can_queue, call.weights)):
            config = SMALL_GEMM
        if config.kernel == "inline":
            totals = self._total(plan.empty)
            return [call._launch_gemv(plan, config, totals[0] if totals else None), *totals]
        call, totals = call._after_producer(plan)
        if config.kernel == "gemv":
            return [call._launch_gemv(plan, config, None), *totals]
        if config.kernel == "gemm":
            return [call._launch_gemm(plan, config), *totals]
        block = config.block_n, call._unscaled_columns(config)
        tiles = LinearConfig("few_tokens", *block, config.num_warps, config.stages, config.folds)
        return [call._launch_few_tokens(plan, tiles, None, **call._scale_arguments()), *totals]

    def _readable(self, plan: Plan) -> "QuantMatmul":
        """The same call, on copies if the kernels cannot read the parameters where they are."""
        if self._kernels_can_read() and len(self._scale_strides()) == 1:
            return self
        copies: dict[str, Any] = {
            name: [plan.call(dense_copy, tensor) for tensor in getattr(self, name)]
            for name in ("weights", "weight_scales", "biases")
        }
        return replace(self, constant_weights=False, **copies)

    def _scale_strides(self) -> set[tuple[int, ...]]:
        return set(map(self.weight_format.scale_strides, self.weight_scales))

    def _after_producer(self, plan: Plan) -> tuple["QuantMatmul", list[Tensor]]:
        """Run the prologue and the quantiser as one kernel, and return what is left to do."""
        if not self.quantize:
            totals = self._total(plan.empty)
            return self._without_prologue(plan, totals[0] if totals else None), totals
        # The product reads one group's scales of all tokens at a time.
        scheme = {**self.scheme(), "dtype": self.weights[0].dtype, "column_major": True}
        if self.norm:
            norm = self.x_residual, self.norm_weight, self.eps, self.weight_offset, None
            x, x_scales, *totals = NormQuant.bind(self.x, *norm, self.source, **scheme).launch(plan)
        else:
            x, x_scales, *totals = Quantize.bind(self.x, **scheme).launch(plan)
        x_scales = plan.call(Tensor.t, x_scales)
        left = replace(self, x_residual=None, norm=False, norm_weight=None, quantize=False)
        return replace(left, x=x, x_scales=x_scales, out_dtype=self.dtype), totals

    def _scale_arguments(self) -> dict[str, Any]:
        x_scales, strides = self.x_scales, (0, 0)
        if x_scales is not None:
            strides = x_scales.stride(0) * (len(x_scales) > 1), x_scales.stride(1)
        return {
            **by_sibling("s", self.weight_scales),
            "SCALE_BLOCK": self.weight_format.block,
            "SCALE_STRIDES": self._scale_strides().pop(),
            "x_scales": x_scales,
            "x_scale_strides": strides,
            "X_GROUP": self.x_group,
        }

    def _arguments(self, config: QuantConfig, out: Tensor) -> dict[str, Any]:
        return {
            **self._weight_arguments(),
            **self._scale_arguments(),
            **self._epilogue_arguments(out),
            "BLOCK_N": config.block_n,
            "num_warps": config.num_warps,
        }

    def _unscaled_columns(self, config: QuantConfig) -> int:
        """The part of a tile in which no scale changes."""
        return min(filter(None, (config.block_k, self.x_group, self.weight_format.block.columns)))

    def _launch_gemv(self, plan: Plan, config: QuantConfig, total: Tensor | None) -> Tensor:
        out = plan.empty((1, sum(self.widths)), self.dtype)
        steps = self.weights[0].dtype
        scheme = self.constants(steps, self.source, plan.card) if self.quantize else None
        plan.kernel(
            quant_gemv_kernel, self._blocks(config.block_n) + (total is not None),
            scale=self.static_scale, scale_ub=self.scale_ub, SCHEME=scheme,
            CONSTANT=self.constant_weights, BLOCK_K=config.block_k,
            HELD=min(config.stages, cdiv(self.x.shape[1], config.block_k)),
            **self._prologue_arguments(total), **self._arguments(config, out),
        )  # fmt: skip
        return out

    def _launch_gemm(self, plan: Plan, config: QuantConfig) -> Tensor:
        tokens = len(self.x)
        out = plan.empty((tokens, sum(self.widths)), self.dtype)
        partial = self._empty_partial(plan, config.splits)
        block_tokens = min(max(bucket(tokens), 16), config.block_tokens)
        block_k, arguments = self._unscaled_columns(config), self._arguments(config, out)
        token_stride, group_stride = arguments.pop("x_scale_strides")
        plan.kernel(
            quant_gemm_kernel,
            self._blocks(config.block_n) * config.splits * cdiv(tokens, block_tokens),
            x=self.x, x_strides=self.x.stride(), partial=partial, tokens=tokens,
            BLOCK_TOKENS=block_tokens, BLOCK_K=block_k, TILES=config.block_k // block_k,
            FOLDS=config.folds, SPLITS=config.splits, STAGES=config.stages,
            x_token_stride=token_stride, x_group_stride=group_stride, **arguments,
        )  # fmt: skip
        self._sum_splits(plan, partial, config.splits, out)
        return out
