"""A small top-k: list the tokens that may be in it, and let one program cut and draw among those.

The k-th largest of some groups' maxima is at most the k-th largest score, and few more than k
scores reach it. The list has room for all tokens, so ties or a large k cost only time.
"""

import triton
import triton.language as tl

from fusion_kernels.runtime.device_functions import start_successor, wait_for_inputs
from fusion_kernels.sampling.race import leader, setting, speeds

TOKEN_BITS = tl.constexpr(20)
"""An entry is a score's key above its token. So of those that tie, the highest id ranks first."""
_DIGIT, _CHUNK = tl.constexpr(5), tl.constexpr(64)


@triton.jit
def enlist(
    entries: tl.tensor,
    masses: tl.tensor,
    length: tl.tensor,
    maxima: tl.tensor,
    k: tl.tensor,
    keys: tl.tensor,
    tokens: tl.tensor,
    weights: tl.tensor,
    BITS: tl.constexpr,
) -> None:
    """Append one block's candidates. Sums over the list are float64, so its order is no matter."""
    bound = tl.full((), -(1 << (BITS - 1)), tl.int32)
    for bit in range(BITS):
        trial = bound + (tl.full((), 1, tl.int32) << (BITS - 1 - bit))
        bound = tl.where(tl.sum((maxima >= trial).to(tl.int32)) >= k, trial, bound)
    is_listed = (keys >= bound) & (weights > 0)
    if tl.max(is_listed.to(tl.int32)) > 0:
        places = tl.atomic_add(length + tl.zeros_like(keys), 1, is_listed, sem="relaxed")
        tl.store(entries + places, (keys.to(tl.int64) << TOKEN_BITS) + tokens, is_listed)
        tl.store(masses + places, weights.to(tl.float64), is_listed)


@triton.jit
def _sums_from(
    entries: tl.tensor, masses: tl.tensor, length: tl.tensor, trials: tl.tensor
) -> tl.tensor:
    """For each trial, the mass of the entries from it upwards; without `masses`, their number."""
    sums = tl.zeros((_CHUNK, trials.shape[0]), tl.int32 if masses is None else tl.float64)
    for first in range(0, length, _CHUNK):
        places = first + tl.arange(0, _CHUNK)
        listed = tl.load(entries + places, places < length, -(1 << 62))
        if masses is None:
            sums += (listed[:, None] >= trials[None, :]).to(tl.int32)
        else:
            mass = tl.load(masses + places, places < length, 0.0)
            sums += tl.where(listed[:, None] >= trials[None, :], mass[:, None], 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _edge(
    entries: tl.tensor,
    masses: tl.tensor,
    length: tl.tensor,
    goal: tl.tensor,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
) -> tl.tensor:
    """The highest entry from which the sum reaches `goal`, in its bits from `LOW` to `HIGH`."""
    TOP: tl.constexpr = (HIGH - LOW - 1) // _DIGIT
    found, digits = tl.full((), -(2 ** (HIGH - 1)), tl.int64), tl.arange(0, 2**_DIGIT)
    for place in range(TOP + 1):
        shift = LOW + (TOP - place) * _DIGIT
        sums = _sums_from(entries, masses, length, found + (digits.to(tl.int64) << shift))
        found += tl.max(tl.where(sums >= goal, digits, 0)).to(tl.int64) << shift
    return found


@triton.jit
def shortlist_kernel(
    entries: tl.tensor,
    masses: tl.tensor,
    lengths: tl.tensor,
    noise: tl.tensor,
    seeds: tl.tensor,
    step: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    leaders: tl.tensor,
    strides: tl.tuple,
    setting_strides: tl.tuple,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one row. The strides are those of `block_kernel`."""
    row = tl.program_id(0).to(tl.int64)
    entries, masses = entries + row * WIDTH, masses + row * WIDTH
    start_successor(PDL)
    wait_for_inputs(PDL)
    length, k = tl.load(lengths + row), tl.maximum(tl.load(top_k + row * setting_strides[1]), 1)
    least = _edge(entries, None, length, k, TOKEN_BITS, BITS + TOKEN_BITS)
    if top_p is not None:
        total = tl.max(_sums_from(entries, masses, length, least + tl.zeros((32,), tl.int64)))
        goal = tl.maximum(setting(top_p, row * setting_strides[2]) * total, 1.0)
        least = tl.maximum(least, _edge(entries, masses, length, goal, 0, BITS + TOKEN_BITS))
    best = tl.full((), -(1 << 63), tl.int64)
    for first in range(0, length, 4 * _CHUNK):
        places = first + tl.arange(0, 4 * _CHUNK)
        listed = tl.load(entries + places, places < length, -(1 << 62))
        tokens, stays = listed & (2**TOKEN_BITS - 1), listed >= least
        weights = tl.load(masses + places, stays, 0.0).to(tl.float32)
        values = speeds(
            weights, tokens, stays, row, noise, seeds, step, min_p, strides, setting_strides
        )
        best = tl.maximum(best, leader(values, tokens))
    tl.store(leaders + row, best)
