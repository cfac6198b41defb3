"""`fusion.moe_align`: sort the tokens' choices by expert, into blocks of one expert each.

A program places one expert's choices in their order, so the result is the same at every run.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.moe.route import MAX_EXPERTS
from fusion_kernels.runtime.device_functions import start_successor, wait_for_inputs
from fusion_kernels.runtime.kv_cache import INDEX_DTYPES
from fusion_kernels.runtime.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.runtime.op import Empty, Op, register, require

FEW_CHOICES = 1024
"""Up to so many choices, each program counts all experts' for itself, which saves a launch."""


def check_ids(ids: Tensor, shape: torch.Size | None = None) -> None:
    fits = ids.dim() == 2 and ids.dtype in INDEX_DTYPES
    require(fits, "ids must be int32 or int64 [tokens, top_k], not {} {}", ids.dtype, ids.shape)
    require(shape is None or ids.shape == shape, "ids must be {}, not {}", shape, ids.shape)


@triton.jit
def load_choices(
    table: tl.tensor, strides: tl.tuple, choice: tl.tensor, count: tl.tensor, TOP_K: tl.constexpr
) -> tl.tensor:
    """Entries of a [tokens, top_k] table by their place in it, and -1 from `count` on."""
    place = choice // TOP_K * strides[0] + choice % TOP_K * strides[1]
    return tl.load(table + place, choice < count, -1)


@triton.jit(do_not_specialize=["count"])
def count_kernel(
    ids: tl.tensor,
    counts: tl.tensor,
    strides: tl.tuple,
    count: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_successor(PDL)
    wait_for_inputs(PDL)
    hits = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        chosen = load_choices(ids, strides, first + tl.arange(0, BLOCK), count, TOP_K)
        hits += (chosen == tl.program_id(0)).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(hits))


@triton.jit
def _fill(
    row: tl.tensor, start: tl.tensor, end: tl.tensor, step: tl.tensor, value: tl.tensor
) -> None:
    for first in range(start, end, step * 128):
        place = first + tl.arange(0, 128)
        tl.store(row + place, value, place < end)


@triton.jit(do_not_specialize=["count", "capacity"])
def align_kernel(
    ids: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    block_experts: tl.tensor,
    used: tl.tensor,
    strides: tl.tuple,
    count: tl.tensor,
    capacity: tl.tensor,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    expert, others, lane = tl.program_id(0), tl.arange(0, BLOCK_EXPERTS), tl.arange(0, BLOCK)
    start_successor(PDL)
    wait_for_inputs(PDL)
    if counts is None:
        every = load_choices(ids, strides, lane, count, TOP_K)
        known = (every >= 0) & (every < EXPERTS)
        sizes = tl.histogram(tl.where(known, every, 0).to(tl.int32), BLOCK_EXPERTS, known)
    else:
        sizes = tl.load(counts + others, others < EXPERTS, 0)
    blocks = (sizes + SIZE - 1) // SIZE
    before, in_all = tl.sum(tl.where(others < expert, blocks, 0)), tl.sum(blocks)
    own = tl.sum(tl.where(others == expert, sizes, 0))
    after = before + (own + SIZE - 1) // SIZE

    placed = before * SIZE
    for first in range(0, tl.where(own > 0, count, 0), BLOCK):
        is_own = load_choices(ids, strides, first + lane, count, TOP_K) == expert
        hits = is_own.to(tl.int32)
        tl.store(choices + placed + tl.cumsum(hits) - 1, first + lane, is_own)
        placed += tl.sum(hits)
    _fill(choices, placed, after * SIZE, 1, count)
    _fill(block_experts, before, after, 1, expert)
    # The programs take turns over what no expert needs.
    _fill(choices, in_all * SIZE + expert * 128, capacity, EXPERTS, count)
    _fill(block_experts, in_all + expert * 128, (capacity + SIZE - 1) // SIZE, EXPERTS, -1)
    tl.store(used, in_all * SIZE, expert == 0)


@register
@dataclass
class MoeAlign(Op):
    """Returns the sorted choices, each block's expert, and how many entries are in use."""

    schema = (
        "moe_align(Tensor ids, int experts, int block_size, int? capacity=None) "
        "-> (Tensor, Tensor, Tensor)"
    )

    ids: Tensor
    experts: int
    block_size: int
    capacity: int | None

    @property
    def most(self) -> int:
        """The entries that the worst spread of the choices needs."""
        count, size = self.ids.numel(), self.block_size
        return torch.sym_min(count, (count + self.experts * (size - 1)) // size) * size

    @property
    def length(self) -> int:
        return self.most if self.capacity is None else self.capacity

    def check(self) -> None:
        check_ids(self.ids)
        require(0 < self.experts <= MAX_EXPERTS, "experts must be in 1..{}", MAX_EXPERTS)
        require(self.block_size > 0, "block_size must be positive, not {}", self.block_size)
        message = "capacity must be from {} to 2**30, not {}"
        require(self.most <= self.length <= 2**30, message, self.most, self.length)

    def outputs(self, empty: Empty) -> tuple[Tensor, ...]:
        sizes = self.length, (self.length + self.block_size - 1) // self.block_size, 1
        return tuple(empty((size,), torch.int32) for size in sizes)

    def reference(self) -> tuple[Tensor, ...]:
        flat, size, start = self.ids.flatten(), self.block_size, 0
        choices, owners, used = self.outputs(
            lambda shape, dtype: flat.new_empty(shape, dtype=dtype)
        )
        choices.fill_(len(flat))
        owners.fill_(-1)
        for expert in range(self.experts):
            own = (flat == expert).nonzero().flatten()
            choices[start * size :][: len(own)] = own
            owners[start : (start := start + cdiv(len(own), size))] = expert
        return choices, owners, used.fill_(start * size)

    def launch(self, plan: Plan) -> tuple[Tensor, ...]:
        (choices, owners, used), count, counts = self.outputs(plan.empty), self.ids.numel(), None
        block = max(next_power_of_2(count), 128) if count <= FEW_CHOICES else 4096
        shared = {"ids": self.ids, "strides": self.ids.stride(), "count": count, "BLOCK": block}
        shared |= {
            "TOP_K": max(self.ids.shape[1], 1),
            "num_warps": 4 if count <= FEW_CHOICES else 16,
        }
        if count > FEW_CHOICES:
            counts = plan.empty((self.experts,), torch.int32)
            plan.kernel(count_kernel, self.experts, counts=counts, **shared)
        plan.kernel(
            align_kernel,
            self.experts,
            counts=counts,
            choices=choices,
            block_experts=owners,
            used=used,
            capacity=self.length,
            EXPERTS=self.experts,
            SIZE=self.block_size,
            BLOCK_EXPERTS=max(next_power_of_2(self.experts), 64),
            **shared,
        )
        return choices, owners, used
