"""What `fused_linear` and `quant_matmul` share: siblings, the prologue and the epilogue."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from fusion_kernels.gate.gated_activation import Gate
from fusion_kernels.linear.config import FEW_TOKENS, LinearConfig, LinearSizes, bucket
from fusion_kernels.linear.tiles import Epilogue, sum_splits_kernel
from fusion_kernels.norm.add_rms_norm import launch_norm
from fusion_kernels.norm.norm import Norm
from fusion_kernels.quant.weight_format import ScaleBlock
from fusion_kernels.runtime.launch import Plan, cdiv
from fusion_kernels.runtime.op import Empty, Op, require, require_float, require_vector, widen

MAX_WEIGHTS = 3
SCHEMA = (
    "Tensor? x_residual=None, bool norm=False, Tensor? norm_weight=None, float eps=1e-06, "
    "float weight_offset=0.0, str? activation=None, float? limit=None, float alpha=1.0, "
    "float up_offset=0.0, Tensor? residual=None, bool constant_weights=False"
)
LATER_SCHEMA = "bool gated=True, float out_scale=1.0"
"""These follow each op's own arguments, which programs may give by position."""
_SUM_BLOCK = 128

LinearT = TypeVar("LinearT", bound="LinearOp")


@dataclass
class LinearOp(Op):
    """Returns `[out]`, or `[out, x + x_residual]`. `docs/ops.md` describes the arguments."""

    by_token: ClassVar[tuple[str, ...]] = ("x", "x_residual", "residual")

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
    gated: bool
    out_scale: float

    @property
    def gate(self) -> Gate | None:
        return self.function if self.gated else None

    @property
    def function(self) -> Gate | None:
        """The activation, with or without an up projection."""
        if self.activation is None:
            return None
        return Gate(self.activation, self.limit, self.alpha, self.up_offset)

    @property
    def normaliser(self) -> Norm:
        """What the prologue applies, with `norm`."""
        return Norm(self.norm_weight, self.eps, self.weight_offset)

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype:
        """Of the result, the biases and the residual."""

    @property
    def values_per_element(self) -> int:
        """How many columns of a weight one element of its tensor holds."""
        return 1

    @property
    def widths(self) -> list[int]:
        """The output columns that each weight gives; a gate's two halves count as one weight."""
        rows = [weight.shape[0] for weight in self.weights]
        return rows if self.gate is None else [sum(rows) // 2]

    @property
    def sizes(self) -> LinearSizes:
        tokens, k = self.x.shape
        return LinearSizes(bucket(tokens), sum(self.widths), k, self.gate is not None, self.norm)

    def check(self) -> None:
        x, weights = self.x, self.weights
        require(x.dim() == 2 and x.shape[1] > 0, "x must be [tokens, features], not {}", x.shape)
        count = len(weights)
        require(1 <= count <= MAX_WEIGHTS, "takes 1 to {} weights, not {}", MAX_WEIGHTS, count)
        require_float(x_residual=self.x_residual)
        packed = self.values_per_element
        for weight in weights:
            fits = weight.dim() == 2 and weight.shape[0] > 0
            fits = fits and weight.shape[1] * packed == x.shape[1]
            width = x.shape[1] if packed == 1 else f"{x.shape[1]} / {packed}"
            require(fits, "a weight must be [outputs, {}], not {}", width, weight.shape)
            first = weights[0].dtype
            require(weight.dtype == first, "weights mix {} and {}", first, weight.dtype)
        self.check_dtypes()
        require(len(self.biases) in (0, count), "give a bias for every weight or for none")
        for weight, bias in zip(weights, self.biases, strict=False):
            require_vector(weight.shape[0], bias=bias)
            require(bias.dtype == self.dtype, "a bias is {}, not {}", bias.dtype, self.dtype)
        self._check_prologue()
        self._check_epilogue()

    @abstractmethod
    def check_dtypes(self) -> None:
        """What `check` asks of x and the weights beyond their shapes."""

    @property
    def has_prologue(self) -> bool:
        return self.norm

    def _check_prologue(self) -> None:
        x, added = self.x, self.x_residual
        fits = (self.has_prologue or added is None) and (self.norm or self.norm_weight is None)
        require(fits, "a prologue needs norm=True")
        if added is not None:
            require(added.shape == x.shape, "x is {} but x_residual is {}", x.shape, added.shape)
        require_vector(x.shape[1], norm_weight=self.norm_weight)

    def _check_epilogue(self) -> None:
        if self.function is not None:
            self.function.check()
        is_plain = self.limit is None and self.up_offset == 0
        require(self.gated or is_plain, "limit and up_offset need gated=True")
        if self.gate is not None:
            rows = [weight.shape[0] for weight in self.weights]
            fits = rows in ([self.widths[0]] * 2, [2 * self.widths[0]])
            require(fits, "a gate needs two equal weights or halves, not {} rows", rows)
        if (residual := self.residual) is not None:
            shape = [self.x.shape[0], sum(self.widths)]
            fits = list(residual.shape) == shape and residual.dtype == self.dtype
            message = "residual must be {} of {}, not {} of {}"
            require(fits, message, shape, self.dtype, residual.shape, residual.dtype)

    def outputs(self, empty: Empty) -> list[Tensor]:
        return [empty((self.x.shape[0], sum(self.widths)), self.dtype), *self._total(empty)]

    def _total(self, empty: Empty) -> list[Tensor]:
        if self.x_residual is None:
            return []
        return [empty(self.x.shape, torch.promote_types(self.x.dtype, self.x_residual.dtype))]

    def prologue(self) -> tuple[Tensor, list[Tensor]]:
        """The definition of the layers' input, not rounded, and of `x + x_residual`."""
        x, totals = self._own_input(), []
        if self.x_residual is not None:
            x = x + widen(self.x_residual)
            totals.append(x.to(torch.promote_types(self.x.dtype, self.x_residual.dtype)))
        return self.normaliser.reference(x) if self.norm else x, totals

    def _own_input(self) -> Tensor:
        return widen(self.x)

    def epilogue(self, products: list[Tensor]) -> Tensor:
        """The definition of the result."""
        out = torch.cat(products, -1)
        if self.biases:
            out = out + widen(torch.cat(self.biases))
        if self.gate is not None:
            out = self.gate.reference(*out.tensor_split(2, -1))
        elif self.function is not None:
            out = self.function.reference(out, torch.ones_like(out))
        if self.out_scale != 1:
            out = out * self.out_scale
        if self.residual is not None:
            out = out + widen(self.residual)
        return out.to(self.dtype)

    def _kernels_can_read(self, strides: tuple[int, int] | None = None) -> bool:
        strides = strides or (self.weights[0].stride(0), 1)
        dense = all(bias.stride(0) == 1 for bias in self.biases)
        return dense and all(weight.stride() == strides for weight in self.weights)

    def _without_prologue(self: LinearT, plan: Plan, total: Tensor | None) -> LinearT:
        """Run the prologue as a kernel of its own, and return what is left to do."""
        if not self.norm:
            return self
        normed = plan.empty(self.x.shape, self.dtype)
        launch_norm(plan, self.x, self.x_residual, self.normaliser, normed, total)
        return replace(self, x=normed, x_residual=None, norm=False, norm_weight=None)

    def _launch_few_tokens(
        self, plan: Plan, config: LinearConfig, total: Tensor | None, **scales: Any
    ) -> Tensor:
        """`scales` are the kernel's arguments for weights that have any."""
        # Gluon is experimental, so the other kernels must import without it.
        from fusion_kernels.linear.few_tokens import few_tokens_kernel

        tokens = len(self.x)
        assert tokens <= FEW_TOKENS
        out = plan.empty((tokens, sum(self.widths)), self.dtype)
        unscaled = {
            **by_sibling("s", []), "SCALE_BLOCK": ScaleBlock(), "SCALE_STRIDES": (0, 0),
            "x_scales": None, "x_scale_strides": (0, 0), "X_GROUP": 0,
        }  # fmt: skip
        plan.kernel(
            few_tokens_kernel, self._blocks(config.block_n) + (0 if total is None else tokens),
            tokens=tokens, CONSTANT=self.constant_weights, HELD=config.num_stages,
            SPREAD=config.slices,
            BLOCK_TOKENS=8 if tokens <= 8 else FEW_TOKENS, BLOCK_N=config.block_n,
            BLOCK_K=config.block_k, WARPS=config.num_warps, num_warps=config.num_warps,
            **self._prologue_arguments(total), **self._weight_arguments(),
            **self._epilogue_arguments(out), **(scales or unscaled),
        )  # fmt: skip
        return out

    def _blocks(self, block_n: int) -> int:
        return sum(cdiv(width, block_n) for width in self.widths)

    def _weight_arguments(self) -> dict[str, Any]:
        sizes = {"K": self.x.shape[1], "ROW_STRIDE": self.weights[0].stride(0)}
        return {**by_sibling("w", self.weights), **sizes}

    def _prologue_arguments(self, total: Tensor | None) -> dict[str, Any]:
        return {
            "x": self.x,
            "x_residual": self.x_residual,
            "gain": self.norm_weight,
            "total": total,
            "x_strides": self.x.stride(),
            "x_residual_strides": (0, 0) if self.x_residual is None else self.x_residual.stride(),
            "gain_stride": self.normaliser.vector_strides[0],
            **(self.normaliser.arguments() if self.norm else {"eps": self.eps, "NORM": None}),
        }

    def _epilogue_arguments(self, out: Tensor) -> dict[str, Any]:
        function = self.activation, self.limit, self.alpha, self.up_offset
        return {
            **by_sibling("b", self.biases),
            "residual": self.residual,
            "out": out,
            "residual_strides": (0, 0) if self.residual is None else self.residual.stride(),
            **dict(zip(("N0", "N1", "N2"), [*self.widths, 0, 0], strict=False)),
            "EPILOGUE": Epilogue(*function, self.gate is not None, self.out_scale),
        }

    def _empty_partial(self, plan: Plan, splits: int) -> Tensor | None:
        shape = self.x.shape[0], splits * (1 if self.gate is None else 2), sum(self.widths)
        return plan.empty(shape, torch.float32) if splits > 1 else None

    def _sum_splits(self, plan: Plan, partial: Tensor | None, splits: int, out: Tensor) -> None:
        if partial is not None:
            plan.kernel(
                sum_splits_kernel, len(out) * self._blocks(_SUM_BLOCK), partial=partial,
                SPLITS=splits, BLOCK_N=_SUM_BLOCK, num_warps=1, **self._epilogue_arguments(out),
            )  # fmt: skip


def can_queue(x: Tensor) -> bool:
    """Whether the rows of a matrix consist of aligned runs of 16 bytes."""
    sizes = x.data_ptr(), x.stride(0) * x.itemsize, x.shape[1] * x.itemsize
    return x.stride(1) == 1 and x.stride(0) % 16 == 0 and all(size % 16 == 0 for size in sizes)


def by_sibling(prefix: str, tensors: Sequence[Tensor]) -> dict[str, Tensor | None]:
    return {f"{prefix}{i}": tensors[i] if i < len(tensors) else None for i in range(MAX_WEIGHTS)}
