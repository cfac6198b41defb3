"""`fusion.moe_experts`: each token through the gated MLPs that it chose, and their weighted sum."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_kernels.gate.gated_activation import Gate
from fusion_kernels.moe.align import MoeAlign, check_ids
from fusion_kernels.moe.config import ExpertsConfig, ExpertsSizes, Tiles, experts_config
from fusion_kernels.moe.kernels import down_kernel, grouped_kernel, up_kernel
from fusion_kernels.moe.route import MAX_CHOSEN, MAX_EXPERTS
from fusion_kernels.moe.weighted_sum import MoeSum
from fusion_kernels.quant.weight_format import WeightFormat, scale_block
from fusion_kernels.runtime.launch import Plan, cdiv
from fusion_kernels.runtime.op import FP8, Empty, Op, register, require, require_float, widen
from fusion_kernels.runtime.rows import strides_of


class _Order(NamedTuple):
    """`ORDER` in the kernels: how the rows of gate and up lie in one weight."""

    interleaved: bool
    up_first: int


class _Layer(NamedTuple):
    """One linear layer of all the experts."""

    weight: Tensor
    scales: Tensor | None
    bias: Tensor | None

    def check(self, name: str, dtype: torch.dtype) -> None:
        weight, scales, bias = self
        require_float(**{f"{name}_scales": scales, f"{name}_bias": bias})
        message = "{} must be x's {}, or float8_e4m3fn with scales, not {}"
        require(
            weight.dtype == (dtype if scales is None else FP8), message, name, dtype, weight.dtype
        )
        if scales is not None:
            fits = scales.dim() == 3 and scales.shape[0] == weight.shape[0]
            message = "{}_scales {} are not per tensor, channel or block of each expert of {}"
            fits = fits and scale_block(weight.shape[1:], scales.shape[1:]) is not None
            require(fits, message, name, scales.shape, weight.shape)
        if bias is not None:
            message = "{}_bias must be {}, not {}"
            require(bias.shape == weight.shape[:2], message, name, weight.shape[:2], bias.shape)

    def reference(self, x: Tensor, expert: int) -> Tensor:
        weight = self.weight[expert]
        if self.scales is not None:
            weight = self.format.dequantised(weight, self.scales[expert], x.dtype)
        return F.linear(x, widen(weight), None if self.bias is None else widen(self.bias[expert]))

    @property
    def format(self) -> WeightFormat:
        return WeightFormat.of([self.weight], [self.scales])

    def arguments(self, n: int, tiles: Tiles) -> dict[str, Any]:
        strides = *self.weight.stride(), *strides_of(self.scales, 3), *strides_of(self.bias, 2)
        return {
            **self._asdict(),
            "LAYOUT": (*strides, *self.format.block),
            "N": n,
            "K": self.weight.shape[2],
            "BLOCK_N": tiles.block_n,
            "BLOCK_K": tiles.block_k,
            "num_warps": tiles.num_warps,
        }


def gate_and_up(both: Tensor, interleaved: bool, up_first: int) -> tuple[Tensor, ...]:
    """The two projections, which lie along axis 1."""
    if up_first:
        return tuple(x.flatten(1, 2) for x in both.unflatten(1, (-1, 2, up_first)).unbind(2))[::-1]
    return (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)


def check_choices(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    require_float(x=x, weights=weights)
    require(x.dim() == 2, "x must be [tokens, hidden], not {}", x.shape)
    fits = weights.dim() == 2 and weights.shape[0] == x.shape[0]
    require(fits, "weights must be [{}, top_k], not {}", x.shape[0], weights.shape)
    require(0 < weights.shape[1] <= MAX_CHOSEN, "top_k is not in 1..{}", MAX_CHOSEN)
    check_ids(ids, weights.shape)


def mixture(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: int,
    layers: Sequence[Callable[[Tensor, int], Tensor]],
    gate: Gate,
    interleaved: bool,
    up_first: int = 0,
) -> Tensor:
    """The reference. Each of the two `layers` takes rows and the number of an expert."""
    wide = widen(x)
    parts = wide.new_zeros(*ids.shape, x.shape[1])
    for expert in set(ids.flatten().tolist()) & set(range(experts)):
        chosen = (ids == expert).nonzero(as_tuple=True)
        both = gate_and_up(layers[0](wide[chosen[0]], expert), interleaved, up_first)
        parts[chosen] = layers[1](widen(gate.reference(*both).to(x.dtype)), expert)
    return MoeSum(parts, weights, ids, experts, x.dtype).reference()


@register
@dataclass
class MoeExperts(Op):
    """Returns [tokens, hidden]. `docs/ops.md` describes the arguments."""

    schema = (
        "moe_experts(Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down, "
        "Tensor? gate_up_scales=None, Tensor? down_scales=None, Tensor? gate_up_bias=None, "
        'Tensor? down_bias=None, str activation="silu", float? limit=None, float alpha=1.0, '
        "float up_offset=0.0, bool interleaved=False, int up_first=0) -> Tensor"
    )
    by_token = ("x", "ids", "weights")

    x: Tensor
    ids: Tensor
    weights: Tensor
    gate_up: Tensor
    down: Tensor
    gate_up_scales: Tensor | None
    down_scales: Tensor | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: str
    limit: float | None
    alpha: float
    up_offset: float
    interleaved: bool
    up_first: int

    @property
    def gate(self) -> Gate:
        return Gate(self.activation, self.limit, self.alpha, self.up_offset)

    @property
    def layers(self) -> tuple[_Layer, _Layer]:
        first = _Layer(self.gate_up, self.gate_up_scales, self.gate_up_bias)
        return first, _Layer(self.down, self.down_scales, self.down_bias)

    @property
    def sizes(self) -> ExpertsSizes:
        is_dense = self.gate_up.stride(2) == self.down.stride(2) == 1
        size = max(self.gate_up.itemsize, self.down.itemsize)
        (tokens, top_k), (experts, hidden, inner) = self.ids.shape, self.down.shape
        return ExpertsSizes(tokens, top_k, experts, hidden, inner, size, is_dense)

    def check(self) -> None:
        x, down = self.x, self.down
        check_choices(x, self.ids, self.weights)
        fits = down.dim() == 3 and down.shape[1] == x.shape[1] and down.numel() > 0
        require(fits, "down must be [experts, {}, inner], not {}", x.shape[1], down.shape)
        require(down.shape[0] <= MAX_EXPERTS, "it takes at most {} experts", MAX_EXPERTS)
        wanted = torch.Size((down.shape[0], 2 * down.shape[2], x.shape[1]))
        message = "gate_up must be {}, not {}"
        require(self.gate_up.shape == wanted, message, wanted, self.gate_up.shape)
        for name, layer in zip(("gate_up", "down"), self.layers, strict=True):
            layer.check(name, x.dtype)
        self.gate.check()
        if self.up_first:
            message = "up_first must divide the inner size {}, not be {}"
            fits = self.up_first > 0 and down.shape[2] % self.up_first == 0
            require(fits, message, down.shape[2], self.up_first)
            require(not self.interleaved, "interleaved and up_first exclude each other")

    def outputs(self, empty: Empty) -> Tensor:
        return empty(self.x.shape, self.x.dtype)

    def reference(self) -> Tensor:
        layers = [layer.reference for layer in self.layers]
        given = self.x, self.ids, self.weights, len(self.down)
        return mixture(*given, layers, self.gate, self.interleaved, self.up_first)

    def launch(self, plan: Plan, config: ExpertsConfig | None = None) -> Tensor:
        if len(self.x) == 0:
            return self.outputs(plan.empty)
        is_fp8 = FP8 in (self.gate_up.dtype, self.down.dtype)
        require(plan.card.has_fp8 or not is_fp8, "{} has no FP8", plan.card.arch)
        config = config or experts_config(self.sizes, plan.card)
        middle = plan.empty((self.ids.numel(), self.down.shape[2]), self.x.dtype)
        launch = self._launch_in_blocks if config.block_choices else self._launch_singly
        gate = {"GATE": self.gate, "ORDER": _Order(self.interleaved, self.up_first)}
        return launch(plan, config, middle, gate)

    def _launch_singly(
        self, plan: Plan, config: ExpertsConfig, middle: Tensor, gate: Any
    ) -> Tensor:
        out, (first, second) = self.outputs(plan.empty), self.layers
        (tokens, top_k), (experts, hidden, inner) = self.ids.shape, self.down.shape
        table = {"ids": self.ids, "id_strides": self.ids.stride(), "TOP_K": top_k}
        plan.kernel(
            up_kernel, len(middle) * cdiv(inner, config.up.block_n),
            x=self.x, x_strides=self.x.stride(), out=middle, EXPERTS=experts, **gate,
            **table, **first.arguments(inner, config.up),
        )  # fmt: skip
        plan.kernel(
            down_kernel, tokens * cdiv(hidden, config.down.block_n),
            x=middle, shares=self.weights, share_strides=self.weights.stride(), out=out,
            HELD=min(config.down.stages, top_k * cdiv(inner, config.down.block_k)), EXPERTS=experts,
            **table, **second.arguments(hidden, config.down),
        )  # fmt: skip
        return out

    def _launch_in_blocks(
        self, plan: Plan, config: ExpertsConfig, middle: Tensor, gate: Any
    ) -> Tensor:
        (tokens, top_k), (experts, hidden, inner) = self.ids.shape, self.down.shape
        choices, owners, _ = MoeAlign(self.ids, experts, config.block_choices, None).launch(plan)
        parts = plan.empty((tokens, top_k, hidden), torch.float32)
        steps = (self.x, middle, inner, config.up), (middle, parts, hidden, config.down)
        for layer, (x, out, n, tiles) in zip(self.layers, steps, strict=True):
            arguments = layer.arguments(n, tiles)
            longest = (
                32 if x.dtype == torch.float32 else layer.format.block.columns or tiles.block_k
            )
            arguments["BLOCK_K"] = min(tiles.block_k, longest)
            plan.kernel(
                grouped_kernel, len(owners) * cdiv(n, tiles.block_n),
                x=x, x_strides=x.stride(), choices=choices, block_experts=owners, out=out,
                count=len(middle), **(gate if out is middle else dict.fromkeys(gate)),
                SHARED_BY=top_k if out is middle else 1, BLOCK_CHOICES=config.block_choices,
                num_stages=tiles.stages, **arguments,
            )  # fmt: skip
        return MoeSum(parts, self.weights, self.ids, experts, self.x.dtype).launch(plan)
