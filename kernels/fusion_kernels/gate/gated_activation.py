"""`fusion.gated_activation`: `activation(gate) * up`, the middle of a gated MLP."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.runtime import rows
from fusion_kernels.runtime.device_functions import (
    load,
    row_offsets,
    start_successor,
    store,
    wait_for_inputs,
)
from fusion_kernels.runtime.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.runtime.op import Empty, Op, register, require, require_float, widen
from fusion_kernels.runtime.rows import RowConfig

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu_squared", "sigmoid")


class Gate(NamedTuple):
    """`activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`."""

    activation: str
    limit: float | None
    alpha: float
    """SiLU is `x * sigmoid(alpha * x)`."""
    up_offset: float

    def check(self) -> None:
        name = self.activation
        require(name in ACTIVATIONS, "activation must be one of {}, not {!r}", ACTIVATIONS, name)
        require(self.alpha == 1 or name == "silu", "alpha applies to silu only, not to {}", name)
        require(self.limit is None or self.limit >= 0, "limit is negative: {}", self.limit)

    def reference(self, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = widen(gate), widen(up)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.activation == "silu":
            gate = gate * torch.sigmoid(self.alpha * gate)
        elif self.activation == "sigmoid":
            gate = gate.sigmoid()
        elif self.activation in ("relu", "relu_squared"):
            gate = gate.relu() ** (1 if self.activation == "relu" else 2)
        else:
            gate = F.gelu(gate, approximate="tanh" if self.activation == "gelu_tanh" else "none")
        return gate * (up + self.up_offset)


@register
@dataclass
class GatedActivation(Op):
    """Applies a `Gate`. Without `up`, the last dimension of `gate` holds both, the gate first."""

    schema = (
        'gated_activation(Tensor gate, Tensor? up=None, str activation="silu", float? limit=None, '
        "float alpha=1.0, float up_offset=0.0, ScalarType? out_dtype=None) -> Tensor"
    )

    gate: Tensor
    up: Tensor | None
    activation: str
    limit: float | None
    alpha: float
    up_offset: float
    out_dtype: torch.dtype | None

    @property
    def function(self) -> Gate:
        return Gate(self.activation, self.limit, self.alpha, self.up_offset)

    @property
    def dtype(self) -> torch.dtype:
        other = self.gate if self.up is None else self.up
        return self.out_dtype or torch.promote_types(self.gate.dtype, other.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, width = self.gate.shape
        return (*leading, width // 2 if self.up is None else width)

    def check(self) -> None:
        gate, up = self.gate, self.up
        require_float(gate=gate, up=up, out_dtype=self.out_dtype)
        rank = gate.dim()
        require(1 <= rank <= rows.MAX_RANK, "gate must have 1 to 4 dimensions, not {}", rank)
        if up is None:
            require(gate.shape[-1] % 2 == 0, "packed halves need an even width: {}", gate.shape)
        else:
            require(gate.shape == up.shape, "gate is {} but up is {}", gate.shape, up.shape)
        self.function.check()

    def outputs(self, empty: Empty) -> Tensor:
        return empty(self.shape, self.dtype)

    def reference(self) -> Tensor:
        gate, up = self.gate.tensor_split(2, -1) if self.up is None else (self.gate, self.up)
        return self.function.reference(gate, up).to(self.dtype)

    def launch(self, plan: Plan) -> Tensor:
        out = self.outputs(plan.empty)
        launch_gate(plan, self.gate, self.up, self.function, out)
        return out


def gate_config(count: int, width: int) -> RowConfig:
    block = 1024 if count <= 256 else 2048
    block_width = min(next_power_of_2(width), 1024 if width % block else block)
    return RowConfig(block // block_width, block_width, 4)


def launch_gate(
    plan: Plan, gate: Tensor, up: Tensor | None, function: Gate | None, out: Tensor
) -> None:
    """Gate into `out`, which may be `gate` itself when `up` is separate.

    Without a function, this copies `up`.
    """
    if out.numel() == 0:
        return
    width = out.shape[-1]
    count = out.numel() // width
    config = gate_config(count, width)
    sizes, (gate_strides, up_strides) = rows.flatten([gate, gate if up is None else up])
    plan.kernel(
        gated_activation_kernel,
        cdiv(count, config.block_rows) * cdiv(width, config.block_width),
        gate=gate,
        up=gate if up is None else up,
        out=out,
        count=count,
        sizes=sizes,
        gate_strides=gate_strides,
        up_strides=up_strides,
        UP_COLUMN=width if up is None else 0,
        WIDTH=width,
        BLOCK_ROWS=config.block_rows,
        BLOCK_WIDTH=config.block_width,
        num_warps=config.num_warps,
        GATE=function,
    )


@triton.jit
def _sigmoid(x: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    """`QUICK` takes half the instructions, and is off by a few units in float32's last place."""
    if QUICK:
        root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
        result = root * root
    else:
        result = tl.sigmoid(x)
    return result


@triton.jit
def apply_gate(
    gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr, QUICK: tl.constexpr = False
) -> tl.tensor:
    if GATE.limit is not None:
        gate = tl.minimum(gate, GATE.limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -GATE.limit, GATE.limit, tl.PropagateNan.ALL)
    if GATE.up_offset != 0:
        up += GATE.up_offset
    if GATE.activation == "silu":
        gate *= _sigmoid(GATE.alpha * gate, QUICK)
    elif GATE.activation == "sigmoid":
        gate = _sigmoid(gate, QUICK)
    elif GATE.activation == "gelu":
        gate *= 0.5 + 0.5 * tl.erf(0.7071067811865476 * gate)
    elif GATE.activation == "relu" or GATE.activation == "relu_squared":
        gate = tl.maximum(gate, 0.0, tl.PropagateNan.ALL)
        if GATE.activation == "relu_squared":
            gate *= gate
    else:  # (1 + tanh(u)) / 2 is sigmoid(2u).
        gate *= _sigmoid(gate * (1.5957691216057308 + 0.07135481627260025 * gate * gate), QUICK)
    return gate * up


@triton.jit(do_not_specialize=["count"])
def gated_activation_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    sizes: tl.tuple,
    gate_strides: tl.tuple,
    up_strides: tl.tuple,
    UP_COLUMN: tl.constexpr,
    GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes a tile of `BLOCK_ROWS` by `BLOCK_WIDTH` outputs."""
    ACROSS: tl.constexpr = (WIDTH + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    program = tl.program_id(0)
    row = (program // ACROSS).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = (program % ACROSS).to(tl.int64) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    mask = (row < count) & (column < WIDTH)
    start_successor(PDL)
    wait_for_inputs(PDL)

    gates = load(gate + row_offsets(row, sizes, gate_strides) + column * gate_strides[3], mask)
    ups = load(
        up + row_offsets(row, sizes, up_strides) + (UP_COLUMN + column) * up_strides[3], mask
    )
    result = ups if GATE is None else apply_gate(gates, ups, GATE)
    store(out + row * WIDTH + column, result, mask)
