"""`fusion.fused_linear`: a prologue, one or several linear layers on one input, an epilogue."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_kernels.add_rms_norm import launch_norm, require_vector, rms_norm
from fusion_kernels.gated_activation import Gate, launch_gate
from fusion_kernels.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.linear.config import LinearConfig, Problem, bucket, linear_config
from fusion_kernels.linear.kernels import gemm_kernel, gemv_kernel, sum_splits_kernel
from fusion_kernels.op import Empty, Op, register, require, require_float, widen

MAX_WEIGHTS = 3
_SUM_BLOCK = 128


@register
@dataclass
class FusedLinear(Op):
    """Returns `[out]`, or `[out, x + x_residual]`. `docs/ops.md` describes the arguments."""

    schema = (
        "fused_linear(Tensor x, Tensor[] weights, Tensor[] biases, Tensor? x_residual=None, "
        "bool norm=False, Tensor? norm_weight=None, float eps=1e-06, float weight_offset=0.0, "
        "str? activation=None, float? limit=None, float alpha=1.0, float up_offset=0.0, "
        "Tensor? residual=None, bool constant_weights=False) -> Tensor[]"
    )

    x: Tensor
    weights: list[Tensor]
    biases: list[Tensor]
    x_residual: Tensor | None
    norm: bool
    norm_weight: Tensor | None
    eps: float
    weight_offset: float
    activation: str | None
    limit: float | None
    alpha: float
    up_offset: float
    residual: Tensor | None
    constant_weights: bool

    @property
    def gate(self) -> Gate | None:
        if self.activation is None:
            return None
        return Gate(self.activation, self.limit, self.alpha, self.up_offset)

    @property
    def dtype(self) -> torch.dtype:
        return self.weights[0].dtype

    @property
    def widths(self) -> list[int]:
        """The output columns that each weight gives; a gate's two halves count as one weight."""
        rows = [weight.shape[0] for weight in self.weights]
        return rows if self.gate is None else [sum(rows) // 2]

    @property
    def problem(self) -> Problem:
        tokens, k = self.x.shape
        return Problem(bucket(tokens), sum(self.widths), k, self.gate is not None, self.norm)

    def check(self) -> None:
        x, weights = self.x, self.weights
        require(x.dim() == 2 and x.shape[1] > 0, "x must be [tokens, features], not {}", x.shape)
        count = len(weights)
        require(1 <= count <= MAX_WEIGHTS, "takes 1 to {} weights, not {}", MAX_WEIGHTS, count)
        require_float(x=x, weights=self.dtype, x_residual=self.x_residual)
        for weight in weights:
            fits = weight.dim() == 2 and weight.shape[0] > 0 and weight.shape[1] == x.shape[1]
            require(fits, "a weight must be [outputs, {}], not {}", x.shape[1], weight.shape)
            require(weight.dtype == self.dtype, "weights mix {} and {}", self.dtype, weight.dtype)
        require(len(self.biases) in (0, count), "give a bias for every weight or for none")
        for weight, bias in zip(weights, self.biases, strict=False):
            require_vector(weight.shape[0], bias=bias)
            require(bias.dtype == self.dtype, "a bias is {}, not {}", bias.dtype, self.dtype)
        self._check_prologue()
        self._check_epilogue()

    def _check_prologue(self) -> None:
        x, added = self.x, self.x_residual
        if not self.norm:
            require(added is None and self.norm_weight is None, "a prologue needs norm=True")
            require(x.dtype == self.dtype, "x is {} but the weights are {}", x.dtype, self.dtype)
        if added is not None:
            require(added.shape == x.shape, "x is {} but x_residual is {}", x.shape, added.shape)
        require_vector(x.shape[1], norm_weight=self.norm_weight)

    def _check_epilogue(self) -> None:
        if self.gate is not None:
            self.gate.check()
            rows = [weight.shape[0] for weight in self.weights]
            fits = rows in ([self.widths[0]] * 2, [2 * self.widths[0]])
            require(fits, "a gate needs two equal weights or halves, not {} rows", rows)
        if (residual := self.residual) is not None:
            shape = [self.x.shape[0], sum(self.widths)]
            fits = list(residual.shape) == shape and residual.dtype == self.dtype
            problem = "residual must be {} of {}, not {} of {}"
            require(fits, problem, shape, self.dtype, residual.shape, residual.dtype)

    def outputs(self, empty: Empty) -> list[Tensor]:
        return [empty((self.x.shape[0], sum(self.widths)), self.dtype), *self._total(empty)]

    def _total(self, empty: Empty) -> list[Tensor]:
        if self.x_residual is None:
            return []
        return [empty(self.x.shape, torch.promote_types(self.x.dtype, self.x_residual.dtype))]

    def reference(self) -> list[Tensor]:
        x, totals = widen(self.x), []
        if self.x_residual is not None:
            x = x + widen(self.x_residual)
            totals.append(x.to(torch.promote_types(self.x.dtype, self.x_residual.dtype)))
        if self.norm:
            x = rms_norm(x, self.norm_weight, None, self.eps, self.weight_offset)
        out = torch.cat([F.linear(x, widen(weight)) for weight in self.weights], -1)
        if self.biases:
            out = out + widen(torch.cat(self.biases))
        if self.gate is not None:
            out = self.gate.reference(*out.tensor_split(2, -1))
        if self.residual is not None:
            out = out + widen(self.residual)
        return [out.to(self.dtype), *totals]

    def launch(self, plan: Plan, config: LinearConfig | None = None) -> list[Tensor]:
        if self.x.shape[0] == 0:
            return self.outputs(plan.empty)
        config = config or linear_config(self.problem, plan.card)
        totals = self._total(plan.empty)
        total = totals[0] if totals else None
        if config.kernel == "cublas" or not self._kernels_can_read():
            return [self._without_prologue(plan, total)._launch_cublas(plan, self.norm), *totals]
        # The kernels scale by the norm after the product. Tensor cores would then be fed the
        # unnormalised `x * gain`, which can overflow float16.
        inline = config.inline_norm and config.splits == 1 and self.dtype != torch.float16
        if config.kernel == "gemv" or inline:
            return [self._launch_triton(plan, config, total), *totals]
        return [self._without_prologue(plan, total)._launch_triton(plan, config, None), *totals]

    def _kernels_can_read(self) -> bool:
        row_stride = self.weights[0].stride(0)
        dense = all(bias.stride(0) == 1 for bias in self.biases)
        return dense and all(weight.stride() == (row_stride, 1) for weight in self.weights)

    def _without_prologue(self, plan: Plan, total: Tensor | None) -> "FusedLinear":
        """Run the prologue as a kernel of its own, and return what is left to do."""
        if not self.norm:
            return self
        normed = plan.empty(self.x.shape, self.dtype)
        launch_norm(
            plan, self.x, self.x_residual, self.norm_weight, None, self.eps, self.weight_offset,
            normed, total,
        )  # fmt: skip
        return replace(self, x=normed, x_residual=None, norm=False, norm_weight=None)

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
        return out if self.residual is None else plan.call(Tensor.add_, out, self.residual)

    def _launch_triton(self, plan: Plan, config: LinearConfig, total: Tensor | None) -> Tensor:
        (tokens, k), widths = self.x.shape, self.widths
        out = plan.empty((tokens, sum(widths)), self.dtype)
        blocks = sum(cdiv(width, config.block_n) for width in widths)
        epilogue = self._epilogue_arguments(out)
        shared = {
            "x": self.x,
            "x_residual": self.x_residual,
            "gain": self.norm_weight,
            "total": total,
            **dict(zip(("w0", "w1", "w2"), _padded(self.weights), strict=True)),
            "x_strides": self.x.stride(),
            "x_residual_strides": (0, 0) if self.x_residual is None else self.x_residual.stride(),
            "gain_stride": 1 if self.norm_weight is None else self.norm_weight.stride(0),
            "eps": self.eps,
            "NORM": self.norm,
            "WEIGHT_OFFSET": self.weight_offset,
            "K": k,
            "ROW_STRIDE": self.weights[0].stride(0),
            "BLOCK_N": config.block_n,
            "BLOCK_K": config.block_k,
            "PREFETCH": min(config.prefetch, next_power_of_2(k)) // 64 if plan.pdl else 0,
            "EARLY_START": config.early_start,
            "num_warps": config.num_warps,
            "num_stages": config.num_stages,
            **epilogue,
        }
        adders = 0 if total is None else tokens  # Extra programs, which write x + x_residual.
        if config.kernel == "gemv":
            held = min(config.num_stages * config.block_k, k)
            plan.kernel(
                gemv_kernel, blocks + adders, CONSTANT=self.constant_weights, HELD=held, **shared
            )
            return out
        partial = None
        if config.splits > 1:
            halves = 1 if self.gate is None else 2
            partial = plan.empty((tokens, config.splits * halves, sum(widths)), torch.float32)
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
        if partial is not None:
            plan.kernel(
                sum_splits_kernel,
                tokens * sum(cdiv(width, _SUM_BLOCK) for width in widths),
                partial=partial,
                SPLITS=config.splits,
                BLOCK_N=_SUM_BLOCK,
                num_warps=1,
                **epilogue,
            )
        return out

    def _epilogue_arguments(self, out: Tensor) -> dict[str, Any]:
        no_gate = dict.fromkeys(("ACTIVATION", "LIMIT", "ALPHA", "UP_OFFSET"))
        return {
            **dict(zip(("b0", "b1", "b2"), _padded(self.biases), strict=True)),
            "residual": self.residual,
            "out": out,
            "residual_strides": (0, 0) if self.residual is None else self.residual.stride(),
            **dict(zip(("N0", "N1", "N2"), [*self.widths, 0, 0], strict=False)),
            **(no_gate if self.gate is None else self.gate.constants()),
        }


def _padded(tensors: list[Tensor]) -> list[Tensor | None]:
    return [*tensors, *[None] * (MAX_WEIGHTS - len(tensors))]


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
