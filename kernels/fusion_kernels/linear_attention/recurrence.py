"""`fusion.gated_recurrence`: the gated delta rule and Mamba2's selective state update."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_kernels.cards.card import Card
from fusion_kernels.linear_attention.lightning import MAX_HEAD_DIM
from fusion_kernels.linear_attention.requests import OPTIONS, Stateful
from fusion_kernels.runtime.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.runtime.op import Empty, register, require, require_float, require_vector, widen

RULES = ("delta", "selective")
_OPERANDS = ("q", "k", "v", "decay", "beta", "rates", "decay_bias", "skip")


@dataclass(frozen=True)
class RecurrenceConfig:
    block_v: int
    num_warps: int = 4
    run: int = 8
    """How many threads read side by side, 16 bytes each."""


def recurrence_config(heads: int, along_k: bool, card: Card) -> RecurrenceConfig:
    """`heads` counts those of all requests. With `along_k`, k's channels lie side by side."""
    if card.is_interpreter:
        return RecurrenceConfig(MAX_HEAD_DIM)
    if along_k:
        return RecurrenceConfig(16, num_warps=2, run=16)
    return RecurrenceConfig(
        16 if heads <= 64 else 32
    )  # Narrow rows fill the card, but read slowly.


@register
@dataclass
class GatedRecurrence(Stateful):
    """Returns the output, and updates the state in place. `docs/ops.md` describes the arguments."""

    schema = (
        "gated_recurrence(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor(a!) state, "
        'str rule="delta", Tensor? beta=None, Tensor? rates=None, Tensor? decay_bias=None, '
        "Tensor? skip=None, float scale=1.0, float? l2_eps=None, bool log_rates=False, "
        f"bool sigmoid=False, float beta_scale=1.0, bool transposed=False, {OPTIONS}) -> Tensor"
    )

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor
    rule: str
    beta: Tensor | None
    rates: Tensor | None
    decay_bias: Tensor | None
    skip: Tensor | None
    scale: float
    l2_eps: float | None
    log_rates: bool
    sigmoid: bool
    beta_scale: float
    transposed: bool

    @property
    def cells(self) -> Tensor:
        """The state as [slots, heads, k's size, v's size]."""
        return self.state.mT if self.transposed else self.state

    @property
    def depth(self) -> int:
        """How many states a request keeps."""
        return self.slots.shape[1] if self.slots is not None and self.slots.dim() == 2 else 1

    def check(self) -> None:
        q, k, v = self.q, self.k, self.v
        require_float(**{name: getattr(self, name) for name in _OPERANDS})
        require(q.dim() == 3, "q must be [tokens, heads, head_dim], not {}", q.shape)
        require(k.shape == q.shape, "q is {} but k is {}", q.shape, k.shape)
        fits = v.dim() == 3 and v.shape[0] == q.shape[0]
        fits = fits and 0 < q.shape[1] <= v.shape[1] and v.shape[1] % q.shape[1] == 0
        require(fits, "v {} does not go with q {}", v.shape, q.shape)
        sizes = q.shape[2], v.shape[2]
        for size in sizes:
            require(0 < size <= MAX_HEAD_DIM, "head size {} is not in 1..{}", size, MAX_HEAD_DIM)
        cell = (v.shape[1], *(sizes[::-1] if self.transposed else sizes))
        message = "the state must be [slots, {}, {}, {}], not {}"
        require(self.state.shape[1:] == cell, message, *cell, self.state.shape)
        for name, number in (("scale", self.scale), ("beta_scale", self.beta_scale)):
            require(math.isfinite(number), "{} must be finite, not {}", name, number)
        eps = self.l2_eps or 0.0
        require(0 <= eps < math.inf, "l2_eps must be finite and not negative, not {}", eps)
        self._check_gates()
        self.check_requests(q.shape[0], takes_table=True)
        has_table = self.slots is not None and self.slots.dim() == 2
        require(self.accepted is None or has_table, "accepted needs a row of slots for a request")

    def _check_gates(self) -> None:
        decay, bias, beta, rows = self.decay, self.decay_bias, self.beta, self.v.shape[:2]
        require(self.rule in RULES, "rule must be one of {}, not {!r}", RULES, self.rule)
        fits = decay.shape[:2] == rows and decay.shape[2:] in ((), self.k.shape[2:])
        message = "decay must be {}, or that for each of k's channels, not {}"
        require(fits, message, rows, decay.shape)
        require_vector(rows[1], rates=self.rates, skip=self.skip)
        if self.rates is None:
            require(bias is None and not self.log_rates, "decay_bias and log_rates need rates")
        if bias is not None:
            message = "decay_bias must be {}, not {}"
            require(bias.shape == decay.shape[1:], message, decay.shape[1:], bias.shape)
        if self.rule == "delta":
            fits = beta is not None and beta.shape == rows
            require(fits, "the delta rule needs a beta of shape {}", rows)
        else:
            has_beta = beta is not None or self.sigmoid or self.beta_scale != 1
            require(not has_beta, "the selective update takes no beta, sigmoid or beta_scale")
            fits = self.rates is not None and decay.dim() == 2
            require(fits, "the selective update needs rates, and one decay for each head")

    def outputs(self, empty: Empty) -> Tensor:
        return empty(self.v.shape, self.out_dtype or self.v.dtype)

    def advance(self, held: Tensor, token: int) -> tuple[Tensor, Tensor]:
        """The definition: a token's output, and the [heads, k's size, v's size] state after it."""
        q, k, v, step = (widen(x[token]) for x in (self.q, self.k, self.v, self.decay))
        if self.l2_eps is not None:
            q, k = (x * torch.rsqrt(x.square().sum(-1, True) + self.l2_eps) for x in (q, k))
        q, k = (x.repeat_interleave(len(v) // len(x), 0)[..., None] for x in (q, k))
        step = step if self.decay_bias is None else step + widen(self.decay_bias)
        power = step = step.reshape(len(v), -1)
        if self.rates is not None:
            step, rates = F.softplus(step, threshold=40), widen(self.rates)[:, None]
            power = step * (-rates.exp() if self.log_rates else rates)
        held = held * power.exp()[..., None]
        if self.beta is None:
            change = step * v
        else:
            beta = widen(self.beta[token])[:, None]
            beta = (beta.sigmoid() if self.sigmoid else beta) * self.beta_scale
            change = beta * (v - (k * held).sum(1))
        held = held + k * change[:, None]
        out = (q * held).sum(1) * self.scale
        return out if self.skip is None else out + widen(self.skip)[:, None] * v, held

    def reference(self) -> Tensor:
        out = self.outputs(lambda shape, dtype: self.v.new_zeros(shape, dtype=dtype))
        for request in self.real_requests(self.depth):
            held = widen(self.cells[request.source])
            held = held if request.resumes else torch.zeros_like(held)
            for index, token in enumerate(request.tokens):
                out[token], held = self.advance(held, token)
                if self.is_slot(slot := request.slots[min(index, self.depth - 1)]):
                    self.cells[slot] = held
        return out

    def launch(self, plan: Plan, config: RecurrenceConfig | None = None) -> Tensor:
        # Gluon is experimental, so the other kernels must import without it.
        from fusion_kernels.linear_attention.recurrence_kernel import recurrence_kernel

        out, (tokens, heads, v_dim) = self.outputs(plan.empty), self.v.shape
        block_k = next_power_of_2(self.k.shape[2])
        along_k, vector = self.cells.stride(2) == 1, 16 // self.state.itemsize
        config = config or recurrence_config(self.requests * heads, along_k, plan.card)
        block_v = min(next_power_of_2(v_dim), config.block_v)
        operands = {name: getattr(self, name) for name in _OPERANDS}
        strides = {name: None if x is None else x.stride() for name, x in operands.items()}
        requests, arguments = self.request_arguments(tokens, self.depth)
        plan.kernel(
            recurrence_kernel,
            requests * heads * cdiv(v_dim, block_v),
            **operands,
            **{f"{name}_strides": each for name, each in strides.items()},
            **arguments,
            state=self.state,
            state_strides=self.cells.stride(),
            out=out,
            scale=float(self.scale),
            l2_eps=None if self.l2_eps is None else float(self.l2_eps),
            beta_scale=float(self.beta_scale),
            HEADS=heads,
            GROUP=heads // self.k.shape[1],
            K_DIM=self.k.shape[2],
            V_DIM=v_dim,
            PER_CHANNEL=self.decay.dim() == 3,
            LOG_RATES=self.log_rates,
            SIGMOID=self.sigmoid,
            DRAFTS=self.depth > 1,
            ALONG_K=along_k,
            VECTOR=vector,
            RUN=min(config.run, cdiv(block_k if along_k else block_v, vector)),
            THREADS=plan.card.warp_size,
            WARPS=config.num_warps,
            BLOCK_K=block_k,
            BLOCK_V=block_v,
            num_warps=config.num_warps,
            num_stages=1,
        )
        return out
