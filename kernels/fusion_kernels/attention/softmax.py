"""The online softmax that every attention kernel is built on.

A state is `(top, total, weighted)`: for each query row, the largest score so far, the sum of the
weights relative to it, and the weighted sum of values. Scores are base-2 logarithms, unless
`NATURAL`: an additive mask may hold the lowest float, which would overflow on the way to base 2,
and in float32 the extra rounding shows.
"""

import triton
import triton.language as tl

from fusion_kernels.runtime.device_functions import dot, narrow

LOG2_E = tl.constexpr(1.4426950408889634)
HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def in_score_units(x: tl.tensor, NATURAL: tl.constexpr) -> tl.tensor:
    return x if NATURAL else x * LOG2_E


@triton.jit
def _weight(score: tl.tensor, top: tl.tensor, NATURAL: tl.constexpr) -> tl.tensor:
    below = score - tl.where(top == HIDDEN, 0.0, top)
    return tl.exp2(below * LOG2_E if NATURAL else below)


@triton.jit
def begin(sink: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """The state of rows that have seen only a key with no value, whose score may be `HIDDEN`."""
    total = tl.where(sink == HIDDEN, 0.0, 1.0)
    return sink, total, tl.zeros((sink.shape[0], CHANNELS), tl.float32)


@triton.jit
def absorb(state: tl.tuple, scores: tl.tensor, v: tl.tensor, NATURAL: tl.constexpr) -> tl.tuple:
    """Take in [rows, keys] scores and their [keys, channels] values."""
    top = tl.maximum(state[0], tl.max(scores, 1))
    weights, decay = _weight(scores, top[:, None], NATURAL), _weight(state[0], top, NATURAL)
    weighted = dot(narrow(weights, v.dtype), v, state[2] * decay[:, None])
    return top, state[1] * decay + tl.sum(weights, 1), weighted


@triton.jit
def merge(state: tl.tuple, others: tl.tuple, NATURAL: tl.constexpr) -> tl.tuple:
    """Take in states over other keys, which are stacked along dimension 1."""
    top = tl.maximum(state[0], tl.max(others[0], 1))
    weights, decay = _weight(others[0], top[:, None], NATURAL), _weight(state[0], top, NATURAL)
    total = state[1] * decay + tl.sum(others[1] * weights, 1)
    return top, total, state[2] * decay[:, None] + tl.sum(others[2] * weights[:, :, None], 1)


@triton.jit
def largest_score(state: tl.tuple, NATURAL: tl.constexpr) -> tl.tensor:
    """As a natural logarithm."""
    return state[0] if NATURAL else state[0] / LOG2_E


@triton.jit
def conclude(state: tl.tuple, NATURAL: tl.constexpr) -> tl.tuple:
    """The output and the natural log-sum-exp: zeros and -inf for a row that saw no key."""
    total = tl.where(state[1] == 0.0, 1.0, state[1])
    lse = largest_score(state, NATURAL) + tl.log(total)
    return state[2] * (1.0 / total)[:, None], lse
