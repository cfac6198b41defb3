"""The passes of `fusion.sample` over the vocabulary. A program takes one block of one row.

Without a shortlist, where top-k and top-p end is found a digit at a time, from the top bits of the
scores down. Each digit is a launch, whose programs first settle the digit before it from the sums
that all of them left. No sum is atomic, so the result is the same in every run.
"""

import triton
import triton.language as tl

from fusion_kernels.runtime.device_functions import (
    exact_float,
    order_of,
    start_successor,
    wait_for_inputs,
)
from fusion_kernels.sampling.race import INFINITY, leader, setting, speeds
from fusion_kernels.sampling.shortlist import enlist

LEAST_SCALE = tl.constexpr(1e-37)
"""For an infinite temperature, at which a score of -inf must still weigh nothing."""
_RUN = tl.constexpr(16)


@triton.jit
def _keys(scores: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Integers of `BITS` bits in the order of the scores. One that drops a set bit is made odd."""
    order = order_of(scores)
    return (order >> (32 - BITS)) | ((order & ((1 << (32 - BITS)) - 1)) != 0).to(tl.int32)


@triton.jit
def _settle(
    record: tl.tensor, block: tl.tensor, share: tl.tensor, BLOCKS: tl.constexpr, DIGIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Choose a digit from a launch's `record`: each block's sums, largest digit first, and a state.

    Returns the key so far, how much of the sum is still wanted among the scores that have this key,
    and their sum in later blocks. A `share` from 0 up sets what is wanted as a share of the whole.
    """
    BINS: tl.constexpr = 1 << DIGIT
    bins, blocks = tl.arange(0, BINS), tl.arange(0, triton.next_power_of_2(BLOCKS))[:, None]
    parts = tl.load(record + blocks * BINS + bins[None, :], blocks < BLOCKS, 0.0)
    highest = tl.load(record + BLOCKS * BINS).to(tl.int32, bitcast=True)
    wanted = tl.load(record + BLOCKS * BINS + 1)
    sums = tl.sum(parts, 0)
    if share is not None:
        wanted = tl.where(share >= 0, tl.maximum(share * tl.sum(sums), 1.0), wanted)
    above = tl.sum(tl.where(bins[:, None] < bins[None, :], sums[:, None], 0.0), 0)
    chosen = tl.max(tl.where((sums > 0) & (above < wanted), bins, 0))
    wanted -= tl.sum(tl.where(bins == chosen, above, 0.0))
    later = tl.sum(tl.where((bins[None, :] == chosen) & (blocks > block), parts, 0.0))
    return highest - chosen, wanted, later


@triton.jit
def _search(
    records: tl.tensor,
    place: tl.tensor,
    block: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    goal: tl.tensor,
    BITS: tl.constexpr,
    BLOCKS: tl.constexpr,
    DIGIT: tl.constexpr,
) -> None:
    """Sum by the digit at `place`. `goal` is a share of the `weights`, or without them a count."""
    BINS: tl.constexpr = 1 << DIGIT
    TOP: tl.constexpr = (BITS - 1) // DIGIT
    record, bins = records + place * (BLOCKS + 1) * BINS, tl.arange(0, BINS)
    highest, wanted = tl.full((), (1 << (BITS - 1 - TOP * DIGIT)) - 1, tl.int32), goal
    if place < TOP:
        before = record + (BLOCKS + 1) * BINS
        if weights is None:
            found, wanted, _ = _settle(before, block, None, BLOCKS, DIGIT)
        else:
            share = tl.where(place == TOP - 1, goal, -1.0)
            found, wanted, _ = _settle(before, block, share, BLOCKS, DIGIT)
        highest = found * BINS + (BINS - 1)
    digits = highest - (keys >> (place * DIGIT))
    if weights is None:
        sums = tl.histogram(digits, BINS, (digits >= 0) & (digits < BINS)).to(tl.float32)
    else:
        sums = tl.sum(tl.where(digits[None, :] == bins[:, None], weights[None, :], 0.0), 1)
    tl.store(record + block * BINS + bins, sums)
    tl.store(record + BLOCKS * BINS, highest.to(tl.float32, bitcast=True), block == 0)
    tl.store(record + BLOCKS * BINS + 1, wanted, block == 0)


@triton.jit(do_not_specialize=["place"])
def block_kernel(
    logits: tl.tensor,
    noise: tl.tensor,
    seeds: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    seen: tl.tensor,
    penalty: tl.tensor,
    earliest: tl.tensor,
    step: tl.tensor,
    peaks: tl.tensor,
    counts: tl.tensor,
    masses: tl.tensor,
    entries: tl.tensor,
    lengths: tl.tensor,
    maxima: tl.tensor,
    leaders: tl.tensor,
    valid: tl.tensor,
    strides: tl.tuple,
    setting_strides: tl.tuple,
    place: tl.tensor,
    STAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    COUNT_DIGIT: tl.constexpr,
    MASS_DIGIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The stages are `peak` or `count` (for top-k), then `weigh` (for top-p), then `race`.

    With a shortlist they are `peak` and `enlist`, and each block has `GROUPS` maxima.
    `strides` holds two each for the logits, noise, seeds, seen and earliest; `setting_strides` one
    each for the temperature, top-k, top-p, min-p and penalty. `BITS` tell any two scores apart.
    """
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    lanes = tl.arange(0, BLOCK)
    tokens = block * BLOCK + lanes
    if maxima is not None:  # Likely tokens have low ids, and should fall into different groups.
        tokens = (lanes // _RUN * BLOCKS + block) * _RUN + lanes % _RUN
    column, live = tokens.to(tl.int64), tokens < WIDTH
    start_successor(PDL)
    wait_for_inputs(PDL)
    x = exact_float(tl.load(logits + row * strides[0] + column * strides[1], live, 0.0))
    if seen is not None:
        factor = setting(penalty, row * setting_strides[4])
        is_seen = tl.load(seen + row * strides[6] + column * strides[7], live, 0) != 0
        x = tl.where(is_seen, tl.where(x < 0, x * factor, tl.div_rn(x, factor)), x)
    if earliest is not None:
        first_step = tl.load(earliest + row * strides[8] + column * strides[9], live, 0)
        x = tl.where(tl.load(step) < first_step, -INFINITY, x)
    scale = 1.0
    if temperature is not None:
        scale = 1 / setting(temperature, row * setting_strides[0])
        x = tl.where(scale < 0, -x, x)
        scale = tl.maximum(tl.abs(scale), LEAST_SCALE, tl.PropagateNan.ALL)
    x = tl.where(live, x, -INFINITY)
    keys = _keys(x, BITS)
    if counts is not None:
        counts += row * ((BITS - 1) // COUNT_DIGIT + 1) * ((BLOCKS + 1) << COUNT_DIGIT)
    if top_k is not None:
        k = tl.maximum(tl.load(top_k + row * setting_strides[1]), 1)

    if STAGE == "peak" or STAGE == "count":
        if STAGE == "count":
            _search(counts, place, block, keys, None, k.to(tl.float32), BITS, BLOCKS, COUNT_DIGIT)
        if maxima is not None:
            largest = tl.max(tl.reshape(keys, (BLOCK // GROUPS, GROUPS)), 0)
            tl.store(maxima + (row * BLOCKS + block) * GROUPS + tl.arange(0, GROUPS), largest)
            tl.store(lengths + row, 0, block == 0)
        if place == 0:
            tl.store(peaks + row * BLOCKS + block, tl.max(tl.where(x == x, x, INFINITY)))
    elif peaks is None:
        tl.store(valid + row, True, block == 0)
        tl.store(leaders + row * BLOCKS + block, leader(x, column))
    else:
        blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
        peak = tl.max(tl.load(peaks + row * BLOCKS + blocks, blocks < BLOCKS, -INFINITY))
        weights = tl.exp((x - peak) * scale)
        tl.store(valid + row, tl.abs(peak * scale) < INFINITY, block == 0)
        # Below its first digit, top-p's search does not get as far down as top-k's end.
        if counts is not None and (STAGE == "race" or place == (BITS - 1) // MASS_DIGIT):
            least, _, _ = _settle(counts, block, None, BLOCKS, COUNT_DIGIT)
            weights = tl.where(keys < least, 0.0, weights)
        if STAGE == "enlist":
            ALL: tl.constexpr = BLOCKS * GROUPS
            groups = tl.arange(0, triton.next_power_of_2(ALL))
            largest = tl.load(maxima + row * ALL + groups, groups < ALL, -(1 << 31))
            entries, masses = entries + row * WIDTH, masses + row * WIDTH
            enlist(entries, masses, lengths + row, largest, k, keys, column, weights, BITS)
        elif top_p is not None:
            masses += row * ((BITS - 1) // MASS_DIGIT + 1) * ((BLOCKS + 1) << MASS_DIGIT)
            if STAGE == "weigh":
                share = tl.maximum(setting(top_p, row * setting_strides[2]), 0.0)
                _search(masses, place, block, keys, weights, share, BITS, BLOCKS, MASS_DIGIT)
            else:
                edge, room, later = _settle(masses, block, None, BLOCKS, MASS_DIGIT)
                ties = (keys == edge).to(tl.int32)
                later += (tl.sum(ties) - tl.cumsum(ties)) * weights
                weights = tl.where((keys > edge) | ((keys == edge) & (later < room)), weights, 0.0)
        if STAGE == "race":
            values = speeds(
                weights, column, live, row, noise, seeds, step, min_p, strides, setting_strides
            )
            tl.store(leaders + row * BLOCKS + block, leader(values, column))
