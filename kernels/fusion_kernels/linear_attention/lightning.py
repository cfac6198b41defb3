"""`fusion.lightning_attention` and `lightning_step`: linear attention that decays by head."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_kernels.attention.ragged import check_indices
from fusion_kernels.cards.card import Card
from fusion_kernels.linear_attention.kernels import block_kernel, step_kernel
from fusion_kernels.runtime.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.runtime.op import Empty, Op, register, require, require_float, widen
from fusion_kernels.runtime.rows import strides_of

MAX_HEAD_DIM = 256
_OPTIONS = "float scale=1.0, bool silu=False"


@dataclass(frozen=True)
class LightningConfig:
    block_v: int
    num_warps: int = 4
    block_tokens: int = 1
    num_stages: int = 1


def step_config(heads: int, card: Card) -> LightningConfig:
    """`heads` counts those of all requests."""
    if card.is_interpreter:
        return LightningConfig(256)
    return LightningConfig(32 if heads <= 256 else 64, 8)


def block_config(k_dim: int, dtype: torch.dtype, card: Card) -> LightningConfig:
    """Blocks of 64 tokens are up to twice as fast on Hopper, but make all four products `wgmma`.

    One such kernel made an illegal access there, as others have that ptxas before 13.1 assembled
    (triton-lang/triton#11366).
    """
    if card.is_interpreter:
        return LightningConfig(256, block_tokens=32)
    if not card.has_large_tiles or dtype != torch.bfloat16 or k_dim > 128:
        return LightningConfig(32, 4, 32 if k_dim <= 128 else 16)
    return LightningConfig(64, 4, 32, 3)


@dataclass
class _Lightning(Op):
    q: Tensor
    k: Tensor
    v: Tensor
    slopes: Tensor
    state: Tensor
    scale: float
    silu: bool

    def check(self) -> None:
        q, k, v, state = self.q, self.k, self.v, self.state
        require_float(q=q, slopes=self.slopes, state=state)
        require(q.dim() == 3, "q must be [tokens, heads, head_dim], not {}", q.shape)
        require(k.shape == q.shape, "q is {} but k is {}", q.shape, k.shape)
        require(v.shape[:-1] == q.shape[:2], "v {} does not go with q {}", v.shape, q.shape)
        require(
            q.dtype == k.dtype == v.dtype, "q, k and v are {}, {} and {}", q.dtype, k.dtype, v.dtype
        )
        for size in (q.shape[2], v.shape[2]):
            require(0 < size <= MAX_HEAD_DIM, "head size {} is not in 1..{}", size, MAX_HEAD_DIM)
        cell, message = (*q.shape[1:], v.shape[2]), "the state must be [slots, {}, {}, {}], not {}"
        require(state.shape[1:] == cell, message, *cell, state.shape)
        message = "slopes must have one value for each of {} heads, not shape {}"
        require(self.slopes.shape == cell[:1], message, cell[0], self.slopes.shape)
        require(math.isfinite(self.scale), "scale must be finite, not {}", self.scale)

    def advance(self, held: Tensor, token: int | slice) -> tuple[Tensor, Tensor]:
        """The definition: a token's output, and the state after it."""
        q, k, v = (widen(x[token]) for x in (self.q, self.k, self.v))
        if self.silu:
            q, k, v = F.silu(q), F.silu(k), F.silu(v)
        held = widen(self.slopes).neg().exp()[:, None, None] * held + k[..., None] * v[..., None, :]
        return (q[..., None] * held).sum(-2) * self.scale, held

    def kernel_arguments(self, out: Tensor, config: LightningConfig) -> dict[str, Any]:
        tensors = {name: getattr(self, name) for name in ("q", "k", "v", "state")}
        return {
            **tensors,
            **{f"{name}_strides": x.stride() for name, x in tensors.items()},
            "out": out,
            "slopes": self.slopes,
            "slot_count": len(self.state),
            "scale": float(self.scale),
            "HEADS": self.q.shape[1],
            "K_DIM": self.q.shape[2],
            "V_DIM": self.v.shape[2],
            "SILU": self.silu,
            "BLOCK_K": max(next_power_of_2(self.q.shape[2]), 16),
            "BLOCK_V": min(max(next_power_of_2(self.v.shape[2]), 16), config.block_v),
            "num_warps": config.num_warps,
            "num_stages": config.num_stages,
        }

    def launch_steps(
        self,
        plan: Plan,
        config: LightningConfig | None,
        out: Tensor,
        new_state: Tensor,
        slots: Tensor | None = None,
        lengths: Tensor | None = None,
    ) -> None:
        heads = self.q.shape[:2].numel()
        arguments = self.kernel_arguments(out, config or step_config(heads, plan.card))
        plan.kernel(
            step_kernel,
            heads * cdiv(self.v.shape[2], arguments["BLOCK_V"]),
            new_state=new_state,
            new_state_strides=new_state.stride(),
            slots=slots,
            lengths=lengths,
            vector_strides=_steps(slots, lengths, self.slopes),
            **arguments,
        )


def _steps(*vectors: Tensor | None) -> tuple[int, ...]:
    return tuple(1 if x is None or len(x) <= 1 else strides_of(x, 1)[0] for x in vectors)


@register
@dataclass
class LightningStep(_Lightning):
    """One token for each row of the state. Returns the output and the new state."""

    schema = (
        f"lightning_step(Tensor q, Tensor k, Tensor v, Tensor slopes, Tensor state, {_OPTIONS}) "
        "-> (Tensor, Tensor)"
    )

    def check(self) -> None:
        super().check()
        rows, tokens = self.state.shape[0], self.q.shape[0]
        require(rows == tokens, "the state has {} rows for {} tokens", rows, tokens)

    def outputs(self, empty: Empty) -> tuple[Tensor, Tensor]:
        return empty(self.v.shape, self.q.dtype), empty(self.state.shape, self.state.dtype)

    def reference(self) -> tuple[Tensor, Tensor]:
        out, held = self.advance(widen(self.state), slice(None))
        return out.to(self.q.dtype), held.to(self.state.dtype)

    def launch(self, plan: Plan, config: LightningConfig | None = None) -> tuple[Tensor, Tensor]:
        out, new_state = self.outputs(plan.empty)
        self.launch_steps(plan, config, out, new_state)
        return out, new_state


@register
@dataclass
class LightningAttention(_Lightning):
    """Returns the output, and updates the state in place. `docs/ops.md` describes the arguments."""

    schema = (
        "lightning_attention(Tensor q, Tensor k, Tensor v, Tensor slopes, Tensor(a!) state, "
        f"Tensor slots, Tensor? query_starts=None, Tensor? lengths=None, {_OPTIONS}) -> Tensor"
    )

    slots: Tensor
    query_starts: Tensor | None
    lengths: Tensor | None

    def check(self) -> None:
        super().check()
        is_decode = self.query_starts is None
        check_indices("slots", self.slots, self.q.shape[0] if is_decode else None)
        if self.query_starts is not None:
            check_indices("query_starts", self.query_starts, self.slots.shape[0] + 1)
        if self.lengths is not None:
            check_indices("lengths", self.lengths, self.slots.shape[0])

    def outputs(self, empty: Empty) -> Tensor:
        return empty(self.v.shape, self.q.dtype)

    def reference(self) -> Tensor:
        out, slots = self.q.new_zeros(self.v.shape), self.slots.tolist()
        starts = range(len(slots) + 1) if self.query_starts is None else self.query_starts.tolist()
        lengths = [math.inf] * len(slots) if self.lengths is None else self.lengths.tolist()
        for slot, length, (start, end) in zip(
            slots, lengths, itertools.pairwise(starts), strict=True
        ):
            if 0 <= slot < len(self.state) and length > 0 and start < end:
                held = widen(self.state[slot])
                held = held if length > end - start else torch.zeros_like(held)
                for token in range(start, end):
                    out[token], held = self.advance(held, token)
                self.state[slot] = held
        return out

    def launch(self, plan: Plan, config: LightningConfig | None = None) -> Tensor:
        out, (tokens, heads, k_dim) = self.outputs(plan.empty), self.q.shape
        if self.query_starts is None or tokens == 0:
            self.launch_steps(plan, config, out, self.state, self.slots, self.lengths)
            return out
        requests = len(self.slots)
        config = config or block_config(k_dim, self.q.dtype, plan.card)
        arguments = self.kernel_arguments(out, config)
        plan.kernel(
            block_kernel,
            (requests + 1) * heads * cdiv(self.v.shape[2], arguments["BLOCK_V"]),
            slots=self.slots,
            lengths=self.lengths,
            query_starts=self.query_starts,
            vector_strides=_steps(self.slots, self.lengths, self.slopes, self.query_starts),
            requests=requests,
            tokens=tokens,
            TANH=self.q.dtype == torch.bfloat16 and plan.card.takes_ptx,
            BLOCK_TOKENS=config.block_tokens,
            **arguments,
        )
        return out
