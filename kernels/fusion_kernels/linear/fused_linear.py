"""`fusion.fused_linear`: a prologue, one or several linear layers on one input, an epilogue."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_kernels.cards.card import Card
from fusion_kernels.gate.gated_activation import launch_gate
from fusion_kernels.linear.base import LATER_SCHEMA, SCHEMA, LinearOp, can_queue
from fusion_kernels.linear.config import (
    CUBLAS,
    LinearConfig,
    LinearSizes,
    bucket,
    columns_config,
    linear_config,
)
from fusion_kernels.linear.kernels import gemm_kernel, gemv_kernel
from fusion_kernels.linear.prologue import Prologue, prologue_kernel
from fusion_kernels.norm.add_rms_norm import norm_config
from fusion_kernels.norm.norm import Norm
from fusion_kernels.runtime.launch import Plan, next_power_of_2
from fusion_kernels.runtime.op import register, require, require_float, require_vector, widen


@register
@dataclass
class FusedLinear(LinearOp):
    schema = (
        f"fused_linear(Tensor x, Tensor[] weights, Tensor[] biases, {SCHEMA}, {LATER_SCHEMA}, "
        "bool norm_centre=False, Tensor? norm_bias=None, float? x_eps=None, "
        "Tensor? x_weight=None, float x_weight_offset=0.0) -> Tensor[]"
    )

    norm_centre: bool
    norm_bias: Tensor | None
    x_eps: float | None
    x_weight: Tensor | None
    x_weight_offset: float

    @property
    def normaliser(self) -> Norm:
        return replace(super().normaliser, bias=self.norm_bias, centre=self.norm_centre)

    @property
    def has_prologue(self) -> bool:
        return self.norm or self.x_eps is not None

    @property
    def measures_first(self) -> bool:
        """Whether its prologue is one of `prologue.py`."""
        return self.norm_centre or self.norm_bias is not None or self.x_eps is not None

    @property
    def dtype(self) -> torch.dtype:
        return self.weights[0].dtype

    def check_dtypes(self) -> None:
        require_float(x=self.x, weights=self.dtype)
        message = "x is {} but the weights are {}"
        require(self.has_prologue or self.x.dtype == self.dtype, message, self.x.dtype, self.dtype)

    def _check_prologue(self) -> None:
        super()._check_prologue()
        require_vector(self.x.shape[1], norm_bias=self.norm_bias, x_weight=self.x_weight)
        is_plain = self.norm_bias is None and not self.norm_centre
        require(self.norm or is_plain, "norm_centre and norm_bias need norm=True")
        require(self.x_eps is not None or self.x_weight is None, "x_weight needs x_eps")
        require(self.x_eps is None or self.x_residual is not None, "x_eps needs x_residual")

    def _own_input(self) -> Tensor:
        if self.x_eps is None:
            return widen(self.x)
        return Norm(self.x_weight, self.x_eps, self.x_weight_offset).reference(self.x)

    def reference(self) -> list[Tensor]:
        x, totals = self.prologue()
        return [self.epilogue([F.linear(x, widen(weight)) for weight in self.weights]), *totals]

    @property
    def by_columns(self) -> bool:
        """Whether the weights are stored as `[inputs, outputs]`."""
        return self.weights[0].stride(1) != 1

    def config_for(self, sizes: LinearSizes, card: Card, tokens: int | None = None) -> LinearConfig:
        if self.by_columns:
            return columns_config(sizes, card)
        if self.dtype.itemsize > 2 and sizes.tokens > 1 and not card.is_interpreter:
            return CUBLAS  # The settings fill shared memory with 16-bit values.
        return linear_config(sizes, card, tokens)

    def launch(self, plan: Plan, config: LinearConfig | None = None) -> list[Tensor]:
        if self.x.shape[0] == 0:
            return self.outputs(plan.empty)
        config = config or self.config_for(self.sizes, plan.card, len(self.x))
        totals = self._total(plan.empty)
        total = totals[0] if totals else None
        if config.kernel == "cublas" or not self._can_read(config):
            left = self._without_prologue(plan, total)
            return [left._launch_cublas(plan, self.has_prologue), *totals]
        # The kernels scale by the norm after the product. Tensor cores would then be fed the
        # unnormalised `x * gain`, which can overflow float16.
        inline = config.inline_norm and config.splits == 1 and self.dtype != torch.float16
        if config.kernel == "gemv" or (inline and not self.measures_first):
            return [self._launch_triton(plan, config, total), *totals]
        return [self._without_prologue(plan, total)._launch_triton(plan, config, None), *totals]

    def _without_prologue(self, plan: Plan, total: Tensor | None) -> "FusedLinear":
        if not self.measures_first:
            return super()._without_prologue(plan, total)
        (tokens, k), out = self.x.shape, plan.empty(self.x.shape, self.dtype)
        rows = norm_config(1, k)
        plan.kernel(
            prologue_kernel, tokens, out=out, K=k, BLOCK_K=rows.block_width,
            num_warps=rows.num_warps, **self._prologue_arguments(total), **self._measuring(),
        )  # fmt: skip
        absent: dict[str, Any] = dict.fromkeys(
            ("x_residual", "norm_weight", "norm_bias", "x_eps", "x_weight")
        )
        return replace(self, x=out, norm=False, norm_centre=False, **absent)

    def _measuring(self) -> dict[str, Any]:
        """The arguments of `prologue.py`, beyond those of a plain norm."""
        x_stride = 1 if self.x_weight is None else self.x_weight.stride(0)
        constants = Prologue(
            self.norm_centre, self.normaliser.vector_strides[1], self.x_eps, self.x_weight_offset,
            x_stride,
        )  # fmt: skip
        prologue = constants if self.measures_first else None
        return {"x_gain": self.x_weight, "shift": self.norm_bias, "PROLOGUE": prologue}

    def _can_read(self, config: LinearConfig) -> bool:
        if config.kernel == "few_tokens":
            fits = self.dtype.itemsize == 2 and all(map(can_queue, self.weights))
            return fits and self._kernels_can_read()
        if not self.by_columns:
            return self._kernels_can_read()
        step = self.weights[0].stride(1)
        fits = config.kernel == "gemv" and step * (self.x.shape[1] + config.block_k) < 2**31
        return fits and self._kernels_can_read((1, step))

    def _launch_cublas(self, plan: Plan, x_is_scratch: bool) -> Tensor:
        layers = [(w, *self.biases[i : i + 1]) for i, w in enumerate(self.weights)]
        if self.gate is None and len(layers) > 1:
            packed = plan.empty((self.x.shape[0], sum(self.widths)), self.dtype)
            products = [plan.call(_linears_into, packed, self.x, *self.weights, *self.biases)]
        else:
            products = [plan.call(F.linear, self.x, *layer) for layer in layers]
        if x_is_scratch:
            plan.free(self.x)
        out = products[0]
        if self.gate is not None:
            up = products[1] if len(products) == 2 else None
            if up is None:
                out = plan.empty((self.x.shape[0], self.widths[0]), self.dtype)
            launch_gate(plan, products[0], up, self.gate, out)
        activation = None if self.gated else self.activation
        if activation is None and self.out_scale == 1:
            return out if self.residual is None else plan.call(Tensor.add_, out, self.residual)
        # What is left of the epilogue is that of a product whose one split is `out`.
        left = replace(self, weights=[out.t()], biases=[], activation=activation)
        left._sum_splits(plan, out, 1, out)
        return out

    def _launch_triton(self, plan: Plan, config: LinearConfig, total: Tensor | None) -> Tensor:
        if config.kernel == "few_tokens":
            return self._launch_few_tokens(plan, config, total)
        tokens, k = self.x.shape
        out = plan.empty((tokens, sum(self.widths)), self.dtype)
        blocks = self._blocks(config.block_n)
        shared = {
            **self._prologue_arguments(total),
            **self._weight_arguments(),
            **self._epilogue_arguments(out),
            "BLOCK_N": config.block_n,
            "BLOCK_K": config.block_k,
            "PREFETCH": min(config.prefetch, next_power_of_2(k)) // 64 if plan.pdl else 0,
            "EARLY_START": config.early_start,
            "num_warps": config.num_warps,
            "num_stages": config.num_stages,
        }
        adders = 0 if total is None else tokens  # Extra programs, which write x + x_residual.
        if config.kernel == "gemv":
            held = min(config.num_stages * config.block_k, k)
            plan.kernel(
                gemv_kernel, blocks + adders, COLUMN_STRIDE=self.weights[0].stride(1),
                CONSTANT=self.constant_weights, HELD=held, **shared, **self._measuring(),
            )  # fmt: skip
            return out
        partial = self._empty_partial(plan, config.splits)
        plan.kernel(
            gemm_kernel,
            blocks * config.splits + adders,
            partial=partial,
            tokens=tokens,
            BLOCK_TOKENS=max(bucket(tokens), 16),
            SLICES=config.slices,
            SPLITS=config.splits,
            **shared,
        )
        self._sum_splits(plan, partial, config.splits, out)
        return out


def _linears_into(out: Tensor, x: Tensor, *parameters: Tensor) -> Tensor:
    """Write each layer into its columns of `out`. The biases, if any, follow the weights."""
    weights = [p for p in parameters if p.dim() == 2]
    biases = parameters[len(weights) :]
    for i, columns in enumerate(out.split_with_sizes([w.shape[0] for w in weights], 1)):
        if biases:
            torch.addmm(biases[i], x, weights[i].t(), out=columns)
        else:
            torch.mm(x, weights[i].t(), out=columns)
    return out
