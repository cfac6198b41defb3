"""`fusion.moe_route`: from a router's logits to each token's experts and their weights."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.runtime.device_functions import (
    exact_float,
    load,
    order_of,
    start_successor,
    store,
    wait_for_inputs,
)
from fusion_kernels.runtime.kv_cache import INDEX_DTYPES
from fusion_kernels.runtime.launch import Plan, next_power_of_2
from fusion_kernels.runtime.op import (
    Empty,
    Op,
    register,
    require,
    require_float,
    require_vector,
    widen,
)
from fusion_kernels.runtime.rows import strides_of

SCORINGS = ("softmax", "sigmoid", "none")
MAX_EXPERTS, MAX_CHOSEN, MAX_GROUPS = 1024, 32, 32
_NEVER = tl.constexpr(-(2**31))
"""Below the `order_of` every float."""


@triton.jit
def _best_groups(
    keys: tl.tensor, exists: tl.tensor, TOP_GROUPS: tl.constexpr, GROUP_TOP: tl.constexpr
) -> tl.tensor:
    """Whether each row of [groups, experts] is among the best."""
    lane, group = tl.arange(0, keys.shape[1])[None, :], tl.arange(0, keys.shape[0])
    order = tl.where(exists, order_of(keys), _NEVER)
    merit = tl.max(order, 1)
    if GROUP_TOP == 2:
        first = lane == tl.min(tl.where(order == merit[:, None], lane, 2**30), 1)[:, None]
        second = tl.max(tl.where(exists & ~first, keys, float("-inf")), 1)
        both = order_of(tl.sum(tl.where(first, keys, 0.0), 1) + second)
        merit = tl.where(merit == _NEVER, _NEVER, both)
    is_earlier = group[None, :] < group[:, None]
    beaten = (merit[None, :] > merit[:, None]) | ((merit[None, :] == merit[:, None]) & is_earlier)
    return tl.sum(beaten.to(tl.int32), 1)[:, None] < TOP_GROUPS


@triton.jit
def route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    padding: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    strides: tl.tuple,
    vector_strides: tl.tuple,
    scale: tl.tensor,
    eps: tl.tensor,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BY_LOGITS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_TOP: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One warp takes one token. Its maximum of integers is a single instruction."""
    token = tl.program_id(0).to(tl.int64)
    group, lane = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    expert, exists = group * SIZE + lane, (group < GROUPS) & (lane < SIZE)
    start_successor(PDL)
    wait_for_inputs(PDL)

    x = exact_float(tl.load(logits + token * strides[0] + expert * strides[1], exists, 0.0))
    scores = x
    if SCORING == "softmax":
        scores = tl.where(exists, x, float("-inf"))
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(x)
    keys = x if BY_LOGITS else scores
    if bias is not None:
        keys += load(bias + expert * vector_strides[0], exists)
    is_open = exists
    if TOP_GROUPS < GROUPS:
        is_open &= _best_groups(keys, exists, TOP_GROUPS, GROUP_TOP)

    order, slot = tl.where(is_open, order_of(keys), _NEVER), tl.full(x.shape, -1, tl.int32)
    for index in tl.static_range(TOP_K):
        chosen = exists & (expert == tl.min(tl.where(order == tl.max(order), expert, 2**30)))
        order, slot = tl.where(chosen, _NEVER, order), tl.where(chosen, index, slot)

    if RENORMALIZE:
        scores /= tl.sum(tl.where(slot >= 0, scores, 0.0)) + eps
    scores *= scale
    if padding is not None:
        is_padding = tl.load(padding + token * vector_strides[1]) != 0
        scores, expert = tl.where(is_padding, 0.0, scores), tl.where(is_padding, -1, expert)
    store(weights + token * TOP_K + slot, scores, slot >= 0)
    tl.store(ids + token * TOP_K + slot, expert, slot >= 0)


def _ranking(keys: Tensor) -> Tensor:
    keys = keys.masked_fill(keys.isnan(), torch.nan) + 0  # One NaN, and one zero.
    return keys.argsort(dim=-1, descending=True, stable=True)


@register
@dataclass
class MoeRoute(Op):
    """Returns the weights and the experts, best first. `docs/ops.md` describes the arguments."""

    schema = (
        'moe_route(Tensor logits, int top_k, str scoring="softmax", bool renormalize=False, '
        "Tensor? bias=None, int groups=1, int top_groups=1, int group_top=1, float scale=1.0, "
        "float eps=0.0, Tensor? padding=None, ScalarType? weights_dtype=None, "
        "ScalarType? ids_dtype=None) -> (Tensor, Tensor)"
    )

    logits: Tensor
    top_k: int
    scoring: str
    renormalize: bool
    bias: Tensor | None
    groups: int
    top_groups: int
    group_top: int
    scale: float
    eps: float
    padding: Tensor | None
    weights_dtype: torch.dtype | None
    ids_dtype: torch.dtype | None

    @property
    def by_logits(self) -> bool:
        """Logits sort as their scores do, and still differ where scores have saturated."""
        return self.bias is None and (self.group_top == 1 or self.top_groups == self.groups)

    def check(self) -> None:
        logits, groups, top = self.logits, self.groups, self.top_groups
        require_float(logits=logits, weights_dtype=self.weights_dtype)
        require(logits.dim() == 2, "logits must be [tokens, experts], not {}", logits.shape)
        tokens, experts = logits.shape
        require(experts <= MAX_EXPERTS, "it takes at most {} experts", MAX_EXPERTS)
        name = self.scoring
        require(name in SCORINGS, "scoring must be one of {}, not {!r}", SCORINGS, name)
        require_vector(experts, bias=self.bias)
        fits = 0 < groups <= MAX_GROUPS and experts % groups == 0
        require(fits, "{} experts do not make {} groups (at most {})", experts, groups, MAX_GROUPS)
        require(0 < top <= groups, "top_groups must be in 1..{}, not {}", groups, top)
        fits = self.group_top in (1, 2) and self.group_top <= experts // groups
        require(fits, "group_top must be 1 or 2, and within a group, not {}", self.group_top)
        fits = 0 < self.top_k <= MAX_CHOSEN and self.top_k <= experts // groups * top
        message = "top_k must be from 1 to {}, and within the {} experts on offer, not {}"
        require(fits, message, MAX_CHOSEN, experts // groups * top, self.top_k)
        require(math.isfinite(self.scale + self.eps), "scale and eps must be finite")
        fits = self.ids_dtype in (None, *INDEX_DTYPES)
        require(fits, "ids_dtype must be int32 or int64, not {}", self.ids_dtype)
        if (padding := self.padding) is not None:
            fits = padding.dtype == torch.bool and padding.shape == (tokens,)
            message = "padding must be a bool for each of {} tokens, not {} {}"
            require(fits, message, tokens, padding.dtype, padding.shape)

    def outputs(self, empty: Empty) -> tuple[Tensor, Tensor]:
        shape = self.logits.shape[0], self.top_k
        weights = empty(shape, self.weights_dtype or torch.float32)
        return weights, empty(shape, self.ids_dtype or torch.int32)

    def reference(self) -> tuple[Tensor, Tensor]:
        scores = x = widen(self.logits)
        if self.scoring != "none":
            scores = x.softmax(-1) if self.scoring == "softmax" else x.sigmoid()
        keys = x if self.by_logits else scores + (0 if self.bias is None else widen(self.bias))
        size, ids = x.shape[1] // self.groups, _ranking(keys)
        merit = keys.unflatten(1, (self.groups, size)).topk(self.group_top).values.sum(-1)
        is_closed = _ranking(merit).argsort(-1) >= self.top_groups
        open_first = is_closed.gather(1, ids // size).int().argsort(dim=-1, stable=True)
        ids = ids.gather(1, open_first[:, : self.top_k])
        weights = scores.gather(1, ids)
        if self.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + self.eps)
        weights = weights * self.scale
        if self.padding is not None:
            is_padding = self.padding[:, None]
            weights, ids = weights.masked_fill(is_padding, 0), ids.masked_fill(is_padding, -1)
        return weights.to(self.weights_dtype or x.dtype), ids.to(self.ids_dtype or torch.int32)

    def launch(self, plan: Plan) -> tuple[Tensor, Tensor]:
        (weights, ids), (tokens, experts) = self.outputs(plan.empty), self.logits.shape
        groups = self.groups if self.top_groups < self.groups else 1
        plan.kernel(
            route_kernel,
            tokens,
            logits=self.logits,
            bias=self.bias,
            padding=self.padding,
            weights=weights,
            ids=ids,
            strides=self.logits.stride(),
            vector_strides=(*strides_of(self.bias, 1), *strides_of(self.padding, 1)),
            scale=float(self.scale),
            eps=float(self.eps),
            TOP_K=self.top_k,
            SCORING=self.scoring,
            RENORMALIZE=self.renormalize,
            BY_LOGITS=self.by_logits,
            GROUPS=groups,
            SIZE=experts // groups,
            TOP_GROUPS=min(self.top_groups, groups),
            GROUP_TOP=self.group_top,
            BLOCK_GROUPS=next_power_of_2(groups),
            BLOCK_SIZE=next_power_of_2(experts // groups),
            num_warps=1,
        )
        return weights, ids
