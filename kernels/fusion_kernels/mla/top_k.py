"""`fusion.top_k_per_row`: where the k largest scores of each row's range are.

A program finds its row's k-th largest score a digit at a time, from histograms of the scores' bits,
and then writes the positions that pass in their order. No sort and no atomics are needed.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.attention.ragged import check_indices
from fusion_kernels.cards.card import HOPPER
from fusion_kernels.runtime.device_functions import (
    exact_float,
    order_of,
    start_successor,
    wait_for_inputs,
)
from fusion_kernels.runtime.launch import Plan, next_power_of_2
from fusion_kernels.runtime.op import Empty, Op, register, require, require_float
from fusion_kernels.runtime.rows import strides_of

_DIGIT, _BINS = tl.constexpr(5), tl.constexpr(32)
"""A digit's bits and values. A histogram with a bin for each lane of a warp is the cheapest."""


@triton.jit
def _ranks(scores: tl.tensor, stride: tl.tensor, column: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the scores, with NaN at the top."""
    x = exact_float(tl.load(scores + column.to(tl.int64) * stride, column < count, 0.0))
    return order_of(x).to(tl.uint32, bitcast=True) ^ tl.full((), 1, tl.uint32) << 31


@triton.jit(do_not_specialize=["columns"])
def top_k_kernel(
    scores: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    bound_strides: tl.tuple,
    columns: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    start_successor(PDL)
    wait_for_inputs(PDL)
    start, end = 0, columns
    if ends is not None:
        end = tl.maximum(tl.minimum(tl.load(ends + row * bound_strides[1]), end), 0).to(tl.int32)
    if starts is not None:
        start = tl.minimum(tl.maximum(tl.load(starts + row * bound_strides[0]), 0), end)
        scores += start.to(tl.int64) * strides[1]
    scores, out, count = scores + row * strides[0], out + row * K, (end - start).to(tl.int32)

    # `wanted` of the `tied` scores whose known bits are those of `threshold` are still to choose.
    threshold, known = tl.zeros((), tl.uint32), tl.zeros((), tl.uint32)
    wanted, tied, shift = tl.minimum(count, K), count, tl.full((), 32, tl.int32)
    digits = tl.arange(0, _BINS)
    while (tied > wanted) & (shift > 0):
        shift = tl.maximum(shift - _DIGIT, 0)
        counts = tl.zeros((_BINS,), tl.int32)
        for first in range(0, count, BLOCK):
            ranks = _ranks(scores, strides[1], first + lane, count)
            digit = ((ranks >> shift.to(tl.uint32)) & (_BINS - 1)).to(tl.int32)
            in_play = (first + lane < count) & (ranks & known == threshold)
            counts += tl.histogram(digit, _BINS, in_play)
        chosen = tl.max(tl.where(tied - tl.cumsum(counts) + counts >= wanted, digits, 0))
        wanted -= tl.sum(tl.where(digits > chosen, counts, 0))
        tied = tl.sum(tl.where(digits == chosen, counts, 0))
        threshold |= chosen.to(tl.uint32) << shift.to(tl.uint32)
        known |= tl.full((), _BINS - 1, tl.uint32) << shift.to(tl.uint32)

    above_before, ties_before = count * 0, count * 0
    for first in range(0, count, BLOCK):
        ranks = _ranks(scores, strides[1], first + lane, count) & known
        is_above = (first + lane < count) & (ranks > threshold)
        is_tie = (first + lane < count) & (ranks == threshold)
        both = is_above.to(tl.int32) + (is_tie.to(tl.int32) << 16)  # One scan counts both kinds.
        scanned, total = tl.cumsum(both), tl.sum(both)
        above, ties = above_before + (scanned & 0xFFFF), ties_before + (scanned >> 16)
        place = above + tl.minimum(ties, wanted) - 1
        tl.store(out + place, first + lane, is_above | (is_tie & (ties <= wanted)))
        above_before, ties_before = above_before + (total & 0xFFFF), ties_before + (total >> 16)
    for first in range(count, K, BLOCK):
        tl.store(out + first + lane, -1, first + lane < K)


@register
@dataclass
class TopKPerRow(Op):
    """Returns [rows, k] positions, counted from each row's start, in rising order and then -1."""

    schema = "top_k_per_row(Tensor scores, int k, Tensor? starts=None, Tensor? ends=None) -> Tensor"

    scores: Tensor
    k: int
    starts: Tensor | None
    ends: Tensor | None

    def check(self) -> None:
        scores = self.scores
        require_float(scores=scores)
        require(scores.dim() == 2, "scores must be [rows, columns], not {}", scores.shape)
        require(scores.shape[1] < 2**30, "scores have 2**30 columns or more")
        require(0 < self.k < 2**30, "k must be positive and below 2**30, not {}", self.k)
        for name, bounds in (("starts", self.starts), ("ends", self.ends)):
            if bounds is not None:
                check_indices(name, bounds, scores.shape[0])

    def outputs(self, empty: Empty) -> Tensor:
        return empty((self.scores.shape[0], self.k), torch.int32)

    def reference(self) -> Tensor:
        rows, columns = self.scores.shape
        out = self.scores.new_full((rows, self.k), -1, dtype=torch.int32)
        starts = [0] * rows if self.starts is None else self.starts.clamp(min=0).tolist()
        ends = [columns] * rows if self.ends is None else self.ends.clamp(min=0).tolist()
        for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
            scores = self.scores[row, start:end]
            scores = scores.masked_fill(scores.isnan(), torch.nan) + 0  # One NaN, and one zero.
            best = scores.argsort(descending=True, stable=True)[: self.k]
            out[row, : len(best)] = best.sort().values
        return out

    def launch(self, plan: Plan) -> Tensor:
        out, (rows, columns) = self.outputs(plan.empty), self.scores.shape
        warps = 16 if rows <= 2 * HOPPER.sms else 4  # Few rows leave room for many threads each.
        plan.kernel(
            top_k_kernel,
            rows,
            scores=self.scores,
            starts=self.starts,
            ends=self.ends,
            out=out,
            strides=self.scores.stride(),
            bound_strides=(*strides_of(self.starts, 1), *strides_of(self.ends, 1)),
            columns=columns,
            K=self.k,
            BLOCK=min(max(next_power_of_2(columns), 32 * warps), 256 * warps),
            num_warps=warps,
        )
        return out
